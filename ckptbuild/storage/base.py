"""What every place that keeps files offers: stamps, listings, and reads at an offset."""

import io
from abc import ABC, abstractmethod
from typing import Any, BinaryIO, NamedTuple, Protocol

from ckptbuild import limits
from ckptbuild.errors import BadFile, Unfinished


class Stamp(NamedTuple):
    """Changes whenever the file does. A folder's changes when its list of names does."""

    folder: bool
    size: int
    mtime: int  # nanoseconds
    ctime: int  # 0 where `identity` alone pins the content
    identity: int | str  # an inode, or an object's version


class File(ABC):
    """One version of a file. Any thread may read it. Finding another version raises `InputChanged`."""

    remote = False  # whether reading it again means fetching it again

    def __init__(self, label: str, size: int) -> None:
        self.label = label
        self.size = size

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the whole buffer from a range that lies inside the file."""

    def expect(self, offset: int, size: int) -> None:  # noqa: B027
        """Hear of a range that will be read soon. Ranges are announced in the order of their use."""

    def check(self, offset: int, size: int) -> None:
        """Refuse a range that lies outside the file."""
        if offset < 0 or size < 0:
            raise BadFile(self.label, "damaged: it holds a negative size or offset", "restore it from a copy")
        if offset + size > self.size:
            raise Unfinished(
                self.label,
                f"truncated: it has {self.size:,} bytes and needs {offset + size:,}",
                "copy it again, or leave it out",
            )

    def read(self, offset: int, size: int) -> bytes:
        """A header or an index. Tensors go through `read_into`."""
        self.check(offset, size)
        if size > limits.HEADER_BYTES:
            raise BadFile(self.label, f"{size:,} bytes of metadata is past the limit of {limits.HEADER_BYTES:,}", "")
        buffer = bytearray(size)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def stream(self) -> BinaryIO:
        """A seekable stream, for libraries that want one."""
        return io.BufferedReader(_Stream(self))


class StoredFile(File):
    """A whole file of a store, which another process can open too."""

    def __init__(self, path: str, stamp: Stamp, label: str) -> None:
        super().__init__(label, stamp.size)
        self.path = path
        self.stamp = stamp


class Window(File):
    """A range of a file, as a file."""

    def __init__(self, file: File, offset: int, size: int) -> None:
        file.check(offset, size)
        super().__init__(file.label, size)
        self.file = file
        self.offset = offset
        self.remote = file.remote

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.file.read_into(buffer, self.offset + offset)

    def expect(self, offset: int, size: int) -> None:
        self.file.expect(self.offset + offset, size)


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.file.size)[whence]
        if position < 0:
            raise OSError("a seek before the start of the file")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.file.size - self.position)]
        self.file.read_into(view, self.position)
        self.position += len(view)
        return len(view)

    def readall(self) -> bytes:
        return self.read(max(0, self.file.size - self.position)) or b""


class Store(Protocol):
    """The local disk, or an object store."""

    def stamp(self, path: str) -> Stamp | None:
        """None where nothing is there."""

    def names(self, path: str) -> list[str]:
        """The sorted names in a folder."""

    def open(self, path: str, stamp: Stamp, label: str) -> File:
        """The version of the file that `stamp` describes."""

    def commit(self, path: str) -> str | None:
        """The revision of a repository at which a path is read."""

    def upload(self, source: str | bytes, path: str, *, private: bool = False) -> None:
        """Put a local file or bytes at `path`, whole or not at all. On a disk, `private` bars other users."""

    def remove(self, path: str) -> None:
        """Delete a file, if it is there."""

    def refresh(self) -> None:
        """Forget any listings, so that the next look is at the present."""
