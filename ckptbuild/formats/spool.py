"""Temporary room on the disk for what is compressed, since tensors are read in any order.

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


_spools: list[weakref.ref[_Spool]] = []
_reserving = threading.Lock()


def spooled(label: str, size: int, blocks: Iterable[bytes | memoryview]) -> File:
    """The blocks as one file. Raises EOFError if they hold fewer than `size` bytes; they may not hold more."""
    with _reserving:
        alive = [spool for reference in _spools if (spool := reference())]
        if len(alive) < _MOST_FILES:
            alive.append(_Spool())
        _spools[:] = map(weakref.ref, alive)
        spool = alive[-1]
        del alive  # or the others would stay until this one is written
        spool.size += size
        window = Window(spool, spool.size - size, size)
    window.label, offset = label, window.offset
    for block in blocks:
        rest = memoryview(block)
        while rest:
            count = system.write_at(spool.descriptor, rest, offset)
            rest, offset = rest[count:], offset + count
    if offset != window.offset + size:
        raise EOFError("it ends early")
    return window
