"""Accelerate's `save_state`: a folder of any name with `random_states_<rank>.pkl`. It stores no step and no score."""

import re
from typing import TYPE_CHECKING

from ckptbuild.runs.trainers.base import Facts, Trainer, beside
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint

_STATES = "random_states_0.pkl"


class Accelerate(Trainer):
    name, evidence = "Accelerate", _STATES

    def recognise(self, checkpoint: "Checkpoint", entry: Entry) -> bool:
        return beside(entry, _STATES) is not None

    def is_save_folder(self, folder: Entry) -> bool:
        return (folder / _STATES).exists()

    def describe(self, checkpoint: "Checkpoint", entry: Entry) -> Facts:
        """With automatic names, the K of `checkpoint_K` counts saves."""
        states = beside(entry, _STATES)
        automatic = states and re.fullmatch(r"checkpoint_(\d+)", states.parent.name)
        return Facts(counter=int(automatic[1]) if automatic else None)
