"""PyTorch files: a pickle whose tensors are views of storages that are kept beside it.

Since 1.6 the container is a zip archive of `<name>/data.pkl` and `<name>/data/<key>`. Before, it was five pickles in a
row (magic, version, system, the object, the storages' keys) and then each storage, after its length.
"""

import re

from ckptbuild.errors import BadFile
from ckptbuild.formats import unusable, zips
from ckptbuild.formats.pytorch import shards
from ckptbuild.options import Options
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.layout import Layout

_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MEMBER = re.compile(r".*/(data\.pkl|version|byteorder|\.format_version|\.data/.*|(data|code|constants)/.*)")


def recognise(entry: Entry, head: bytes) -> bool:
    name = zips.first_name(head)
    if _MEMBER.fullmatch(name) and not name.endswith(".npy"):
        return not unusable.is_pytorch_lookalike(head)
    return _MAGIC in head[:32]


def read(entry: Entry) -> Checkpoint:
    from ckptbuild.formats.pytorch.reader import load

    if entry.name.endswith(".distcp"):  # archives in a row, of which the last would pass for the file
        raise BadFile(entry, "one shard of a torch.distributed.checkpoint", "name its folder")
    if (rank := shards.RANK.fullmatch(entry.name)) and rank[1] != "1":
        raise BadFile(entry, f"it holds the shards of one rank in {rank[1]}, not the model", unusable.NAME_FOLDER)
    return load(entry.open())


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    from ckptbuild.formats.pytorch.writer import lay_out

    return lay_out(checkpoint)
