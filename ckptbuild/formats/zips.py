"""Zip archives whose members are tensors: the container of PyTorch, npz and Keras files.

Each member is a local header and its data. A directory at the end repeats the headers, with their offsets. Sizes and
offsets past 32 bits go in a zip64 extra field.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ckptbuild import limits
from ckptbuild.errors import BadFile
from ckptbuild.formats import zip_directory
from ckptbuild.formats.zip_directory import END, LOCATOR, UTF8, WIDE, WIDE_END, Member
from ckptbuild.storage.base import File, Window
from ckptbuild.storage.spool import spooled
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.crc import CRC32, Crc
from ckptbuild.tensors.dtypes import UINT8, DType
from ckptbuild.tensors.layout import Deferred, Part, size_of
from ckptbuild.tensors.sources import FileTensor, Hashed, Stored, checksummed
from ckptbuild.tensors.tensor import Shape, Tensor, Unpacked

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_LENGTHS = struct.Struct("<26xHH")  # of the name and the extra field, with which a local header ends
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_EPOCH, _ZIP64_VERSION = 0x21, 45  # the date is 1980-01-01, so that equal content gives equal bytes
_UNREADABLE = 0x61  # the flags of encryption and of patches
_ALIGNMENT = 64  # which `torch.load(mmap=True)` relies on
_PADDINGS = [struct.pack("<2sH", b"FB", size) + bytes(size) for size in range(_ALIGNMENT)]
_CHUNK = 1 << 20


def first_name(head: bytes) -> str:
    """The name of the first member, or '' if this is not the start of a zip archive."""
    if not head.startswith(b"PK\3\4"):
        return ""
    return head[_LOCAL.size : _LOCAL.size + int.from_bytes(head[26:28], "little")].decode(errors="replace")


class Archive:
    def __init__(self, file: File) -> None:
        self.file = file
        self.members = zip_directory.read(file)
        self.crc: Crc | None = CRC32  # None for an archive that was written without checksums

    def files(self) -> dict[str, FileTensor]:
        """Each member but the folders, as bytes."""
        return {name: self.whole(name) for name in self.members if not name.endswith("/")}

    def whole(self, name: str) -> FileTensor:
        return self.tensor(name, UINT8, (self.members[name].size,))

    def tensor(self, name: str, dtype: DType, shape: Shape, skip: int = 0) -> FileTensor:
        """A member as a tensor, checked against its CRC. The first `skip` bytes are a header to pass over."""
        _, size, _, checksum, compression, _ = member = self._readable(name)
        if skip:  # CRCs are linear, so the header's share can be taken out
            checksum = CRC32.join(CRC32.compute(self.start(name, skip)), checksum, size - skip)
        tensor = (_Inflated if compression else _Plain)(self, name, member, dtype, shape, skip, checksum)
        if skip + tensor.count * dtype.size != size:
            raise ValueError(f"'{name}' has {size} bytes, not {skip + tensor.nbytes}")
        return tensor

    def _readable(self, name: str) -> Member:
        header, size, stored_size, _, compression, flags = member = self.members[name]
        if flags & _UNREADABLE or compression not in (0, 8):
            raise BadFile(self.file.label, f"'{name}' is encrypted, or compressed other than by deflate", "zip it anew")
        self.file.check(header, _LOCAL.size + stored_size)
        if size > stored_size * (limits.EXPANSION if compression else 1):
            raise ValueError(f"'{name}' claims to hold more than its stored bytes can")
        return member

    def start(self, name: str, size: int) -> bytes:
        """The first bytes of a member."""
        found = b""
        with _translating(self.file, name):
            for chunk in _content(self.file, name, self._readable(name), max(size, 1024)):
                if len(found := found + chunk) >= size:
                    break
        return found[:size]

    def read(self, name: str) -> bytes:
        """The whole of a member that is metadata."""
        limits.check(self.members[name].size, limits.HEADER_BYTES, f"bytes in '{name}'")
        return bytes(self.whole(name).load())

    def opened(self, name: str) -> File:
        """A member as a file that can seek. Its checksum is checked only if it has to be unpacked."""
        member = self._readable(name)
        if member.compression:
            return spooled(self.file.label, member.size, self.whole(name).blocks(Scratch()))
        return Window(self.file, _data_offset(self.file, member.header, member.stored_size), member.size)


@contextmanager
def _translating(file: File, name: str) -> Iterator[None]:
    try:
        yield
    except (zlib.error, EOFError, UnicodeError) as error:
        raise BadFile(file.label, f"'{name}' is damaged ({error})", "copy it again, or leave it out") from error


def _data_offset(file: File, header: int, size: int) -> int:
    """Where a member's bytes begin, which only its local header tells."""
    offset: int = header + _LOCAL.size + sum(_LENGTHS.unpack(file.read(header, _LOCAL.size)))
    file.check(offset, size)
    return offset


