"""A folder in which each rank saved its own state dict, as verl does with FSDP: `model_world_size_<W>_rank_<R>.pt`.

The config and the tokenizer lie in `huggingface/`, or beside the files.
"""

import re

from ckptbuild.errors import BadFile
from ckptbuild.formats import huggingface
from ckptbuild.formats.huggingface import gathered
from ckptbuild.formats.pytorch import shards
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint

_OF_A_RANK = re.compile(r"(?:model|optim|extra_state)_world_size_([1-9][0-9]{0,17})_rank_[0-9]+\.pt")


def recognise(entry: Entry, head: bytes) -> bool:
    """The ranks' other files are a sign too, unless the model was saved only in its gathered form."""
    names = entry.names()
    return any(map(shards.RANK.fullmatch, names)) or (
        any(map(_OF_A_RANK.fullmatch, names)) and not huggingface.recognise(entry / "huggingface", b"")
    )


def read(entry: Entry) -> Checkpoint:
    from ckptbuild.formats.pytorch import dtensors

    names = entry.names()
    files = [file for file in map(shards.RANK.fullmatch, names) if file]
    count, *others = sorted({int(file[1]) for file in files or filter(None, map(_OF_A_RANK.fullmatch, names))})
    if others:
        raise BadFile(entry, f"it has the files of saves by {count} and by {others[0]} ranks", "move one save's away")
    name = f"model_world_size_{count}_rank_{{}}.pt"
    shards.check_ranks(entry, {int(file[2]) for file in files}, count, name)
    items, values = dtensors.join(entry, [entry / name.format(rank) for rank in range(count)])
    checkpoint = Checkpoint(entry.label, "dtensor", items, values=values, suffix=".safetensors", omits_optimizer=True)
    for folder in (entry / "huggingface", entry):
        if gathered.has_config(folder):
            beside = [name for name in folder.names() if not _OF_A_RANK.fullmatch(name) and name != "fsdp_config.json"]
            return gathered.as_model(checkpoint, folder, beside)
    return checkpoint
