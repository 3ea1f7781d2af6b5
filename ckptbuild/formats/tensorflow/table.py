"""The LevelDB table that holds a checkpoint's index, or all of a V1 checkpoint.

Blocks of sorted keys and values come first, then a block that lists them, then a footer that points to that one. A
block is followed by a byte that says whether it is compressed, and by a checksum of both.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from ckptbuild import limits
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats.tensorflow.wire import Data, packed, varint
from ckptbuild.storage.base import File
from ckptbuild.tensors.crc import CRC32C

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER = 48
_TRAILER = 5
_MASK = 0xA282EAD8
_ROWS = 1024  # to a block that is written


def masked(checksum: int) -> bytes:
    """A CRC-32C as TensorFlow stores it."""
    return (((checksum >> 15 | checksum << 17) + _MASK) & 0xFFFFFFFF).to_bytes(4, "little")


def unmasked(stored: bytes) -> int:
    rotated = (int.from_bytes(stored, "little") - _MASK) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def is_table(file: File) -> bool:
    return file.size >= _FOOTER and file.read(file.size - len(_MAGIC), len(_MAGIC)) == _MAGIC


class Block(NamedTuple):
    file: File
    offset: int
    size: int

    def trailer(self) -> tuple[bool, int]:
        """Whether it is compressed, and the checksum of it and one more byte."""
        data = self.file.read(self.offset + self.size, _TRAILER)
        return data[0] != 0, unmasked(data[1:])

    def load(self) -> bytes:
        data = self.file.read(self.offset, self.size + _TRAILER)
        if masked(CRC32C.compute(data[:-4])) != data[-4:]:
            raise BadFile(self.file.label, "a block fails its stored checksum", "restore the file from a copy")
        return _inflate(data[: self.size]) if data[self.size] else data[: self.size]


def _inflate(data: bytes) -> bytes:
    import cramjam

    most = min(limits.HEADER_BYTES, len(data) * limits.EXPANSION)
    limits.check(varint(data, 0)[0], most, "bytes from this compressed block")
    try:
        return bytes(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError as error:
        raise ValueError(error) from error


def _block_at(file: File, handle: Data, position: int = 0) -> tuple[Block, int]:
    offset, position = varint(handle, position)
    size, position = varint(handle, position)
    if offset + size + _TRAILER > file.size - _FOOTER:
        raise ValueError("a block lies outside its table")
    return Block(file, offset, size), position


def blocks(file: File) -> Iterator[Block]:
    if not is_table(file):
        raise Unfinished(file.label, "truncated: it lacks the end of its table", "copy it again, or leave it out")
    footer = file.read(file.size - _FOOTER, _FOOTER)
    listing, _ = _block_at(file, footer, _block_at(file, footer)[1])
    end = 0
    for _, handle in rows(listing.load()):
        block, _ = _block_at(file, handle)
        if block.offset < end:
            raise ValueError("the blocks of its table overlap")
        end = block.offset + block.size + _TRAILER
        yield block


def rows(block: Data) -> Iterator[tuple[bytes, Data]]:
    """Each key shares its start with the one before. The block ends in offsets to seek by, and their number."""
    end = len(block) - 4 - 4 * int.from_bytes(bytes(block[-4:]), "little")
    key, position, room = b"", 0, len(block) * limits.EXPANSION
    while position < end:
        shared, position = varint(block, position)
        own, position = varint(block, position)
        size, position = varint(block, position)
        key = key[:shared] + bytes(block[position : position + own])
        position += own + size
        room -= len(key)
        if position > end or room < 0:
            break
        yield key, block[position - size : position]
    if position != end or room < 0:
        raise ValueError("a block of its table is malformed")


def load(file: File) -> dict[bytes, bytes]:
    """A whole table, checked."""
    found: dict[bytes, bytes] = {}
    room = limits.HEADER_BYTES
    for block in blocks(file):
        for key, value in rows(block.load()):
            found[key] = bytes(value)
            room -= len(key) + len(value)
            if room < 0:
                raise limits.Exceeded(limits.HEADER_BYTES, "bytes in an index")
            if len(found) > 2 * limits.TENSORS:  # a sliced tensor has two rows or more
                raise limits.Exceeded(limits.TENSORS, "tensors")
    return found


def dump(pairs: dict[bytes, bytes]) -> bytes:
    out = bytearray()

    def add(held: Sequence[tuple[bytes, bytes]]) -> bytes:
        block, starts = bytearray(), []
        for key, value in held:
            starts.append(len(block))
            block += b"\0" + packed(len(key)) + packed(len(value)) + key + value
        starts = starts or [0]
        block += struct.pack(f"<{len(starts) + 1}Ix", *starts, len(starts))
        handle = packed(len(out)) + packed(len(block) - 1)
        out.extend(block + masked(CRC32C.compute(bytes(block))))
        return handle

    listing = [(run[-1][0], add(run)) for run in batched(sorted(pairs.items()), _ROWS, strict=False)]
    handles = add([]) + add(listing)
    return bytes(out) + handles.ljust(_FOOTER - len(_MAGIC), b"\0") + _MAGIC
