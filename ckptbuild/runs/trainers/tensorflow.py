"""TensorFlow's CheckpointManager. Unless it was given a `checkpoint_number`, the N of `ckpt-N` counts saves."""

from typing import TYPE_CHECKING

from ckptbuild.runs.trainers.base import Facts, Trainer
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint


class Manager(Trainer):
    name, evidence = "TensorFlow CheckpointManager", "a stored save_counter"

    def recognise(self, checkpoint: "Checkpoint", entry: Entry) -> bool:
        return "save_counter" in checkpoint.values

    def describe(self, checkpoint: "Checkpoint", entry: Entry) -> Facts:
        from ckptbuild.runs.stored import whole

        counter = whole(checkpoint.values["save_counter"])
        facts = super().describe(checkpoint, entry)
        return facts._replace(counter=counter) if entry.name.endswith(f"-{counter}") else facts
