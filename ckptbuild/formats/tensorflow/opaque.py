"""Tensors of strings and of variants (such as dataset iterators), which travel as runs of bytes.

Strings are all their lengths, a checksum of those, then all their bytes. Each variant is its length, its bytes and a
checksum. Lengths are stored as varints, but are checksummed as integers of fixed width.
"""

import math
import struct
from collections.abc import Iterator, Sequence

from fastcrc import crc32

from ckptbuild.formats.tensorflow import table, wire
from ckptbuild.storage.base import File
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.crc import CRC32C
from ckptbuild.tensors.dtypes import DTYPES, DType
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import BLOCK, Constant, Shape, Tensor

STRING = DTYPES["string"]


class Opaque(Tensor):
    """Its `shape` counts bytes. `extent` is the shape that TensorFlow sees, and `checksum` the one that it expects."""

    __slots__ = ("checksum", "extent")

    def __init__(self, data: Tensor, extent: Shape, checksum: int) -> None:
        super().__init__(data.dtype, data.shape, (data,))
        self.extent = extent
        self.checksum = checksum

    def settings(self) -> object:
        return self.extent

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        return self.inputs[0].read(start, stop, scratch)


class _CheckedOpaque(Stored):
    __slots__ = ("elements",)
    elements: int

    def finish(self, digest: bytes, checksum: int) -> None:
        checksum = 0
        try:
            for run in self._summed(wire.LazyBytes(self.file, self.offset, self.count)):
                checksum = crc32.iscsi(run, checksum)
        except ValueError, IndexError, struct.error:
            checksum = ~self.stored
        super().finish(digest, checksum)

    def _summed(self, data: wire.LazyBytes) -> Iterator[bytes]:
        """The bytes that the stored checksum is of."""
        position = 0
        for _ in range(self.elements):
            length, position = wire.varint(data, position)
            yield struct.pack("<I" if self.dtype == STRING and length < 1 << 32 else "<Q", length)
            if self.dtype != STRING:
                yield from _runs(data[position : position + length + 4])
                position += length + 4
        yield from _runs(data[position:])


def _runs(data: wire.LazyBytes) -> Iterator[bytes]:
    return (bytes(data[start : start + BLOCK]) for start in range(0, len(data), BLOCK))


def stored(dtype: DType, extent: Shape, file: File, offset: int, size: int, name: str, checksum: int) -> Opaque:
    data = _CheckedOpaque(dtype, (size,), file, offset, name, CRC32C, checksum)
    data.elements = math.prod(extent)
    return Opaque(data, extent, checksum)


def of_strings(strings: Sequence[bytes], extent: Shape) -> Opaque:
    if len(strings) != math.prod(extent):
        raise ValueError("a tensor's size does not match its shape")
    lengths = struct.pack(f"<{len(strings)}I", *map(len, strings))
    rest = table.masked(CRC32C.compute(lengths)) + b"".join(strings)
    data = b"".join(wire.packed(len(string)) for string in strings) + rest
    return Opaque(Constant(STRING, (len(data),), data), extent, CRC32C.compute(lengths + rest))


def strings_of(tensor: Tensor) -> list[bytes]:
    if not isinstance(tensor, Opaque) or tensor.dtype != STRING:
        raise ValueError("a tensor that should hold strings does not")
    data, position, lengths = bytes(tensor.load()), 0, []
    for _ in range(math.prod(tensor.extent)):
        length, position = wire.varint(data, position)
        lengths.append(length)
    position += 4
    return [data[position : (position := position + length)] for length in lengths]
