"""Accelerate's `save_state`: a folder of any name with `random_states_<rank>.pkl`. It stores no step and no score."""

import re

from ckptbuild.runs.trainers.base import Facts, Opened, Trainer, beside
from ckptbuild.storage.entries import Entry

_STATES = "random_states_0.pkl"
_FOLDER = re.compile(r"[/\\]checkpoint-(\d+)([/\\][^/\\]+)?$")


class Accelerate(Trainer):
    name, evidence = "Accelerate", _STATES

    def recognise(self, saved: Opened) -> bool:
        return beside(saved.entry, _STATES) is not None

    def is_save_folder(self, folder: Entry) -> bool:
        return (folder / _STATES).exists()

    def describe(self, saved: Opened) -> Facts:
        """With automatic names, the K of `checkpoint_K` counts saves."""
        states = beside(saved.entry, _STATES)
        automatic = states and re.fullmatch(r"checkpoint_(\d+)", states.parent.name)
        return Facts(counter=int(automatic[1]) if automatic else None)


class Diffusers(Accelerate):
    """Its training scripts save `checkpoint-N`, with a folder for each model. N is the step."""

    name, evidence = "diffusers", "Accelerate's state beside a diffusers config"

    def recognise(self, saved: Opened) -> bool:
        configs = (file for name, file in saved.checkpoint.files.items() if name.rpartition("/")[2] == "config.json")
        return super().recognise(saved) and any(b'"_diffusers_version"' in file.load() for file in configs)

    def describe(self, saved: Opened) -> Facts:
        found = _FOLDER.search(saved.entry.path)
        return Facts(step=int(found[1])) if found else super().describe(saved)
