"""Times one whole process."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory
    cpu: float  # seconds


def measure(command, folder, environment=os.environ):
    """A child's peak starts at its parent's size, so the caller must import nothing large."""
    environment = environment | {
        "DVC_NO_ANALYTICS": "1",
        "DVC_SITE_CACHE_DIR": os.path.join(folder, ".dvc-site"),
        "HF_HUB_OFFLINE": "1",
    }
    for name in ("CKPTBUILD_CACHE", "PYTHONDONTWRITEBYTECODE"):
        environment.pop(name, None)
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read().decode()[-2000:]}")
    return Timing(seconds, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime)


def files_in(folder):
    return [os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names]


def claim_memory(size):
    """Touch free memory and let it go. A virtual machine lends idle pages to its host, and is slow to get them back."""
    size = min(size, os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    subprocess.run([sys.executable, "-c", f"b'1' * {size}"], check=True)


def evict(folder):
    """Drop a folder's files from the page cache."""
    for path in files_in(folder):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
