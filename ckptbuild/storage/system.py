"""The calls that differ between operating systems, each with a portable path.

`CKPTBUILD_PORTABLE=1` takes the portable paths everywhere.
"""

import errno
import mmap
import os
import sys
import threading
from contextlib import suppress
from typing import Any

PORTABLE = bool(os.environ.get("CKPTBUILD_PORTABLE"))
_M_ARENA_MAX = -8
LINUX = sys.platform == "linux" and not PORTABLE
POSITIONAL = hasattr(os, "preadv") and not PORTABLE
# Non-blocking, so that a named pipe in a run folder cannot hang a build.
OPEN_FLAGS: int = getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)

_seeking = threading.Lock()


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    if POSITIONAL:
        return os.preadv(descriptor, [buffer], offset)
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        data = os.read(descriptor, len(buffer))
    buffer[: len(data)] = data
    return len(data)


def read_further_ahead(descriptor: int) -> None:
    with suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)


def write_at(descriptor: int, data: memoryview, offset: int) -> int:
    if POSITIONAL:
        return os.pwrite(descriptor, data, offset)
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)


def open_direct(path: str, size: int) -> int | None:
    """A descriptor that writes whole pages of a new file past the page cache. None where there can be none."""
    if not LINUX:
        return None
    import ctypes

    try:
        descriptor = os.open(path, os.O_WRONLY | getattr(os, "O_DIRECT", 0))
    except OSError:
        return None
    # Until the file has its blocks, writers take turns. `os.posix_fallocate` may fall back on writing to each block.
    if _libc().fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        os.close(descriptor)
        return None
    return descriptor


def memory(size: int) -> memoryview:
    """Address space that starts at a page. Only the pages that are touched cost memory."""
    region = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(region)


def sync(path: str) -> None:
    """Put a file's bytes, or a folder's names, on the disk."""
    if sys.platform == "win32" and os.path.isdir(path):
        return
    descriptor = os.open(path, (os.O_RDWR if sys.platform == "win32" else os.O_RDONLY) | OPEN_FLAGS)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network filesystems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def umask(folder: str) -> int:
    """As a folder that we have just made shows it. Asking the system would change it for a moment, for every thread."""
    return ~os.stat(folder).st_mode & 0o777


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step. False where the system or the filesystem cannot."""
    swap = getattr(_libc(), "renameat2", None) if LINUX else None
    if swap is None:
        return False
    here, exchanging = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    if swap(here, os.fsencode(first), here, os.fsencode(second), exchanging) == 0:
        return True
    import ctypes

    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), second)


def share_heaps() -> None:
    """glibc gives each thread a heap of its own, which costs tens of megabytes among many threads that only wait."""
    if not PORTABLE and sys.platform == "linux" and hasattr(libc := _libc(), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 2)


def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def try_lock(descriptor: int) -> bool:
    """Take a kernel lock, which ends with the process. False while another holds it."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        return False
    return True
