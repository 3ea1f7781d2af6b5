"""The tensor bundle of TF1 and TF2: `<prefix>.index`, and the bare bytes in `<prefix>.data-00000-of-0000N`.

The index is a table. The key '' holds the number of shards. Each other row gives a tensor's type (field 1), shape (2),
shard (3), offset (4), size (5) and checksum (6), or else its slices (7), which have rows under keys that begin with 0.
"""

from collections.abc import Mapping
from functools import cache

from ckptbuild.errors import BadFile, Error
from ckptbuild.formats.tensorflow import opaque, shapes, table, wire
from ckptbuild.storage.base import File
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.crc import CRC32C
from ckptbuild.tensors.layout import Deferred, FileLayout
from ckptbuild.tensors.sources import Hashed, Stored, checksummed
from ckptbuild.tensors.tensor import Tensor

_VERSION = 1
_CHECKSUM_TAG = b"\x35"  # field 6, of four bytes


def shard_suffix(index: int, count: int) -> str:
    return f".data-{index:05}-of-{count:05}"


def read(prefix: Entry) -> dict[str, Tensor]:
    index = prefix.plus(".index").open()
    rows = table.load(index)
    if b"" not in rows:
        raise ValueError("its index has no header")
    header = wire.record(rows.pop(b""))
    if header.get(2) or wire.record(header.get(3, b"")).get(2, 0) > _VERSION:
        raise BadFile(index.label, "big-endian, or of a later version of the format", "ckptbuild does not read it")

    @cache
    def shard(number: int) -> File:
        if number >= header.get(1, 0):
            raise ValueError("a tensor lies in a shard that the header does not count")
        return prefix.plus(shard_suffix(number, header[1])).open()

    def tensor_of(name: str, key: bytes) -> Tensor:
        row = wire.record(rows[key])
        dtype, shape = shapes.dtype_of(row.get(1, 0), index.label, name), shapes.shape_of(row.get(2, b""))
        if 7 in row and key[0]:
            parts = map(shapes.slice_of, wire.repeated(rows[key], 7))
            return shapes.assemble(dtype, shape, [(part, tensor_of(name, _slice_key(key, part))) for part in parts])
        file, offset, size, checksum = shard(row.get(3, 0)), row.get(4, 0), row.get(5, 0), row.get(6, b"")
        if dtype.kind == "opaque":
            return opaque.stored(dtype, shape, file, offset, size, name, table.unmasked(checksum))
        tensor = Stored(dtype, shape, file, offset, name, CRC32C, table.unmasked(checksum))
        if tensor.nbytes != size:
            raise ValueError(f"the size of '{name}' does not match its shape")
        return tensor

    return {(name := wire.text(key)): tensor_of(name, key) for key in rows if key[0]}


def _slice_key(key: bytes, part: shapes.Slice) -> bytes:
    """The name and the slice, in a code that keeps their order. UTF-8 has none of the bytes that it would escape."""
    rank = bytes([1, len(part)]) if part else b"\0"
    return b"\0" + key + b"\0\1" + rank + b"".join(_ordered(number) for side in part for number in side)


def _ordered(number: int) -> bytes:
    """A signed number whose leading ones count its bytes."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def files(tensors: Mapping[str, Tensor], prefix: str) -> list[FileLayout]:
    """One shard with no slices, which restores into any partitioning."""
    laid: dict[bytes, Hashed | opaque.Opaque] = {}
    # Widest first keeps each one aligned.
    for name, tensor in sorted(tensors.items(), key=lambda pair: (-pair[1].dtype.size, pair[0])):
        foreign = tensor.dtype.kind == "opaque" and not isinstance(tensor, opaque.Opaque)
        if tensor.dtype not in shapes.CODES or foreign or not name or "\0" in name:
            raise Error(
                f"a TensorFlow checkpoint cannot hold '{name}' ({tensor.dtype.name})", "leave it out with 'exclude'"
            )
        laid[wire.raw(name)] = tensor if isinstance(tensor, opaque.Opaque) else checksummed(tensor, CRC32C)

    def index() -> bytes:
        rows = {b"": wire.message((1, 1), (3, wire.message((1, _VERSION))))}
        offset = 0
        for key, tensor in laid.items():
            shape = shapes.packed_shape(tensor.extent if isinstance(tensor, opaque.Opaque) else tensor.shape)
            row = wire.message((1, shapes.CODES[tensor.dtype]), (2, shape), (4, offset), (5, tensor.nbytes))
            rows[key] = row + _CHECKSUM_TAG + table.masked(tensor.checksum)
            offset += tensor.nbytes
        return table.dump(rows)

    shard = FileLayout(prefix + shard_suffix(0, 1), list(laid.values()))
    return [shard, FileLayout(f"{prefix}.index", [Deferred(0, index)])]
