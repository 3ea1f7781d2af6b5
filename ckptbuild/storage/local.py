"""Files on this machine."""

import errno
import os
import stat
import threading
from contextlib import suppress

from ckptbuild.errors import BadFile, InputChanged
from ckptbuild.storage import system
from ckptbuild.storage.base import File, Stamp, StoredFile

# Files past this many are opened for each read, so that any number of inputs fits a small `ulimit -n`.
_descriptors = threading.Semaphore(96)
_LONG = 1 << 20  # bytes of a range that is worth reading further ahead for


def _stamp(status: os.stat_result) -> Stamp:
    return Stamp(stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


class LocalFile(StoredFile):
    descriptor: int | None = None

    def __init__(self, path: str, stamp: Stamp, label: str) -> None:
        super().__init__(path, stamp, label)
        descriptor = self._open()
        if _descriptors.acquire(blocking=False):
            self.descriptor = descriptor
        else:
            os.close(descriptor)

    def __del__(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            _descriptors.release()

    def _open(self) -> int:
        try:
            descriptor = os.open(self.path, os.O_RDONLY | system.OPEN_FLAGS)
        except FileNotFoundError:
            raise InputChanged(self.label) from None
        except PermissionError:
            raise BadFile(self.label, "permission denied", "make it readable") from None
        opened = _stamp(os.fstat(descriptor))
        if opened.ctime != self.stamp.ctime and (named := LocalStore().stamp(self.path)):
            opened = opened._replace(ctime=named.ctime)  # on Windows, `stat` and `fstat` mean different times by it
        if opened != self.stamp:
            os.close(descriptor)
            raise InputChanged(self.label)
        return descriptor

    def expect(self, offset: int, size: int) -> None:
        if size > _LONG and self.descriptor is not None:
            system.read_further_ahead(self.descriptor)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        descriptor = self._open() if self.descriptor is None else self.descriptor
        try:
            while buffer:
                count = system.read_at(descriptor, buffer, offset)
                if not count:
                    raise InputChanged(self.label)
                buffer, offset = buffer[count:], offset + count
        finally:
            if self.descriptor is None:
                os.close(descriptor)


class LocalStore:
    def stamp(self, path: str) -> Stamp | None:
        try:
            return _stamp(os.stat(path))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                raise
            return None

    def names(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(path))
        except FileNotFoundError:
            return []

    def open(self, path: str, stamp: Stamp, label: str) -> File:
        return LocalFile(path, stamp, label)

    def commit(self, path: str) -> str | None:
        return None

    def upload(self, source: str | bytes, path: str, *, private: bool = False) -> None:
        import shutil

        from ckptbuild.storage import durable

        with durable.replacing(path) as staged:
            if private:
                os.close(os.open(staged, os.O_CREAT | os.O_WRONLY, 0o600))
            if isinstance(source, str):
                shutil.copyfile(source, staged)
            else:
                with open(staged, "wb") as file:
                    file.write(source)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def refresh(self) -> None:
        """The disk is always asked."""
