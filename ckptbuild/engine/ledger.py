"""The outputs written in this folder, each noted with what made it before it is renamed into place.

The lock is written later, and changes with the branch and the target's name. The ledger is how an output is still
known as our own. A line is `[output, digest]`, a tab, and the provenance, which is parsed only when it is asked for.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptbuild.engine.lock import Record, check
from ckptbuild.storage import durable, system

_KEPT = 4  # lines for each path: the one in place, and those of builds that crashed before their rename
_SPARE_BYTES = 1 << 18


class Provenance(NamedTuple):
    """What made some bytes."""

    record: Record
    environment: dict[str, str]  # the values that the paths in the record had
    upstream: dict[str, list[str]]  # for each input that was in an output: that output's path and digest


class Ledger:
    def __init__(self, path: str) -> None:
        self.path = path
        self.lines: dict[str, list[tuple[str, bytes]]] = {}  # for each output, oldest first: a digest and its line
        self.writing = threading.Lock()
        with suppress(FileNotFoundError), open(path, "rb") as file:
            for line in filter(bytes.strip, file):
                with suppress(ValueError, TypeError):  # a line torn by a crash
                    output, digest = json.loads(line.partition(b"\t")[0])
                    self.lines.setdefault(output, []).append((digest, line.strip()))

    def provenances(self, output: str, digest: str) -> Iterator[Provenance]:
        """The newest first."""
        for noted, line in reversed(self.lines.get(output, [])):
            with suppress(ValueError, TypeError, AttributeError):
                if noted == digest:
                    check((found := Provenance(*json.loads(line.partition(b"\t")[2]))).record)
                    yield found

    def add(self, *notes: tuple[str, Provenance]) -> None:
        """A line that is there already is written again, since its build may have died before the flush."""
        keys = [(output, provenance.record["digest"]) for output, provenance in notes]
        lines = [f"{json.dumps(key)}\t{json.dumps(note[1])}" for key, note in zip(keys, notes, strict=True)]
        with self.writing, durable.locked(f"{self.path}.mutex"):
            with open(self.path, "a", encoding="utf-8") as file:
                file.writelines(f"\n{line}" for line in lines)
            system.sync(self.path)
            system.sync(os.path.dirname(self.path))
            for (output, digest), line in zip(keys, lines, strict=True):
                self.lines.setdefault(output, []).append((digest, line.encode()))

    def compact(self) -> None:
        if sum(len(line) for lines in self.lines.values() for _, line in lines[:-_KEPT]) > self._spare():
            with durable.locked(f"{self.path}.mutex"):  # other manifests in this folder write here too
                durable.write_text(self.path, b"\n".join(Ledger(self.path)._needed()).decode())

    def _spare(self) -> int:
        return _SPARE_BYTES + sum(len(lines[-1][1]) for lines in self.lines.values())

    def _needed(self) -> list[bytes]:
        """Each output's newest lines, and those of the outputs that they were made from."""
        pending = [(output, digest) for output, lines in self.lines.items() for digest in _newest(lines)]
        needed: set[tuple[str, ...]] = set()
        while pending:
            if (pair := pending.pop()) not in needed:
                needed.add(pair)
                for provenance in self.provenances(*pair):
                    pending += ((output, digest) for output, digest in provenance.upstream.values())
        return [
            line
            for output, lines in self.lines.items()
            for digest, line in reversed(_latest(lines))
            if (output, digest) in needed
        ]


def _latest(lines: list[tuple[str, bytes]]) -> list[tuple[str, bytes]]:
    """The last line of each digest, newest first."""
    latest: dict[str, bytes] = {}
    for digest, line in reversed(lines):
        latest.setdefault(digest, line)
    return list(latest.items())


def _newest(lines: list[tuple[str, bytes]]) -> list[str]:
    return [digest for digest, _ in _latest(lines)[:_KEPT]]
