"""An HDF5 file as groups, attributes and tensors. h5py handles the tree; tensors bypass it where they can."""

import struct
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

from ckptbuild import limits
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.extras import require
from ckptbuild.storage.base import File
from ckptbuild.tensors.dtypes import BFLOAT16, DTYPES, DType
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Shape, Tensor, as_shape

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_OPAQUE = "V2"  # HDF5 has no bfloat16 of its own: Keras stores two opaque bytes
_KEPT_BYTES = 4 << 20


class Hdf5Value(NamedTuple):
    data: Any
    dtype: Any  # NumPy's, which h5py marks with a string's encoding


class Hdf5Node(NamedTuple):
    """All of a group or a dataset but a tensor's bytes."""

    attributes: dict[str, Hdf5Value]
    dtype: Any = None  # of a dataset
    content: Hdf5Value | None = None  # of a dataset that is no tensor, such as a vocabulary

    def without(self, name: str) -> Hdf5Node:
        return self._replace(attributes={key: value for key, value in self.attributes.items() if key != name})


class Hdf5Tree(NamedTuple):
    """Everything by its path. The root's is ''."""

    nodes: dict[str, Hdf5Node]
    tensors: dict[str, Tensor]
    counters: dict[str, int]  # the integer scalars


@cache
def _h5py() -> Any:
    return require("h5py", "keras")


def lineage(path: str) -> list[str]:
    """A path, then each group above it but the root."""
    return [path.rsplit("/", cuts)[0] for cuts in range(path.count("/") + 1)]


@contextmanager
def _translating(file: File, kind: type[BadFile], fact: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, KeyError) as error:
        raise kind(file.label, f"{fact} ({str(error)[:200]})", "copy it again, or leave it out") from error


class _CheckedStream:
    """HDF5 loops for ever on some damaged heaps of strings, so each is checked as the library asks for it."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.stream: Any = file.stream()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def readinto(self, buffer: Any) -> int:
        offset = self.stream.tell()
        count: int = self.stream.readinto(buffer)
        head = bytes(memoryview(buffer)[:16])
        if head.startswith(b"GCOL\1\0\0\0"):
            heap, position = self.file.read(offset, int.from_bytes(head[8:], "little")), 16
            while position + 16 <= len(heap):
                index, size = struct.unpack_from("<H6xQ", heap, position)
                size = 16 + size + -size % 8 if index else size  # the free space, at index 0, counts its header
                if not 0 < size <= len(heap) - position:
                    raise OSError("a heap of strings is broken")
                position += size
        return count


class _Opened:
    """Keeps a file open for as long as a tensor needs the library to read it."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.root = _h5py().File(_CheckedStream(file), "r")
        # HDF5 calls back into Python to close a stream, so that must not wait for the interpreter's end.
        weakref.finalize(self, self.root.close)

    def get(self, path: str, checked: File, box: tuple[slice, ...]) -> Any:
        checked.read(0, 1)  # which checks the archive, though the library reads the bytes
        with _translating(self.file, BadFile, f"'{path}' is damaged"):
            part = self.root[path][box or ...]
        return part.astype(part.dtype.newbyteorder("<"), copy=False)


class _Outline(NamedTuple):
    """A file's tree, and the bytes that it was parsed from: all that lie around its tensors."""

    nodes: dict[str, Hdf5Node]
    places: dict[str, tuple[DType, Shape, int]]  # each tensor's type, shape and offset
    gaps: list[tuple[int, bytes]]

    def fits(self, file: File) -> bool:
        return all(file.read(offset, len(data)) == data for offset, data in self.gaps)


@lru_cache(maxsize=16)
def _outlines(size: int) -> deque[_Outline]:
    """Of the last files of this size. Those of one run often differ only in their tensors, and h5py is slow."""
    return deque(maxlen=4)


def read(file: File, checked: File) -> Hdf5Tree:
    """`checked` is the same file, as tensors should read it."""
    known = _outlines(file.size)
    if outline := next((one for one in tuple(known) if one.fits(file)), None):
        tensors: dict[str, Tensor] = {
            path: Stored(dtype, shape, checked, offset) for path, (dtype, shape, offset) in outline.places.items()
        }
        tree = Hdf5Tree(outline.nodes, tensors, {})
    else:
        tree = _parse(file, checked)
        if outline := _outline(file, tree):
            known.appendleft(outline)
    for path, tensor in tree.tensors.items():
        if type(tensor) is Stored and _is_counter(tensor):
            data = file.read(tensor.offset, tensor.nbytes)
            tree.counters[path] = int.from_bytes(data, "little", signed=tensor.dtype.name.startswith("int"))
    return tree


