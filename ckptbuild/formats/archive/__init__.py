"""Checkpoints inside an archive. Each is read and written by its own format, and the other members are carried along.

A module here knows one kind of archive: how to list its members, which of them hold tensors, and how to pack them.
"""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptbuild import formats, limits
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats import flat
from ckptbuild.formats.inner import Inner
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.storage.base import File, Stamp
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Need
from ckptbuild.tensors.layout import FileLayout, Part
from ckptbuild.tensors.tensor import Tensor

_FORMATS = ("torch", "safetensors", "torch_distributed")  # that a member may have; none is an archive again


class Member(NamedTuple):
    content: Tensor  # its bytes, checked as the archive can
    open: Callable[[], File]  # the same, to be read in any order


class Native(NamedTuple):
    members: Mapping[str, Member]
    inner: Sequence[Inner]
    container: Any  # what else its module needs to pack it again


def inside(archive: Entry, members: Mapping[str, Member], places: Sequence[str]) -> dict[str, Checkpoint]:
    """The checkpoints at these places, each a member or a folder of members."""
    tree, found, tensors = _tree(members), {}, 0
    for place in places:
        if formats.identify(entry := _Inside(archive, tree, place)) not in _FORMATS:
            fact = "truncated, or not as PyTorch saves weights"
            raise BadFile(entry, fact, "copy the archive again, or load it in its framework and save it again")
        found[place] = formats.read(entry)
        limits.check((tensors := tensors + len(found[place].items)), limits.TENSORS, "tensors")
    return found


def assemble(entry: Entry, name: str, native: Native, values: Mapping[str, Any], packing: object) -> Checkpoint:
    """`packing` is what the archive says of its members, as JSON."""
    items: dict[str, Item] = {}
    for inner in native.inner:
        items |= inner.items()
    if not any(inner.group and inner.checkpoint.weights() for inner in native.inner):
        raise BadFile(entry, "this archive holds no PyTorch weights", "leave it out")
    structure = digests.of_value([packing, [(inner.place, inner.checkpoint.structure) for inner in native.inner]])
    return Checkpoint(entry.label, name, items, native, structure, values, suffix=formats.named(name).own_suffixes[0])


def rest(checkpoint: Checkpoint, entry: Entry, need: Need) -> Checkpoint:
    native: Native = checkpoint.native
    used: dict[str, Tensor] = {}
    if need.whole:
        used = {name: member.content for name, member in native.members.items()}
        for inner in native.inner:  # their tensors count as items, so their bytes need not be read twice
            used.pop(inner.place, None)
            if inner.checkpoint.rest:
                own = inner.checkpoint.rest(Need())
                used = {
                    n: t for n, t in used.items() if not (n.startswith(f"{inner.place}/") and n.endswith(".distcp"))
                }
                used |= {inner.place + key: item.tensor for key, item in own.items.items()}
    return Checkpoint(entry.label, "", flat.carried(used))


def contents(checkpoint: Checkpoint, options: Options) -> dict[str, Sequence[Part]]:
    """What each member is in the output. One whose tensors are all the newest's keeps its bytes."""
    native: Native = checkpoint.native
    result: dict[str, Sequence[Part]] = {name: [member.content] for name, member in native.members.items()}
    for inner in native.inner:
        if (own := inner.taken_from(checkpoint)).items != inner.checkpoint.items:
            result |= {file.name: file.parts for file in inner.layout(own, options) if isinstance(file, FileLayout)}
    return result


def _tree(members: Mapping[str, Member]) -> dict[str, Member | list[str]]:
    """Each file by its path, and each folder's names."""
    tree: dict[str, Any] = dict(members)
    for path in members:
        limits.check(path.count("/"), limits.NESTING, "levels of nesting")
        while path:
            path, _, name = path.rpartition("/")
            known = path in tree
            tree.setdefault(path, []).append(name)
            if known:
                break
    return tree


class _Inside(Entry):
    """A path in an archive. What is seen through it is the archive itself."""

    __slots__ = ("archive", "place", "tree")

    def __init__(self, archive: Entry, tree: Mapping[str, Member | list[str]], place: str) -> None:
        super().__init__(f"{archive.path}/{place}", f"{archive.label}/{place}", archive.seen)
        self.archive, self.tree, self.place = archive, tree, place

    def __truediv__(self, name: str) -> Entry:
        self.archive / name  # which refuses a name that leads out
        return _Inside(self.archive, self.tree, posixpath.join(self.place, name))

    @property
    def parent(self) -> Entry:
        return _Inside(self.archive, self.tree, posixpath.dirname(self.place))

    def plus(self, suffix: str) -> Entry:
        return _Inside(self.archive, self.tree, self.place + suffix)

    def afresh(self) -> Entry:
        return self

    @property
    def stamp(self) -> Stamp | None:
        found = self.tree.get(self.place)
        size = found.content.count if isinstance(found, Member) else 0
        return None if found is None else Stamp(not isinstance(found, Member), size, 0, 0, 0)

    def names(self) -> list[str]:
        return sorted(found) if isinstance(found := self.tree.get(self.place), list) else []

    def open(self) -> File:
        if not isinstance(found := self.tree.get(self.place), Member):
            raise Unfinished(self, "this file is missing", "copy the archive again, or leave it out")
        file = found.open()
        file.label = self.label
        return file
