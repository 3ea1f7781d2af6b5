"""The zip archive around the HDF5 tree of a `.keras` file."""

import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ckptbuild import progress
from ckptbuild.errors import BadFile
from ckptbuild.formats import zips
from ckptbuild.storage.base import File, Window
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.layout import Part
from ckptbuild.tensors.sources import FileTensor
from ckptbuild.tensors.tensor import Tensor

CONFIG, TREE = "config.json", "model.weights.h5"


class _CheckedWindow(Window):
    """One checksum covers the whole tree, so the first tensor that is read pays for a pass over all of it."""

    def __init__(self, tree: File, member: FileTensor) -> None:
        super().__init__(tree, 0, tree.size)
        self.member = member
        self.lock = threading.Lock()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self.lock:
            if self.member.digest is None:
                for _ in self.member.blocks(Scratch()):
                    progress.current().advance(0)
        super().read_into(buffer, offset)


class Contents(NamedTuple):
    tree: File
    checked: File  # the same bytes, for reading tensors
    config: bytes
    rest: dict[str, Tensor]


def read(file: File) -> Contents:
    archive = zips.Archive(file)
    if "model.weights.json" in archive.members:
        raise BadFile(file.label, "an archive of sharded Keras weights", "unzip it, and name its model.weights.json")
    if missing := [name for name in (TREE, CONFIG) if name not in archive.members]:
        raise BadFile(file.label, f"a zip archive with no {missing[0]}, so not a Keras model", "leave it out")
    members, config, tree = archive.files(), archive.read(CONFIG), archive.opened(TREE)
    rest: dict[str, Tensor] = {name: member for name, member in members.items() if name not in (TREE, CONFIG)}
    checked = tree if archive.members[TREE].compression else _CheckedWindow(tree, members[TREE])
    return Contents(tree, checked, config, rest)


def parts(rest: Mapping[str, Tensor], config: bytes, tree: Iterable[bytes | Tensor]) -> list[Part]:
    return zips.lay_out([(CONFIG, [config]), *((name, [member]) for name, member in rest.items()), (TREE, tree)])
