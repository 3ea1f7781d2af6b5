"""Zip archives whose members are tensors: the container of PyTorch, npz and Keras files.

Each member is a local header and its data. A directory at the end repeats the headers, with their offsets. Sizes and
offsets past 32 bits go in a zip64 extra field.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any, BinaryIO

from ckptbuild import limits
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats.spool import spooled
from ckptbuild.storage.base import File
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.crc import CRC32
from ckptbuild.tensors.dtypes import UINT8, DType
from ckptbuild.tensors.layout import Deferred, Part, size_of
from ckptbuild.tensors.sources import FileTensor, Hashed, Stored, checksummed
from ckptbuild.tensors.tensor import Shape, Tensor, Unpacked

if TYPE_CHECKING:
    from zipfile import ZipInfo

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_WIDE = 0xFFFFFFFF
_END_BYTES = 56 + 20 + 22  # the three records after the directory
_UTF8, _EPOCH, _ZIP64_VERSION = 0x800, 0x21, 45  # the date is 1980-01-01, so that equal content gives equal bytes
_ALIGNMENT = 64  # which `torch.load(mmap=True)` relies on


def first_name(head: bytes) -> str:
    """The name of the first member, or '' if this is not the start of a zip archive."""
    if not head.startswith(b"PK\3\4"):
        return ""
    return head[_LOCAL.size : _LOCAL.size + int.from_bytes(head[26:28], "little")].decode(errors="replace")


class Bounded:
    """`zipfile` and `tarfile` read as much as an archive says that its directory or a header has."""

    def __init__(self, stream: BinaryIO, limit: int, unit: str) -> None:
        self.limit, self.unit = limit, unit
        self.stream, self.seek, self.tell, self.seekable = stream, stream.seek, stream.tell, stream.seekable

    def read(self, size: int = -1) -> bytes:
        limits.check(size, self.limit, self.unit)
        return self.stream.read(size)


class Archive:
    def __init__(self, file: File) -> None:
        import zipfile

        self.file = file
        self.has_checksums = True
        stream: Any = Bounded(file.stream(), limits.HEADER_BYTES, "bytes in a zip directory")
        with self.translating(Unfinished, "truncated: its zip directory is missing or broken"):
            self.zip = zipfile.ZipFile(stream)
        self.members = {info.filename: info for info in self.zip.infolist()}
        # Nothing checks the directory, and `zipfile` would take the entries that follow a wrong length for a comment.
        if any(b"PK\1\2" in info.comment for info in self.members.values()):
            raise ValueError("an entry of its zip directory runs over the next")

    @contextmanager
    def translating(self, kind: type[BadFile], fact: str) -> Iterator[None]:
        import zipfile

        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError, OverflowError) as error:
            raise kind(self.file.label, f"{fact} ({error})", "copy it again, or leave it out") from error

    def tensor(self, name: str, dtype: DType, shape: Shape, skip: int = 0) -> FileTensor:
        """A member as a tensor, checked against its CRC. The first `skip` bytes are a header to pass over."""
        info = self.members[name]
        if info.flag_bits & 1 or info.compress_type not in (0, 8):
            raise BadFile(self.file.label, f"'{name}' is encrypted, or compressed other than by deflate", "zip it anew")
        self.file.check(info.header_offset, _LOCAL.size + info.compress_size)
        if info.file_size > info.compress_size * (limits.EXPANSION if info.compress_type else 1):
            raise ValueError(f"'{name}' claims to hold more than its stored bytes can")
        stored = info.CRC
        if skip:  # CRCs are linear, so the header's share can be taken out
            stored = CRC32.join(CRC32.compute(self.start(name, skip)), stored, info.file_size - skip)
        member = (_Inflated if info.compress_type else _ZipMember)(self, info, dtype, shape, skip, stored)
        if skip + member.nbytes != info.file_size:
            raise ValueError(f"'{name}' has {info.file_size} bytes, not {skip + member.nbytes}")
        return member

    def start(self, name: str, size: int) -> bytes:
        """The first bytes of a member."""
        with self.translating(BadFile, f"'{name}' is damaged"), self.zip.open(self.members[name]) as member:
            return member.read(size)

    def read(self, name: str) -> bytes:
        """The whole of a member that is metadata."""
        size = self.members[name].file_size
        limits.check(size, limits.HEADER_BYTES, f"bytes in '{name}'")
        return bytes(self.tensor(name, UINT8, (size,)).load())

    def data_offset(self, info: "ZipInfo") -> int:
        """Where a member's bytes begin, which only its local header tells."""
        *_, name_size, extra_size = _LOCAL.unpack(self.file.read(info.header_offset, _LOCAL.size))
        offset: int = info.header_offset + _LOCAL.size + name_size + extra_size
        self.file.check(offset, info.compress_size)
        return offset


