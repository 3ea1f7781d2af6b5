"""A lock for filesystems that have none: a folder that holds one entry, named for its holder.

Renaming a folder succeeds only onto nothing or an empty one, so one contender wins. No name is used twice, so removing
a dead holder's entry cannot remove a live one's. Only a holder on this machine can be known to be dead.
"""

import errno
import os
import socket
import threading
import time
from contextlib import suppress

from ckptbuild.errors import Unavailable

TOUCH_SECONDS, SILENT_SECONDS = 5.0, 120.0  # NFS may show a file's old time for a minute


def _machine() -> str:
    """Containers may share a host's name, and not its process numbers."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()}-{os.stat(namespace).st_ino if os.path.exists(namespace) else 0}"


def _is_dead(holder: str) -> bool:
    machine, process, _ = holder.rsplit("+", 2)
    try:
        if machine == _machine():
            os.kill(int(process), 0)
    except OSError as error:
        return error.errno == errno.ESRCH
    return False


class FolderLock:
    def __init__(self, path: str) -> None:
        self.path = path
        self.name = f"{_machine()}+{os.getpid()}+{os.urandom(8).hex()}"
        self.offer = f"{path}.{self.name}"
        os.makedirs(os.path.join(self.offer, self.name))
        self.closed = threading.Event()
        self.signs: dict[tuple[str, int], float] = {}  # when each holder was first seen with each mtime

    def attempt(self) -> bool:
        with suppress(FileNotFoundError):
            for holder in os.listdir(self.path):
                self._check(holder)
        try:
            os.rename(self.offer, self.path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        threading.Thread(target=self._keep_touching, daemon=True).start()
        return True

    def _check(self, holder: str) -> None:
        path, now = os.path.join(self.path, holder), time.monotonic()
        if _is_dead(holder):
            os.rmdir(path)
        elif now - self.signs.setdefault((holder, os.stat(path).st_mtime_ns), now) > SILENT_SECONDS:
            raise Unavailable(
                self.path,
                f"a build on {holder.rpartition('-')[0]} holds this lock, and has been silent for {SILENT_SECONDS:g} s",
                "if that build has ended, delete this folder",
            )

    def _keep_touching(self) -> None:
        while not self.closed.wait(TOUCH_SECONDS):
            with suppress(OSError):
                os.utime(os.path.join(self.path, self.name))

    def close(self) -> None:
        self.closed.set()
        for folder in (self.offer, self.path):
            with suppress(OSError):  # it is not ours, or another has taken it since
                os.rmdir(os.path.join(folder, self.name))
                os.rmdir(folder)
