"""A folder in which each rank saved its own state dict, as verl does with FSDP: `model_world_size_<W>_rank_<R>.pt`.

The config and the tokenizer lie in `huggingface/`, or beside the files.
"""

import re

from ckptbuild.errors import BadFile
from ckptbuild.formats.huggingface import gathered
from ckptbuild.formats.pytorch import shards
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint

_TRAINER_STATE = re.compile(r"\w+_world_size_\d+_rank_\d+\.pt|fsdp_config\.json")


def recognise(entry: Entry, head: bytes) -> bool:
    return any(map(shards.RANK.fullmatch, entry.names()))


def read(entry: Entry) -> Checkpoint:
    from ckptbuild.formats.pytorch import dtensors

    files = [file for file in map(shards.RANK.fullmatch, entry.names()) if file]
    count, *others = sorted({int(file[1]) for file in files})
    if others:
        raise BadFile(entry, f"it has the files of saves by {count} and by {others[0]} ranks", "move one save's away")
    name = f"model_world_size_{count}_rank_{{}}.pt"
    shards.check_ranks(entry, {int(file[2]) for file in files}, count, name)
    items, values = dtensors.join(entry, [entry / name.format(rank) for rank in range(count)])
    checkpoint = Checkpoint(entry.label, "dtensor", items, values=values, suffix=".safetensors")
    for folder in (entry / "huggingface", entry):
        if gathered.has_config(folder):
            return gathered.as_model(checkpoint, folder, [n for n in folder.names() if not _TRAINER_STATE.fullmatch(n)])
    return checkpoint
