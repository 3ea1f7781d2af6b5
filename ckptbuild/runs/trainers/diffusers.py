"""diffusers' training scripts: Accelerate's state in `checkpoint-N`, with a folder for each model. N is the step."""

import re
from typing import TYPE_CHECKING

from ckptbuild.runs.trainers.accelerate import Accelerate
from ckptbuild.runs.trainers.base import Facts
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint

_FOLDER = re.compile(r"[/\\]checkpoint-(\d+)([/\\][^/\\]+)?$")


class Diffusers(Accelerate):
    name, evidence = "diffusers", "Accelerate's state beside a diffusers config"

    def recognise(self, checkpoint: "Checkpoint", entry: Entry) -> bool:
        configs = (file for name, file in checkpoint.files.items() if name.rpartition("/")[2] == "config.json")
        return super().recognise(checkpoint, entry) and any(b'"_diffusers_version"' in file.load() for file in configs)

    def describe(self, checkpoint: "Checkpoint", entry: Entry) -> Facts:
        found = _FOLDER.search(entry.path)
        return Facts(step=int(found[1])) if found else super().describe(checkpoint, entry)
