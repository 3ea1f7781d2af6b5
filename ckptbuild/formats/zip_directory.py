"""Reads the directory at the end of a zip archive.

`zipfile` would too, but takes three times the time and memory, and a PyTorch file has a member for each tensor.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ckptbuild import limits
from ckptbuild.errors import Unfinished
from ckptbuild.storage.base import File

WIDE = 0xFFFFFFFF  # in place of a number that is in the zip64 extra field
UTF8 = 0x800  # the flag of a name that is not in code page 437
END = struct.Struct("<4sHHHHIIH")
WIDE_END = struct.Struct("<4sQHHIIQQQQ")
LOCATOR = struct.Struct("<4sIQI")

_ENTRY = struct.Struct("<4s2xBxHH4xIIIHHH8xI")
_NEWEST_VERSION = 63
_LONGEST_COMMENT = 0xFFFF


class Member(NamedTuple):
    header: int  # the offset of its local header
    size: int
    stored_size: int
    checksum: int
    compression: int  # 0 for none, 8 for deflate
    flags: int


def read(file: File) -> dict[str, Member]:
    """The members by name. That of a folder ends in a slash."""
    try:
        start, size, shift = _locate(file)
        limits.check(size, limits.HEADER_BYTES, "bytes in a zip directory")
        return _members(file.read(start, size), shift)
    except (_Broken, struct.error, UnicodeError) as error:
        fact = f"truncated: its zip directory is missing or broken ({error})"
        raise Unfinished(file.label, fact, "copy it again, or leave it out") from error


class _Broken(Exception):
    pass


def _locate(file: File) -> tuple[int, int, int]:
    """The directory's offset and size, and how many bytes come before the archive."""
    for comment in (0, _LONGEST_COMMENT):
        first = max(0, file.size - WIDE_END.size - LOCATOR.size - END.size - comment)
        tail = file.read(first, file.size - first)
        end = tail.rfind(b"PK\5\6", -END.size - comment, 4 - END.size)
        if end >= 0 and (comment or tail.endswith(b"\0\0")):
            break
    else:
        raise _Broken("it has no end record")
    *_, size, start, _ = END.unpack_from(tail, end)
    if end >= LOCATOR.size and tail.startswith(b"PK\6\7", end - LOCATOR.size):
        _, disk, _, disks = LOCATOR.unpack_from(tail, end - LOCATOR.size)
        if disk or disks > 1:
            raise _Broken("it spans several disks")
        if (wide := end - LOCATOR.size - WIDE_END.size) >= 0 and tail.startswith(b"PK\6\6", wide):
            end, (*_, size, start) = wide, WIDE_END.unpack_from(tail, wide)
    if size > first + end:
        raise _Broken("it is larger than the file")
    return first + end - size, size, first + end - size - start


def _members(listing: bytes, shift: int) -> dict[str, Member]:
    members = {}
    at, unpack, new = 0, _ENTRY.unpack_from, tuple.__new__
    while at < len(listing):
        mark, version, flags, method, checksum, stored, size, named, extra, comment, header = unpack(listing, at)
        if mark != b"PK\1\2" or version > _NEWEST_VERSION:
            raise _Broken("an entry does not begin as one")
        start = at + _ENTRY.size
        at = start + named
        name = listing[start:at].decode("utf-8" if flags & UTF8 else "cp437")
        if extra:
            size, stored, header = _widened(listing[at : at + extra], size, stored, header)
        # No checksum covers the directory, and the entries that follow a wrong length would pass for a comment.
        if comment and b"PK\1\2" in listing[at + extra : at + extra + comment]:
            raise ValueError("an entry of its zip directory runs over the next")
        at += extra + comment
        if "\0" in name:
            name = name.partition("\0")[0]
        members[name] = new(Member, (header + shift, size, stored, checksum, method, flags))
    return members


def _widened(extra: bytes, *numbers: int) -> tuple[int, ...]:
    for wide in (data for kind, data in _fields(extra) if kind == 1):
        found = iter(struct.unpack_from(f"<{numbers.count(WIDE)}Q", wide))
        numbers = tuple(next(found) if number == WIDE else number for number in numbers)
    return numbers


def _fields(extra: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, at)
        at += 4 + size
        if at > len(extra):
            raise _Broken("an extra field runs over its entry")
        yield kind, extra[at - size : at]