def _is_counter(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "int" and not tensor.shape


def _outline(file: File, tree: Hdf5Tree) -> _Outline | None:
    """None if the library must read a tensor, if tensors overlap, or if there is too much to keep."""
    stored = {path: tensor for path, tensor in tree.tensors.items() if type(tensor) is Stored}
    ranges = sorted((tensor.offset, tensor.offset + tensor.nbytes) for tensor in stored.values())
    gaps = [(end, start - end) for (_, end), (start, _) in pairwise([(0, 0), *ranges, (file.size, 0)]) if start != end]
    sizes = [size for _, size in gaps]
    if len(stored) < len(tree.tensors) or min(sizes, default=0) <= 0 or sum(sizes) > _KEPT_BYTES:
        return None
    places = {path: (tensor.dtype, tensor.shape, tensor.offset) for path, tensor in stored.items()}
    return _Outline(tree.nodes, places, [(offset, file.read(offset, size)) for offset, size in gaps])


def _parse(file: File, checked: File) -> Hdf5Tree:
    tree = Hdf5Tree({}, {}, {})
    # The library writes its tree last, so a file that is still being written looks broken, not short.
    with _translating(file, Unfinished, "truncated or damaged"):
        opened = _Opened(file)
        for path, node in _walk(file, opened.root, "", set()):
            if len(tree.nodes) > limits.TENSORS:
                raise limits.Exceeded(limits.TENSORS, "groups and datasets")
            attrs: Any = node.attrs if _h5py().h5a.get_num_attrs(node.id) else {}
            attributes = {name: _value(attrs, name, attrs.get_id(name).dtype) for name in attrs}
            if isinstance(node, _h5py().Group):
                tree.nodes[path] = Hdf5Node(attributes)
            elif tensor := _tensor(opened, checked, path, node):
                tree.nodes[path], tree.tensors[path] = Hdf5Node(attributes, node.dtype), tensor
                if type(tensor) is not Stored and _is_counter(tensor):
                    tree.counters[path] = int(node[()])
            else:
                tree.nodes[path] = Hdf5Node(attributes, node.dtype, _value(node, (), node.dtype))
    return tree


def _walk(file: File, group: Any, path: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    h5py = _h5py()
    if group.id in seen:
        raise ValueError(f"the group '{path}' is linked twice")
    if path.count("/") > limits.NESTING:
        raise limits.Exceeded(limits.NESTING, "levels of nesting")
    seen.add(group.id)
    yield path, group
    names: list[bytes] = []  # the low-level calls take a third of the time
    group.id.links.iterate(names.append)
    for name in sorted(names):
        inner = f"{path}/{name.decode()}" if path else name.decode()
        # Looking at a link does not follow it.
        node = h5py.h5o.open(group.id, name) if group.id.links.get_info(name).type == h5py.h5l.TYPE_HARD else None
        if isinstance(node, h5py.h5g.GroupID):
            yield from _walk(file, h5py.Group(node), inner, seen)
        elif isinstance(node, h5py.h5d.DatasetID) and _is_inside(dataset := h5py.Dataset(node, readonly=True)):
            yield inner, dataset
        else:
            raise BadFile(
                file.label,
                f"'{inner}' is a link or a dataset kept elsewhere, which could lead outside the file",
                "save the model again with Keras",
            )


def _is_inside(dataset: Any) -> bool:
    return not dataset.external and not dataset.is_virtual


def _value(holder: Any, key: Any, dtype: Any) -> Hdf5Value:
    """The type is checked first, since reading a damaged one can crash the library."""
    import numpy as np

    if not dtype.hasobject:
        return Hdf5Value(holder[key], dtype)
    if not _h5py().check_string_dtype(dtype):
        raise ValueError("it holds references or ragged arrays, which Keras never writes")
    # Keras puts UTF-8 in strings that are marked as ASCII, which h5py writes again only as bytes.
    encode = np.frompyfunc(lambda text: text.encode(errors="surrogateescape") if type(text) is str else text, 1, 1)
    return Hdf5Value(encode(np.asarray(holder[key], object)), dtype)


def _tensor(opened: _Opened, checked: File, path: str, dataset: Any) -> Tensor | None:
    """None for a dataset that holds something else than numbers."""
    stored = dataset.id.get_type()
    dtype = BFLOAT16 if dataset.dtype == _OPAQUE or stored == _brain_float() else DTYPES.get(dataset.dtype.name)
    if dtype is None and (dataset.size or 0) * dataset.dtype.itemsize > limits.HEADER_BYTES:
        raise limits.Exceeded(limits.HEADER_BYTES, "bytes in a dataset that is no tensor")
    if dtype is None or dataset.shape is None:
        return None
    shape, offset = as_shape(dataset.shape), dataset.id.get_offset()
    if offset is not None and stored == _type(dtype, dataset.dtype):
        return Stored(dtype, shape, checked, offset)
    from ckptbuild.tensors.pieces import Indexed

    if stored == _brain_float():  # which h5py reads as float32
        dtype = DTYPES[dataset.dtype.name]
    return Indexed(dtype, shape, checked, partial(opened.get, path, checked))


@cache
def _brain_float() -> Any:
    """bfloat16 spelt out as an HDF5 float, which h5py converts to float32 as it reads."""
    kind = _h5py().h5t.IEEE_F32LE.copy()
    kind.set_fields(15, 7, 8, 0, 7)
    kind.set_precision(16)
    kind.set_size(2)
    return kind


@lru_cache(maxsize=64)
def _type(dtype: DType, before: Any) -> Any:
    """The HDF5 type that holds a tensor's bytes as they are. `before` is its type in the input."""
    import numpy as np

    # Only Keras 3 loads opaque bfloat16, and not from `.h5`. So a tensor that we cast gets the type that all load.
    if dtype == BFLOAT16 and before != _OPAQUE:
        return _brain_float()
    return _h5py().h5t.py_create(np.dtype(_OPAQUE if dtype == BFLOAT16 else dtype.name), logical=True)


def describe(nodes: Mapping[str, Hdf5Node]) -> list[Any]:
    """The nodes in full, as JSON."""
    import numpy as np

    def text(value: Hdf5Value | None) -> str:
        return repr(value and (np.asarray(value.data).tolist(), value.dtype.str, value.dtype.metadata))

    return [
        [path, str(node.dtype), text(node.content), {name: text(value) for name, value in node.attributes.items()}]
        for path, node in nodes.items()
    ]


def parts(nodes: Mapping[str, Hdf5Node], tensors: Mapping[str, Tensor]) -> list[bytes | Tensor]:
    """h5py lays out a sparse file with a hole for each tensor. The parts are the tensors, and what lies between."""
    import tempfile

    with tempfile.TemporaryFile() as skeleton:
        with _h5py().File(skeleton, "w") as root:
            holes = _create(root, nodes, tensors)
        row: list[bytes | Tensor] = []
        skeleton.seek(0)
        for offset in sorted(holes):
            row += [skeleton.read(offset - skeleton.tell()), holes[offset]]
            skeleton.seek(offset + holes[offset].nbytes)
        return [part for part in (*row, skeleton.read()) if part != b""]


def _create(root: Any, nodes: Mapping[str, Hdf5Node], tensors: Mapping[str, Tensor]) -> dict[int, Tensor]:
    h5py = _h5py()
    hollow = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    hollow.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    hollow.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    hollow.set_obj_track_times(False)
    holes: dict[int, Tensor] = {}
    for path, node in nodes.items():
        if node.dtype is None:
            made = root.create_group(path) if path else root
        elif node.content:
            made = root.create_dataset(path, data=node.content.data, dtype=node.dtype, track_times=False)
        elif tensor := tensors.get(path):
            kind, space = _type(tensor.dtype, node.dtype), h5py.h5s.create_simple(tensor.shape)
            made = h5py.Dataset(h5py.h5d.create(root.id, path.encode(), kind, space, hollow))
            if tensor.count:
                holes[made.id.get_offset()] = tensor
            if node.dtype == _OPAQUE and tensor.dtype != BFLOAT16:
                node = node.without("dtype")  # which tells Keras to take the bytes as bfloat16
        else:
            continue
        for name, value in node.attributes.items():
            made.attrs.create(name, value.data, dtype=value.dtype)
    return holes
