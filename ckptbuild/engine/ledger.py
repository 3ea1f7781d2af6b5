"""The outputs written in this folder, each noted before it is renamed into place.

The lock is written later, and changes with the branch. The ledger is how an output is still known as our own.
"""

import json
import os
import threading
from contextlib import suppress

from ckptbuild.storage import durable, system

_KEPT = 4  # digests for each path: the one in place, and those of builds that crashed before their rename


class Ledger:
    def __init__(self, path: str) -> None:
        self.path = path
        self.digests: dict[str, list[str]] = {}
        self.lines = 0
        self.writing = threading.Lock()
        with suppress(FileNotFoundError), open(path, "rb") as file:
            for line in filter(bytes.strip, file):
                self.lines += 1
                with suppress(ValueError, TypeError):  # a line torn by a crash
                    output, digest = json.loads(line)
                    self.digests.setdefault(output, []).append(digest)

    def add(self, output: str, digest: str) -> None:
        """A line that is there already is written again, since its build may have died before the flush."""
        with self.writing, durable.locked(f"{self.path}.mutex"):
            with open(self.path, "a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([output, digest]))
            system.sync(self.path)
            system.sync(os.path.dirname(self.path))
            self.digests.setdefault(output, []).append(digest)
            self.lines += 1

    def compact(self) -> None:
        if self.lines > 2 * _KEPT * len(self.digests) + 1000:
            with durable.locked(f"{self.path}.mutex"):  # other manifests in this folder write here too
                lines = []
                for output, digests in Ledger(self.path).digests.items():
                    newest = list(dict.fromkeys(reversed(digests)))[:_KEPT]
                    lines += ["\n" + json.dumps([output, digest]) for digest in reversed(newest)]
                durable.write_text(self.path, "".join(lines))
