"""The format from before TensorFlow 1.0: one table, or one to a shard, with the values inside it.

The key '' lists each tensor's name, shape and type. Each other row is one slice of a tensor, as a TensorProto.
"""

import math
from collections.abc import Iterator, Sequence

from ckptbuild.errors import BadFile
from ckptbuild.formats.tensorflow import opaque, shapes, table, wire
from ckptbuild.storage.base import File
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.crc import CRC32C
from ckptbuild.tensors.dtypes import UINT8, DType
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Constant, Shape, Tensor

# The field of a TensorProto that holds each type; the small integers share field 7. All but the bare ones are varints.
_BARE = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_FIELDS = {**_BARE, "int64": 10, "bool": 11, "float16": 13, "bfloat16": 13, "uint32": 16, "uint64": 17}
_STRINGS = 8


class _BlockElements(Tensor):
    """Elements that lie somewhere in a block, since a checksum is kept only of the whole block."""

    __slots__ = ("offset",)

    def __init__(self, dtype: DType, shape: Shape, block: Tensor, offset: int) -> None:
        super().__init__(dtype, shape, (block,))
        self.offset = offset

    def settings(self) -> object:
        return self.offset

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        return self.inputs[0].read(self.offset + start * self.dtype.size, self.offset + stop * self.dtype.size, scratch)


def read(files: Sequence[File]) -> dict[str, Tensor]:
    declared: dict[str, tuple[DType, Shape]] = {}
    parts: dict[str, list[tuple[shapes.Slice, Tensor]]] = {}
    for file in files:
        for key, row, block in _rows(file):
            if not key:
                declared |= _declared(wire.record(row).get(1), file)
                continue
            if not declared:
                raise BadFile(file.label, "a LevelDB table, but not a TensorFlow checkpoint", "check the path")
            saved = wire.record(wire.record(row)[2])
            name, part = wire.text(saved[1]), shapes.slice_of(wire.whole(saved.get(2, b"")))
            dtype, shape = declared[name]
            tensor = _tensor(dtype, shapes.sizes_of(part, shape), saved.get(3, b""), block)
            parts.setdefault(name, []).append((part, tensor))
    return {name: shapes.assemble(*declared[name], parts.get(name, [])) for name in sorted(declared)}


def _rows(file: File) -> Iterator[tuple[bytes, wire.Data, Stored | None]]:
    """With each row its block, where that is read in place. A compressed one is checked and held in memory."""
    for block in table.blocks(file):
        compressed, checksum = block.trailer()
        name = f"the block at byte {block.offset}"
        stored = None if compressed else Stored(UINT8, (block.size + 1,), file, block.offset, name, CRC32C, checksum)
        for key, row in table.rows(block.load() if compressed else wire.LazyBytes(file, block.offset, block.size)):
            yield key, row, stored


def _declared(header: wire.Data | int | None, file: File) -> dict[str, tuple[DType, Shape]]:
    if isinstance(header, int):
        raise BadFile(file.label, "the index of a checkpoint, renamed", "call it <prefix>.index, beside its data")
    found = {}
    for listed in map(wire.record, wire.repeated(bytes(header or b""), 1)):
        name = wire.text(listed[1])
        found[name] = shapes.dtype_of(listed.get(3, 0), file.label, name), shapes.shape_of(listed.get(2, b""))
    return found


def _tensor(dtype: DType, shape: Shape, proto: wire.Data, block: Stored | None) -> Tensor:
    bare = dtype.name in _BARE
    if block and block.digest is None and not bare:  # these values are decoded now, so they are checked now
        for _ in block.blocks(Scratch()):
            pass
    if dtype == opaque.STRING:
        return opaque.of_strings(wire.repeated(wire.whole(proto), _STRINGS), shape)
    values = wire.record(proto).get(_FIELDS.get(dtype.name, 7), b"")
    if bare and block and len(values) == math.prod(shape) * dtype.size > 0:
        return _BlockElements(dtype, shape, block, values.offset - block.offset)
    return Constant(dtype, shape, wire.whole(values) if bare else _widened(wire.whole(values), dtype.size))


def _widened(varints: bytes, size: int) -> bytes:
    data, position = bytearray(), 0
    while position < len(varints):
        value, position = wire.varint(varints, position)
        data += (value % (1 << 8 * size)).to_bytes(size, "little")
    return bytes(data)
