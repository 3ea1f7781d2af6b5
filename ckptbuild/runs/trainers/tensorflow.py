"""TensorFlow's CheckpointManager. Unless it was given a `checkpoint_number`, the N of `ckpt-N` counts saves."""

from ckptbuild.runs.stored import whole
from ckptbuild.runs.trainers.base import Facts, Opened, Trainer


class Manager(Trainer):
    name, evidence = "TensorFlow CheckpointManager", "a stored save_counter"

    def recognise(self, saved: Opened) -> bool:
        return "save_counter" in saved.checkpoint.values

    def describe(self, saved: Opened) -> Facts:
        counter = whole(saved.checkpoint.values["save_counter"])
        facts = super().describe(saved)
        return facts._replace(counter=counter) if saved.entry.name.endswith(f"-{counter}") else facts
