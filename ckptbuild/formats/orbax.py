"""Orbax: a folder whose `_METADATA` lists the leaves of a tree. Each is a Zarr array, named by its dotted path.

The arrays lie in folders of their own, or all in one OCDBT database. A step folder holds one such folder for each item
(`default`, unless they were named), and perhaps `metrics`. A save is renamed from `*.orbax-checkpoint-tmp` once whole.
"""

import itertools
import math
import re
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ckptbuild import progress
from ckptbuild.errors import BadFile, Unfinished, require
from ckptbuild.formats.spool import spooled
from ckptbuild.storage.entries import Entry, is_url, verify
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import layout
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.dtypes import DTYPES
from ckptbuild.tensors.sources import Source, Stored
from ckptbuild.tensors.tensor import BLOCK, Tensor, as_shape

Path = tuple[str, ...]

_TREE, _STEP, _TEMPORARY = "_METADATA", "_CHECKPOINT_METADATA", ".orbax-checkpoint-tmp"
_NOT_ARRAYS = ("None", "Dict", "List", "Tuple", "NamedTuple", "string")

# The fields of Optax's named tuples.
_SLOTS = {"mu", "nu", "nu_max", "trace", "sum_of_squares", "e_g", "e_x", "v_row", "v_col", "v", "ema", "m", "n", "t"}
_UNCOUNTED = ({"count"}, {"trace"}, {"nu"}, {"mu", "nu"}, {"sum_of_squares"}, {"e_g", "e_x"})
_WRAPPED = {"inner_state", "inner_states", "inner_opt_state"}
_COLLECTION = re.compile("params|batch_stats")
_RANDOM = re.compile("rng|key|seed")

_unpacking = threading.Lock()  # one chunk is in memory at a time, however many checkpoints and threads there are


def recognise(entry: Entry, head: bytes) -> bool:
    marks = (_STEP, _TREE, f"default/{_TREE}")
    return entry.is_folder() and (_TEMPORARY in entry.name or any((entry / name).is_file() for name in marks))


def read(entry: Entry) -> Checkpoint:
    step = (entry / _STEP).json() if (entry / _STEP).exists() else {}
    # An object store cannot rename, so there the time of the commit is the only sign.
    if _TEMPORARY in entry.name or step.get("commit_timestamp_nsecs", True) is None:
        raise Unfinished(f"{entry}: Orbax has not finished saving it; wait for that, or leave it out")
    folders = (
        [entry] if (entry / _TREE).exists() else [entry / n for n in entry.names() if (entry / n / _TREE).exists()]
    )
    handlers = step.get("item_handlers")
    for name, handler in handlers.items() if isinstance(handlers, dict) else ():
        if re.search("PyTree|Standard", handler):
            (entry / name / _TREE).open()  # which says so if a copy has left it out
    leaves: dict[Path, _Array] = {}
    for folder in folders:
        top = (folder.name,) if len(folders) > 1 else ()
        leaves |= {top + path: array for path, array in _Item(folder).arrays()}
    if not leaves:
        raise BadFile(f"{entry}: it lists no arrays in a {_TREE} file; restore it with Orbax, and save it again")

    items: dict[str, Item] = {}
    values: dict[str, Any] = {}
    for path, role in _roles(leaves).items():
        name = ".".join(path)
        items[name] = Item(leaves[path], role, name)
        if role is Role.OTHER and not leaves[path].shape:
            level = values
            for key in path[:-1]:
                level = level.setdefault(key, {})
            level[path[-1]] = leaves[path]
    saved = [entry / f"metrics/{name}" for name in ("metrics", "metadata")]
    if metrics := dict(_numbers(next((file.json() for file in saved if file.is_file()), step.get("metrics")), "")):
        values["metrics"] = metrics
    return Checkpoint(entry.label, "orbax", items, values=values, suffix=".safetensors", written_as="safetensors")


