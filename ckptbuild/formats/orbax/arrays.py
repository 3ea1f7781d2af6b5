"""The Zarr arrays of one tree, through tensorstore."""

import itertools
import math
import threading
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from ckptbuild import progress
from ckptbuild.errors import BadFile, Error, Unfinished
from ckptbuild.extras import require
from ckptbuild.storage.entries import Entry, is_url, verify
from ckptbuild.storage.spool import spooled
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import layout
from ckptbuild.tensors.dtypes import DTYPES, DType
from ckptbuild.tensors.sources import FileTensor, Stored
from ckptbuild.tensors.tensor import BLOCK, Shape, Tensor, Unpacked, as_shape

type Path = tuple[str, ...]

STEP, TREE = "_CHECKPOINT_METADATA", "_METADATA"
_NOT_ARRAYS = ("None", "Dict", "List", "Tuple", "NamedTuple", "string")
_PIECE = 1 << 20
_AHEAD = 64  # blocks

_decoding = threading.Lock()  # one whole chunk is in memory at a time, however many checkpoints and threads there are


def path_of(leaf: Any) -> Path:
    return tuple(str(key["key"]) for key in leaf["key_metadata"])


def is_array(leaf: Any) -> bool:
    return leaf["value_metadata"]["value_type"] not in _NOT_ARRAYS


class TreeFolder:
    """The folder of one tree."""

    def __init__(self, folder: Entry) -> None:
        self.folder = folder
        self.listing = (folder / TREE).open()
        self.metadata = (folder / TREE).json()
        # tensorstore reads behind the entry's back, so every file is looked at now, and a later change is noticed.
        self.files = folder.files()
        self.path = self._download() if is_url(folder.path) else folder.path

    def _download(self) -> str:
        """tensorstore would look for credentials of its own, and read whichever version of an object it found."""
        import tempfile

        copy = tempfile.TemporaryDirectory()
        weakref.finalize(self, copy.cleanup)
        files = [layout.FileLayout(name, [Stored.whole(file.open())]) for name, file in self.files.items()]
        layout.write(files, copy.name)
        return copy.name

    @contextmanager
    def translating(self, name: str, kind: type[BadFile]) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            verify([self.folder])
            fact = str(error).split(" [")[0].replace(self.path + "/", "")[:300]
            raise kind(
                self.folder, f"'{name}' is incomplete or damaged ({fact})", "copy it again, or leave it out"
            ) from error

    def arrays(self) -> Iterator[tuple[Path, Array]]:
        tensorstore = require("tensorstore", "orbax")
        metadata = self.metadata
        if not any(map(is_array, metadata["tree_metadata"].values())):
            return  # such a tree has no database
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
            path, kind = path_of(leaf), leaf["value_metadata"]["value_type"]
            name = ".".join(path)
            if not is_array(leaf):
                continue
            if leaf["value_metadata"].get("skip_deserialize"):
                raise BadFile(
                    self.folder, f"'{name}' is in the msgpack file of an old Orbax", "restore it, and save it again"
                )
            _ = self.folder / name  # which refuses a name that leads out of the folder
            try:
                (self.path + name).encode()
            except UnicodeEncodeError as error:
                fact = f"the path to '{name}' is not UTF-8, which tensorstore needs"
                raise BadFile(self.folder, fact, "rename the folder or the array") from error
            opening.append((path, kind, tensorstore.open({**spec, "path": name}, read=True, context=context)))
        for path, kind, future in opening:
            name = ".".join(path)
            with self.translating(name, Unfinished):
                opened = future.result()
            if opened.dtype.name not in DTYPES or opened.dtype.name == "string":
                raise BadFile(
                    self.folder, f"'{name}' has the type {opened.dtype.name}, which ckptbuild does not read", ""
                )
            yield path, Array(self, name, opened, plain=kind == "scalar")


