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
        with self.writing:
            if digest in self.digests.get(output, [])[-1:]:
                return
            with open(self.path, "a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([output, digest]))
            system.sync(self.path)
            if not self.lines:
                system.sync(os.path.dirname(self.path))
            self.digests.setdefault(output, []).append(digest)
            self.lines += 1

    def compact(self) -> None:
        if self.lines > 2 * _KEPT * len(self.digests) + 1000:
            present = Ledger(self.path).digests  # other manifests in this folder write here too
            kept = ([output, digest] for output, digests in present.items() for digest in digests[-_KEPT:])
            durable.write_text(self.path, "".join("\n" + json.dumps(line) for line in kept))