def _numbers(tree: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from _numbers(value, f"{name}.{key}" if name else key)
    elif type(tree) in (int, float):
        yield name or "metric", tree


def _roles(leaves: Mapping[Path, "_Array"]) -> dict[Path, Role]:
    fields: dict[Path, set[str]] = {}
    for path in leaves:
        for depth, key in enumerate(path):
            fields.setdefault(path[:depth], set()).add(key)
    optimizers = {node for node, keys in fields.items() if _is_optimizer(node, keys)}
    has_collections = any(_COLLECTION.search(key) for keys in fields.values() for key in keys)

    def role(path: Path, array: _Array) -> Role:
        name = ".".join(path)
        if any(path[:depth] in optimizers for depth in range(len(path))):
            return Role.OPTIMIZER
        if array.dtype.name == "uint32" and _RANDOM.search(name):
            return Role.OTHER
        # A lone number outside the parameters is a step or a score. In a tree of bare parameters it may be learnt.
        loose = not array.shape and not _COLLECTION.search(name)
        return Role.OTHER if loose and (has_collections or array.plain or not array.dtype.floating) else Role.WEIGHT

    return {path: role(path, array) for path, array in leaves.items()}


def _is_optimizer(node: Path, keys: set[str]) -> bool:
    """Orbax keeps no class names, so a state is known by its fields, or as the field that Flax keeps any state in."""
    place = node[-1] if node else ""
    counted = "count" in keys and len(keys) > 1 and keys - {"count"} <= _SLOTS
    return counted or (place.isdigit() and keys in _UNCOUNTED) or bool(keys & _WRAPPED) or place == "opt_state"


class _Item:
    """The folder of one tree."""

    def __init__(self, folder: Entry) -> None:
        self.folder = folder
        self.listing = (folder / _TREE).open()
        # tensorstore reads behind the entry's back, so every file is looked at now, and a later change is noticed.
        self.files = folder.files()
        self.path = self._download() if is_url(folder.path) else folder.path

    def _download(self) -> str:
        """tensorstore would look for credentials of its own, and read whichever version of an object it found."""
        import tempfile

        copy = tempfile.TemporaryDirectory()
        weakref.finalize(self, copy.cleanup)
        layout.write([layout.Laid(name, [Stored.whole(file.open())]) for name, file in self.files.items()], copy.name)
        return copy.name

    @contextmanager
    def translating(self, name: str, kind: type[BadFile]) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            verify([self.folder])
            fact = str(error).split(" [")[0].replace(self.path + "/", "")[:300]
            raise kind(
                f"{self.folder}: '{name}' is incomplete or damaged ({fact}); copy it again, or leave it out"
            ) from error

    def arrays(self) -> Iterator[tuple[Path, "_Array"]]:
        tensorstore = require("tensorstore", "orbax")
        metadata = (self.folder / _TREE).json()
        store: dict[str, Any] = {"driver": "file", "path": self.path + "/"}
        if metadata.get("use_ocdbt", "manifest.ocdbt" in self.files):
            (self.folder / "manifest.ocdbt").open()
            store = {"driver": "ocdbt", "base": store, "cache_pool": "cache_pool#index"}
        spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "kvstore": store,
            # Unless Orbax left out the chunks that are all zero, one that is missing has been lost.
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
        }
        context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 4 << 20}})
        opening = []
        for leaf in metadata["tree_metadata"].values():
            path, kind = tuple(str(key["key"]) for key in leaf["key_metadata"]), leaf["value_metadata"]["value_type"]
            name = ".".join(path)
            if kind in _NOT_ARRAYS:
                continue
            if leaf["value_metadata"].get("skip_deserialize"):
                raise BadFile(
                    f"{self.folder}: '{name}' is in the msgpack file of an old Orbax; restore it, and save it again"
                )
            _ = self.folder / name  # which refuses a name that leads out of the folder
            opening.append((path, kind, tensorstore.open({**spec, "path": name}, read=True, context=context)))
        for path, kind, future in opening:
            name = ".".join(path)
            with self.translating(name, Unfinished):
                opened = future.result()
            if opened.dtype.name not in DTYPES or opened.dtype.name == "string":
                raise BadFile(
                    f"{self.folder}: '{name}' has the type {opened.dtype.name}, which ckptbuild does not read"
                )
            yield path, _Array(self, name, opened, plain=kind == "scalar")


class _Array(Source):
    """A chunk, often the whole array, can only be decompressed whole. So each is, once, into a temporary file."""

    __slots__ = ("array", "item", "plain", "unpacked", "unread")

    def __init__(self, item: _Item, name: str, array: Any, *, plain: bool) -> None:
        super().__init__(DTYPES[array.dtype.name], as_shape(array.shape), item.listing, name)
        self.item = item
        self.array = array
        self.plain = plain  # whether it was a Python number
        self.unpacked: Tensor | None = None
        self.unread = 0

    def _bytes(self, box: tuple[slice, ...] = ()) -> memoryview:
        with self.item.translating(self.name, BadFile):
            data: memoryview = self.array[box].read().result().reshape(-1).view("u1").data
        return data

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        if self.count <= BLOCK:
            return self._bytes()[start * self.dtype.size : stop * self.dtype.size]
        with _unpacking:
            if self.unpacked is None:
                self.unpacked, self.unread = self._unpack(), self.count
            data = self.unpacked.read(start, stop, scratch)
            self.unread -= stop - start
            if self.unread <= 0:
                self.unpacked = None
        return data

    def _unpack(self) -> Tensor:
        from ckptbuild.tensors.pieces import Assembled, Piece

        sides = list(zip(self.shape, self.array.chunk_layout.read_chunk.shape, strict=True))
        chunks = []

        def blocks() -> Iterator[memoryview]:
            offset = 0
            for corner in itertools.product(*(range(0, size, step) for size, step in sides)):
                shape = tuple(min(step, size - low) for low, (size, step) in zip(corner, sides, strict=True))
                chunks.append((corner, shape, offset))
                offset += math.prod(shape) * self.dtype.size
                yield self._bytes(tuple(slice(low, low + size) for low, size in zip(corner, shape, strict=True)))
                progress.current().advance(0)

        file = spooled(self.file.label, self.nbytes, blocks())
        if all(shape[1:] == self.shape[1:] for _, shape, _ in chunks):  # whole rows, so they lie in order
            return Stored(self.dtype, self.shape, file, 0)
        pieces = [Piece(corner, Stored(self.dtype, shape, file, offset)) for corner, shape, offset in chunks]
        return Assembled(self.dtype, self.shape, pieces)
