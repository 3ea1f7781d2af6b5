"""Puts free memory and the page cache in a known state. `memory.py BYTES` touches that much memory."""

import ctypes
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

TOTAL = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def files_in(folder):
    return [os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names]


def size_of(folder):
    return sum(map(os.path.getsize, files_in(folder)))


def claim(size):
    """Touch free memory and let it go. A virtual machine lends idle pages to its host, and is slow to get them back."""
    size = min(size, os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE * 9 // 10)
    subprocess.run([sys.executable, "-S", __file__, str(int(size))], check=True)


def address_of(mapping):
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def touch(size):
    """In huge pages, which are what the host is lent, and on every core."""
    cores = len(os.sched_getaffinity(0))
    parts = [mmap.mmap(-1, size // cores, flags=mmap.MAP_PRIVATE) for _ in range(cores)]
    with ThreadPoolExecutor(cores) as pool:
        for part in parts:
            part.madvise(mmap.MADV_HUGEPAGE)
            pool.submit(ctypes.memset, address_of(part), 1, len(part))


def cached_share(file):
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        pages = ctypes.create_string_buffer(-(-len(mapping) // mmap.PAGESIZE))
        if ctypes.CDLL(None).mincore(ctypes.c_void_p(address_of(mapping)), ctypes.c_size_t(len(mapping)), pages):
            raise OSError(f"{file.name}: mincore failed")
        return 1 - pages.raw.count(0) / len(pages)


def evict(folder):
    """Drop a folder's files from the page cache, and check that they went. They must have been flushed."""
    for path in files_in(folder):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if cached_share(file) > 0.01:
                raise RuntimeError(f"{path}: it stays in the page cache; set TMPDIR to a folder on a disk")


if __name__ == "__main__":
    touch(int(sys.argv[1]))