class _ZipMember(Stored):
    """Finds its offset when first read, so that opening an archive costs nothing for the members left alone."""

    __slots__ = ("archive", "info", "skip")

    def __init__(self, archive: Archive, info: "ZipInfo", dtype: DType, shape: Shape, skip: int, stored: int) -> None:
        crc = CRC32 if archive.has_checksums else None
        FileTensor.__init__(self, dtype, shape, archive.file, info.filename, crc, stored)
        self.archive, self.info, self.skip, self.offset = archive, info, skip, 0

    def expect(self) -> None:
        start, headers = self.info.header_offset, _LOCAL.size + len(self.name) + 2 * _ALIGNMENT
        self.file.expect(start, min(headers + self.info.compress_size, self.file.size - start))

    def expect_run(self, start: int, stop: int) -> None:
        if start == 0 and stop == self.count:
            self.expect()
        elif self.seekable:
            self.locate()
            super().expect_run(start, stop)

    def locate(self) -> None:
        self.offset = self.offset or self.archive.data_offset(self.info) + self.skip

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        self.locate()
        return super().fetch(start, stop, scratch)


class _Inflated(_ZipMember):
    """Deflate cannot seek, so a member is unpacked to a temporary file, which lasts until its last block is read."""

    __slots__ = ("spool",)
    seekable = False

    def __init__(self, archive: Archive, info: "ZipInfo", dtype: DType, shape: Shape, skip: int, stored: int) -> None:
        super().__init__(archive, info, dtype, shape, skip, stored)
        self.spool: Unpacked[File] = Unpacked(self.count)

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        data = scratch.take((stop - start) * self.dtype.size)
        self.spool.for_reading(stop - start, self._inflate).read_into(data, self.skip + start * self.dtype.size)
        return data

    def _inflate(self) -> File:
        with self.archive.translating(BadFile, f"'{self.name}' is damaged"), self.archive.zip.open(self.info) as member:
            return spooled(self.name, self.info.file_size, iter(partial(member.read, 1 << 20), b""))


def lay_out(members: Iterable[tuple[str, Iterable[Part]]]) -> list[Part]:
    """The parts of an uncompressed archive. Each member is a name and the pieces of its content."""
    parts: list[Part] = []
    directory: list[tuple[bytes, Callable[[], int], int, int]] = []
    offset = 0
    for text, content in members:
        name = text.encode()
        pieces = [checksummed(piece, CRC32) if isinstance(piece, Tensor) else piece for piece in content]
        size, checksum = sum(map(size_of, pieces)), cache(partial(_checksum, pieces))
        extra = struct.pack("<HHQQ", 1, 16, size, size) if size >= _WIDE else b""
        padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        header = Deferred(_LOCAL.size + len(name) + len(extra), partial(_local_header, name, checksum, size, extra))
        parts += [header, *pieces]
        directory.append((name, checksum, size, offset))
        offset += header.size + size
    listed = sum(_CENTRAL.size + len(name) + len(_wide_fields(size, start)) for name, _, size, start in directory)
    return [*parts, Deferred(listed + _END_BYTES, partial(_directory, directory, offset))]


def _checksum(pieces: Iterable[bytes | Hashed | Deferred]) -> int:
    total = 0
    for piece in pieces:
        if isinstance(piece, Hashed):
            total = CRC32.join(total, piece.checksum, piece.nbytes)
        else:
            total = zlib.crc32(piece if isinstance(piece, bytes) else piece.make(), total)
    return total


def _wide_fields(size: int, offset: int) -> bytes:
    wide = [number for number in (size, size, offset) if number >= _WIDE]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""


def _fields(name: bytes, checksum: int, size: int, extra: bytes) -> tuple[int, ...]:
    """What the local header and the directory both say of a member."""
    return _ZIP64_VERSION, _UTF8, 0, 0, _EPOCH, checksum, min(size, _WIDE), min(size, _WIDE), len(name), len(extra)


def _local_header(name: bytes, checksum: Callable[[], int], size: int, extra: bytes) -> bytes:
    return _LOCAL.pack(b"PK\3\4", *_fields(name, checksum(), size, extra)) + name + extra


def _directory(members: list[tuple[bytes, Callable[[], int], int, int]], start: int) -> bytes:
    listing = bytearray()
    for name, checksum, size, offset in members:
        extra = _wide_fields(size, offset)
        fields = _fields(name, checksum(), size, extra)
        listing += _CENTRAL.pack(b"PK\1\2", _ZIP64_VERSION, *fields, 0, 0, 0, 0, min(offset, _WIDE)) + name + extra
    count, size = len(members), len(listing)
    listing += struct.pack(
        "<4sQHHIIQQQQ", b"PK\6\6", 44, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, size, start
    )
    listing += struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1)
    count = min(count, 0xFFFF)
    listing += struct.pack("<4sHHHHIIH", b"PK\5\6", 0, 0, count, count, min(size, _WIDE), min(start, _WIDE), 0)
    return bytes(listing)