def _content(file: File, name: str, member: Member, step: int) -> Iterator[bytes]:
    """A member's bytes, at most `step` at a time."""
    mark, _, flags, *_, named, extra = _LOCAL.unpack(file.read(member.header, _LOCAL.size))
    spelt = file.read(member.header + _LOCAL.size, named).decode("utf-8" if flags & UTF8 else "cp437")
    if mark != b"PK\3\4" or spelt.partition("\0")[0] != name:
        raise zlib.error("its header differs from the directory")
    offset = member.header + _LOCAL.size + named + extra
    end, missing, checksum = offset + member.stored_size, member.size, 0
    inflater, pending, chunk = zlib.decompressobj(-zlib.MAX_WBITS), b"", b""
    while missing:
        if not pending:
            pending = file.read(offset, min(step, end - offset))
            offset += len(pending)
        if member.compression:
            chunk, pending = inflater.decompress(pending, min(step, missing)), inflater.unconsumed_tail
        else:
            chunk, pending = pending[:missing], b""
        if not chunk and (inflater.eof or (offset == end and not pending)):
            raise EOFError("it ends early")
        missing, checksum = missing - len(chunk), zlib.crc32(chunk, checksum)
        if missing:
            yield chunk
    _verify(member, checksum)
    yield chunk


def _verify(member: Member, checksum: int) -> None:
    if checksum != member.checksum:
        raise zlib.error("it fails its stored checksum")


class _Plain(Stored):
    """Finds its offset when first read, so that opening an archive costs nothing for the members left alone."""

    __slots__ = ("header", "skip")

    def __init__(
        self, archive: Archive, name: str, member: Member, dtype: DType, shape: Shape, skip: int, stored: int
    ) -> None:
        FileTensor.__init__(self, dtype, shape, archive.file, name, archive.crc, stored)
        self.header, self.skip, self.offset = member.header, skip, 0

    def reach(self, size: int) -> int:
        """The bytes from its header to its end, if its extra field is of the usual length."""
        return min(_LOCAL.size + len(self.name) + 2 * _ALIGNMENT + size, self.file.size - self.header)

    def expect(self) -> None:
        self.file.expect(self.header, self.reach(self.skip + self.nbytes))

    def expect_run(self, start: int, stop: int) -> None:
        if start == 0 and stop == self.count:
            self.expect()
        elif self.seekable:
            self.locate()
            super().expect_run(start, stop)

    def locate(self) -> None:
        self.offset = self.offset or _data_offset(self.file, self.header, self.skip + self.nbytes) + self.skip

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        # One read gives both the header and the data. It runs into the next member, which a remote file would let go.
        if not self.offset and stop - start == self.count and not self.file.remote:
            size = self.count * self.dtype.size
            both = scratch.take(self.reach(self.skip + size), self.header)
            self.file.read_into(both, self.header)
            named, extra = _LENGTHS.unpack_from(both)
            if len(data := both[(first := _LOCAL.size + named + extra + self.skip) : first + size]) == size:
                return data
        self.locate()
        return super().fetch(start, stop, scratch)


