"""Temporary room on the disk for what is compressed or remote, since tensors are read in any order.

The files have no names, so a kill leaves nothing behind. Each goes with the last range in it.
"""

import threading
import weakref
from collections.abc import Iterable

from ckptbuild.storage import system
from ckptbuild.storage.base import File, Window

_MOST_FILES = 32  # further ranges share the newest, so that any number of inputs fits a small `ulimit -n`


class _Spool(File):
    def __init__(self) -> None:
        import tempfile

        super().__init__("a temporary file", 0)
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.descriptor = file.fileno()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if system.read_at(self.descriptor, buffer, offset) != len(buffer):
            raise OSError("a temporary file ends early")


class Room(Window):
    """A range of a temporary file."""

    file: _Spool

    def write(self, data: memoryview, offset: int) -> None:
        while data:
            count = system.write_at(self.file.descriptor, data, self.offset + offset)
            data, offset = data[count:], offset + count


_spools: list[weakref.ref[_Spool]] = []
_reserving = threading.Lock()


def reserved(size: int) -> Room:
    with _reserving:
        alive = [spool for reference in _spools if (spool := reference())]
        if len(alive) < _MOST_FILES:
            alive.append(_Spool())
        _spools[:] = map(weakref.ref, alive)
        spool = alive[-1]
        spool.size += size
        return Room(spool, spool.size - size, size)


def spooled(label: str, size: int, blocks: Iterable[bytes | memoryview]) -> File:
    """The blocks as one file. Raises EOFError if they hold fewer than `size` bytes; they may not hold more."""
    room, offset = reserved(size), 0
    room.label = label
    for block in blocks:
        room.write(data := memoryview(block), offset)
        offset += data.nbytes
    if offset != size:
        raise EOFError("it ends early")
    return room