class Array(FileTensor):
    """A chunk, often the whole array, can only be decompressed in order. Any other reading needs a temporary file."""

    __slots__ = ("array", "in_order", "item", "lock", "plain", "unpacked")
    seekable = False

    def __init__(self, item: TreeFolder, name: str, array: Any, *, plain: bool) -> None:
        super().__init__(DTYPES[array.dtype.name], as_shape(array.shape), item.listing, name)
        self.item = item
        self.array = array
        self.plain = plain  # whether it was a Python number
        self.unpacked: Unpacked[Tensor] = Unpacked(self.count)
        self.lock = threading.Lock()
        self.in_order: _InOrder | None = None

    def _bytes(self, box: tuple[slice, ...] = ()) -> memoryview:
        with self.item.translating(self.name, BadFile):
            data: memoryview = self.array[box].read().result().reshape(-1).view("u1").data
        return data

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        if self.count <= BLOCK:
            return self._bytes()[start * self.dtype.size : stop * self.dtype.size]
        if start % BLOCK == 0 and stop == min(start + BLOCK, self.count):
            with self.lock:
                self.in_order = self.in_order or _InOrder(self._stream(), self.nbytes, BLOCK * self.dtype.size)
                block = self.in_order.take(start // BLOCK)
                if self.in_order.is_spent():
                    self.in_order = None
            if block is not None:
                (data := scratch.take(len(block)))[:] = block  # a kernel wants a buffer that is aligned and writable
                return data
        return self.unpacked.for_reading(stop - start, self._unpack).read(start, stop, scratch)

    def _chunk(self, zarr: dict[str, Any], corner: Shape, shape: Shape) -> Iterator[bytes | memoryview]:
        """tensorstore holds a chunk three times over, so those of the usual encodings are streamed."""
        with self.item.translating(self.name, BadFile):
            if (value := self._value(zarr, corner, shape)) is not None:
                yield from _decoded(value, math.prod(shape) * self.dtype.size, bool(zarr["compressor"]), self.dtype)
                return
        with _decoding:
            yield self._bytes(tuple(slice(low, low + size) for low, size in zip(corner, shape, strict=True)))

    def _value(self, zarr: dict[str, Any], corner: Shape, shape: Shape) -> _ValueStream | None:
        """A chunk's stored bytes, if they are its elements in order, plain or under zstd."""
        usual = zarr and (zarr["compressor"] or {"id": "zstd"})["id"] == "zstd" and zarr["order"] == "C"
        if not usual or ">" in zarr["dtype"] or tuple(zarr["chunks"]) != shape:
            return None
        places = (str(low // size) for low, size in zip(corner, shape, strict=True))
        value = _ValueStream(self.array.kvstore, zarr["dimension_separator"].join(places))
        return value if value.exists() else None

    def _grid(self) -> tuple[dict[str, Any], list[tuple[Shape, Shape]]]:
        """Its Zarr 2 metadata, and the corner and shape of each chunk."""
        sides = list(zip(self.shape, self.array.chunk_layout.read_chunk.shape, strict=True))
        spec = self.array.spec().to_json()
        return spec["metadata"] if spec["driver"] == "zarr" else {}, [
            (corner, tuple(min(step, size - low) for low, (size, step) in zip(corner, sides, strict=True)))
            for corner in itertools.product(*(range(0, size, step) for size, step in sides))
        ]

    def _stream(self) -> Iterator[bytes | memoryview] | None:
        """All of its bytes in order, if each chunk is whole rows that can be streamed."""
        zarr, chunks = self._grid()
        with self.item.translating(self.name, BadFile):
            if not all(shape[1:] == self.shape[1:] and self._value(zarr, corner, shape) for corner, shape in chunks):
                return None
        return (piece for corner, shape in chunks for piece in self._chunk(zarr, corner, shape))

    def _unpack(self) -> Tensor:
        from ckptbuild.tensors.pieces import Assembled, Piece

        zarr, grid = self._grid()
        chunks = []

        def blocks() -> Generator[bytes | memoryview]:
            offset = 0
            for corner, shape in grid:
                chunks.append((corner, shape, offset))
                offset += math.prod(shape) * self.dtype.size
                for block in self._chunk(zarr, corner, shape):
                    yield block
                    progress.current().advance(0)

        with closing(blocks()) as stream:  # a full disk must not leave it holding the lock
            file = spooled(self.file.label, self.nbytes, stream)
        if all(shape[1:] == self.shape[1:] for _, shape, _ in chunks):  # whole rows, so they lie in order
            return Stored(self.dtype, self.shape, file, 0)
        pieces = [Piece(corner, Stored(self.dtype, shape, file, offset)) for corner, shape, offset in chunks]
        return Assembled(self.dtype, self.shape, pieces)


class _InOrder:
    """The blocks of a stream, for threads that each ask for one at about the same time."""

    def __init__(self, pieces: Iterator[bytes | memoryview] | None, size: int, block: int) -> None:
        self.pieces, self.unread, self.block = pieces, size, block
        self.next = 0
        self.left_over = memoryview(b"")
        self.passed: dict[int, memoryview] = {}  # read on the way to a later one

    def take(self, index: int) -> memoryview | None:
        """None for a block that has been taken, or that lies far ahead."""
        while self.pieces and self.unread and self.next <= index and len(self.passed) + index - self.next < _AHEAD:
            try:
                self.passed[self.next] = self._read(self.pieces, min(self.block, self.unread))
            except Exception:
                self.pieces = None  # so that each other reader meets the same fault by itself
                raise
            self.next += 1
        return self.passed.pop(index, None)

    def _read(self, pieces: Iterator[bytes | memoryview], size: int) -> memoryview:
        parts = []
        self.unread -= size
        while size:
            piece = self.left_over or memoryview(next(pieces))
            parts.append(piece[:size])
            self.left_over, size = piece[size:], size - len(parts[-1])
        if not self.unread:
            next(pieces, None)  # which checks that the last chunk ends here
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def is_spent(self) -> bool:
        return not self.unread and not self.passed


class _ValueStream:
    """A value of a key-value store, as a stream."""

    def __init__(self, store: Any, key: str) -> None:
        self.store, self.key, self.offset = store, key, 0

    def exists(self) -> bool:
        return bool(self.store.read(self.key, byte_range=slice(0, 0)).result().state == "value")

    def read(self, size: int) -> bytes:
        try:
            data: bytes = self.store.read(self.key, byte_range=slice(self.offset, self.offset + size)).result().value
        except ValueError:  # a store tells no size, and refuses a range past the end
            data = self.store.read(self.key, byte_range=slice(self.offset, None)).result().value
        self.offset += len(data)
        return data


def _decoded(value: _ValueStream, size: int, compressed: bool, dtype: DType) -> Iterator[bytes]:
    piece = BLOCK * dtype.size
    for block in _decompressed(value, piece) if compressed else iter(partial(value.read, piece), b""):
        if (size := size - len(block)) < 0:
            break
        yield block
    if size:
        raise ValueError("a chunk is not of the size that its shape needs")


def _decompressed(value: _ValueStream, most: int) -> Iterator[bytes]:
    """Pieces of at most `most` bytes. `ZstdFile` would ask the store for much less at a time."""
    try:
        from compression import zstd
    except ImportError as error:
        raise Error("this Python was built without zstd", "use one that can import compression.zstd") from error
    data = b""
    try:
        while data := data or value.read(_PIECE):  # each frame
            frame = zstd.ZstdDecompressor()
            while not frame.eof:
                if frame.needs_input and not (data := data or value.read(_PIECE)):
                    raise ValueError("a chunk is cut short")
                block, data = frame.decompress(data, most), b""
                yield block
            data = frame.unused_data
    except zstd.ZstdError as error:
        raise ValueError(error) from error