class _Inflated(_Plain):
    """Deflate cannot seek, so a member is unpacked to a temporary file, which lasts until its last block is read."""

    __slots__ = ("member", "spool")
    seekable = False

    def __init__(
        self, archive: Archive, name: str, member: Member, dtype: DType, shape: Shape, skip: int, stored: int
    ) -> None:
        super().__init__(archive, name, member, dtype, shape, skip, stored)
        self.member = member
        self.spool: Unpacked[File] = Unpacked(self.count)

    def expect(self) -> None:
        self.file.expect(self.header, self.reach(self.member.stored_size))

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        data = scratch.take((stop - start) * self.dtype.size)
        self.spool.for_reading(stop - start, self._inflate).read_into(data, self.skip + start * self.dtype.size)
        return data

    def _inflate(self) -> File:
        with _translating(self.file, self.name):
            return spooled(self.name, self.member.size, _content(self.file, self.name, self.member, _CHUNK))


def lay_out(members: Iterable[tuple[str, Iterable[Part]]]) -> list[Part]:
    """The parts of an uncompressed archive. Each member is a name and the pieces of its content."""
    parts: list[Part] = []
    written: list[_Written] = []
    offset, listed = 0, WIDE_END.size + LOCATOR.size + END.size
    for name, content in members:
        pieces = [checksummed(piece, CRC32) if isinstance(piece, Tensor) else piece for piece in content]
        written.append(member := _Written(name.encode(), tuple(pieces), offset))
        header = _LOCAL.size + len(member.name) + len(member.extra)
        early = all(type(piece) is bytes or (piece is pieces[-1] and isinstance(piece, Tensor)) for piece in pieces)
        parts.append(Deferred(header, member, early))
        parts += pieces
        listed += _CENTRAL.size + len(member.name) + len(_wide_fields(member.size, offset))
        offset += header + member.size
    parts.append(Deferred(listed, partial(_directory, written, offset)))
    return parts


class _Written:
    """A member of an output. Calling it gives its local header, once its tensors have been written."""

    __slots__ = ("extra", "known", "name", "offset", "pieces", "size")

    def __init__(self, name: bytes, pieces: Sequence[bytes | Hashed | Deferred], offset: int) -> None:
        self.name, self.pieces, self.offset = name, pieces, offset
        self.size = sum(map(size_of, pieces))
        wide = _wide_fields(self.size, 0)
        self.extra = wide + _PADDINGS[-(offset + _LOCAL.size + len(name) + len(wide) + 4) % _ALIGNMENT]
        self.known: int | None = None

    def checksum(self) -> int:
        if self.known is None:
            total = 0
            for piece in self.pieces:
                if isinstance(piece, (bytes, Deferred)):
                    total = zlib.crc32(piece if isinstance(piece, bytes) else piece.make(), total)
                else:
                    total = CRC32.join(total, piece.checksum, piece.nbytes) if total else piece.checksum
            self.known = total
        return self.known

    def fields(self, extra: bytes) -> tuple[int, ...]:
        """What the local header and the directory both say of it."""
        size = self.size if self.size < WIDE else WIDE
        return _ZIP64_VERSION, UTF8, 0, 0, _EPOCH, self.checksum(), size, size, len(self.name), len(extra)

    def __call__(self) -> bytes:
        return _LOCAL.pack(b"PK\3\4", *self.fields(self.extra)) + self.name + self.extra


def _wide_fields(size: int, offset: int) -> bytes:
    if size < WIDE and offset < WIDE:
        return b""
    wide = [number for number in (size, size, offset) if number >= WIDE]
    return struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide)


def _directory(members: list[_Written], start: int) -> bytes:
    listing = bytearray()
    for member in members:
        extra, offset = _wide_fields(member.size, member.offset), min(member.offset, WIDE)
        listing += _CENTRAL.pack(b"PK\1\2", _ZIP64_VERSION, *member.fields(extra), 0, 0, 0, 0, offset)
        listing += member.name + extra
    count, size = len(members), len(listing)
    listing += WIDE_END.pack(b"PK\6\6", 44, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, size, start)
    listing += LOCATOR.pack(b"PK\6\7", 0, start + size, 1)
    count = min(count, 0xFFFF)
    listing += END.pack(b"PK\5\6", 0, 0, count, count, min(size, WIDE), min(start, WIDE), 0)
    return bytes(listing)
