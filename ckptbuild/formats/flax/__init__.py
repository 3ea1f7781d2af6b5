"""Flax's msgpack files: nested maps of arrays and plain values, with a tuple as a map from "0", "1" and so on.

An array of more than 1 GiB is a map of `__msgpack_chunked_array__`, its `shape`, and its flat `chunks`.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptbuild import limits
from ckptbuild.errors import BadFile
from ckptbuild.formats.flax import packing
from ckptbuild.formats.flax.packing import Array
from ckptbuild.formats.orbax.roles import roles
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.joined import Joined, Storages
from ckptbuild.tensors.layout import FileLayout, Layout
from ckptbuild.tensors.tensor import as_shape
from ckptbuild.tensors.views import View

CHUNK_BYTES = 1 << 30
_CHUNKED = "__msgpack_chunked_array__"
_START = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)[\xa1-\xbf\xd9]", re.DOTALL)
_ARRAY = re.compile(rb"[\x01\x03]\x93[\x90-\x9f].{0,64}?[\xa4-\xb2](b?float|u?int|bool|complex)", re.DOTALL)
_SEARCHED = 1 << 16  # bytes, for the first array
_SHARD = re.compile(r".+-\d+-of-\d+\.msgpack")
_ELSEWHERE = ("//GDAPlaceholder:", "PLACEHOLDER://")  # Flax's and Orbax's marks for an array in other files
_DROPPED = object()

type _Path = tuple[str, ...]


class _Place(NamedTuple):
    """Stands for an array in the tree that is written back."""

    key: str
    extension: int


def recognise(entry: Entry, head: bytes) -> bool:
    if not _START.match(head):
        return False
    file = entry.open()
    return bool(_ARRAY.search(head) or _ARRAY.search(file.read(0, min(file.size, _SEARCHED))))


def read(entry: Entry) -> Checkpoint:
    if _SHARD.fullmatch(entry.name):
        raise BadFile(entry, "one shard of a Flax model", "load the model, and save it with a larger max_shard_size")
    walk = _Walk(entry)
    tree = walk.visit(packing.load(entry.open()), ())
    items: dict[str, Item] = {}
    for path, role in roles(walk.found).items():
        name = ".".join(path)
        # Before Optax, `flax.optim` kept its slots there.
        items[name] = Item(walk.found[path].tensor, Role.OPTIMIZER if "param_states" in path else role, name)
    if len(items) < walk.count:
        raise ValueError("two of its arrays have the same dotted path")
    structure = digests.of_bytes(repr(tree).encode())
    return Checkpoint(entry.label, "flax", items, tree, structure, _values(tree, items), suffix=".msgpack")


class _Walk:
    """Takes the arrays out of a tree."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.found: dict[_Path, Array] = {}
        self.count = self.name_bytes = 0

    def visit(self, node: Any, path: _Path) -> Any:
        if (type(node) is str and node.startswith(_ELSEWHERE)) or (type(node) is dict and "kvstore" in node):
            fact = f"'{'.'.join(path)}' is kept in other files, in a layout that ckptbuild does not read"
            raise BadFile(self.entry, fact, "restore the checkpoint, and save it again with Orbax")
        if type(node) is dict and _CHUNKED in node:
            node = _unchunked(node)
        if type(node) is dict:
            return {key: self.visit(child, (*path, str(key))) for key, child in node.items()}
        if type(node) is list:
            return [self.visit(child, (*path, str(index))) for index, child in enumerate(node)]
        if type(node) is not Array:
            return node
        self.found[path], place = node, _Place(".".join(path), node.extension)
        self.count, self.name_bytes = self.count + 1, self.name_bytes + len(place.key)
        limits.check(self.count, limits.TENSORS, "tensors")
        limits.check(self.name_bytes, limits.HEADER_BYTES, "bytes of names")
        return place


def _unchunked(node: dict[str, Any]) -> Array:
    shape, chunks = ([node[part][str(index)] for index in range(len(node[part]))] for part in ("shape", "chunks"))
    tensor = Joined(chunks[0].tensor.dtype, as_shape(shape), Storages().runs(chunk.tensor for chunk in chunks))
    if tensor.count != sum(chunk.tensor.count for chunk in chunks):
        raise ValueError("an array's chunks do not match its shape")
    return Array(tensor)


def _values(node: Any, items: Mapping[str, Item]) -> Any:
    """The tree with only what may be a step or a score."""
    if type(node) is _Place:
        return item.tensor if (item := items[node.key]).role is Role.OTHER else None
    if type(node) is dict:
        return {key: _values(child, items) for key, child in node.items()}
    return node if type(node) in (int, float, str) else None


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    tree = _filled(checkpoint.native, checkpoint.items)
    return [FileLayout("", list(packing.parts({} if tree is _DROPPED else tree)))]


def _filled(node: Any, items: Mapping[str, Item]) -> Any:
    """A container goes once it has lost arrays and has nothing left but empty ones, as an optimizer's state does."""
    if type(node) is _Place:
        return _chunked(Array(items[node.key].tensor, node.extension)) if node.key in items else _DROPPED
    if type(node) not in (dict, list):
        return node
    children = {key: _filled(child, items) for key, child in (node.items() if type(node) is dict else enumerate(node))}
    kept = {key: child for key, child in children.items() if child is not _DROPPED}
    if len(kept) < len(children) and all(map(_is_empty, kept.values())):
        return _DROPPED
    return kept if type(node) is dict else [kept.get(index) for index in children]


def _is_empty(node: Any) -> bool:
    return node is None or (type(node) is dict and all(map(_is_empty, node.values())))


def _chunked(array: Array) -> Any:
    tensor, size = array.tensor, CHUNK_BYTES // array.tensor.dtype.size
    if tensor.count <= size:
        return array
    chunks = [View(tensor, (min(size, tensor.count - start),), start, (1,)) for start in range(0, tensor.count, size)]
    return {
        _CHUNKED: True,
        "shape": {str(index): length for index, length in enumerate(tensor.shape)},
        "chunks": {str(index): Array(chunk) for index, chunk in enumerate(chunks)},
    }
