"""A project's stored state, and the question that it answers: which files did ckptbuild write?"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache

from ckptbuild.engine.ledger import Ledger
from ckptbuild.engine.lock import Lock, Record
from ckptbuild.engine.target import Target
from ckptbuild.storage import digests, durable
from ckptbuild.storage.entries import Entry, is_url, relative, resolve
from ckptbuild.storage.memo import Memo

FOLDER = ".ckptbuild"
CONTENT = "content"  # the memo's topic for the digest of a whole file or folder
_COMPANION = re.compile(r"\.(bak\d*|state)$")


class Home:
    """Where a project keeps its state."""

    def __init__(self, root: str, lock: str, name: str) -> None:
        self.root = root
        self.lock = lock
        self.folder = os.path.join(root, FOLDER)
        stem = os.path.join(self.folder, name)
        self.memo, self.mutex, self.receipt = f"{stem}.memo", f"{stem}.mutex", f"{stem}.valid"
        self.ledger = os.path.join(self.folder, "ledger")

    @contextmanager
    def exclusive(self, waiting: Callable[[], None]) -> Iterator[None]:
        """Hold the mutex. `waiting` is called once if another process has it."""
        durable.make_folder(self.folder)
        with durable.locked(self.mutex, waiting):
            if not os.path.exists(ignore := os.path.join(self.folder, ".gitignore")) or os.path.getsize(ignore) < 2:
                with open(ignore, "wb") as file:
                    file.write(b"*\n")
            for path in (self.lock, self.memo):
                durable.remove(durable.staging_for(path))
            yield


class Workspace:
    """The lock, the ledger and the memo, as they are now."""

    def __init__(self, home: Home, targets: Mapping[str, Target], *, forgetful: bool = False) -> None:
        self.root = home.root
        self.targets = targets
        self.lock = Lock(Entry.at(home.root, home.lock))
        self.ledger = Ledger(home.ledger)
        self.memo = Memo(home.memo, forgetful=forgetful)
        self.real_folder = cache(os.path.realpath)
        self.in_output = cache(self._in_output)
        self.current = {self.real(path) for target in targets.values() for path in target.outputs}
        self.written: dict[str, set[str]] = {}
        past = [(self.output_of(name, record), record["digest"]) for name, record in self.lock.targets.items()]
        past += self.lock.former.items()
        past += ((output, digest) for output, known in self.ledger.digests.items() for digest in known)
        for output, digest in past:
            self.written.setdefault(self.real(resolve(self.root, output)), set()).add(digest)

    def real(self, path: str) -> str:
        """One spelling for a place, whichever links lead to its folder."""
        folder, name = os.path.split(path)
        return os.path.join(self.real_folder(folder), name)

    def output_of(self, name: str, record: Record) -> str:
        target = self.targets.get(name)
        return resolve(self.root, target.private(record["output"]) if target else record["output"])

    def content(self, path: str) -> str | None:
        """The digest of what is at a path now."""
        entry = Entry.at(self.root, path)
        return self.memo.recall(CONTENT, entry, digests.of_entry) if entry.exists() else None

    def wrote(self, path: str) -> set[str]:
        """The digests of what ckptbuild has put at a path."""
        return self.written.get(self.real(path), set())

    def claim(self, path: str, digest: str) -> None:
        self.ledger.add(relative(self.root, path), digest)
        self.written.setdefault(self.real(path), set()).add(digest)

    def holding(self, output: str) -> AbstractContextManager[None]:
        """The right to an output's staging folder. Another manifest here has its own mutex, and may share a path."""
        return durable.locked(os.path.join(self.root, FOLDER, f"{digests.of_value(self.real(output))[:16]}.mutex"))

    def sweep(self, output: str) -> None:
        """Remove what a killed build staged. Its children may still be writing there, so this may not succeed yet."""
        if os.path.lexists(litter := durable.staging_for(output)):
            with self.holding(output), suppress(OSError):
                durable.remove(litter)

    def is_own(self, entry: Entry, past: bool = True) -> bool:
        """Whether it is, or lies in, an output, a backup, a running sum or staging."""
        if is_url(entry.path):
            return False
        folder, name = os.path.split(entry.path)
        folder = self.real_folder(folder)
        return self._is_output(os.path.join(folder, name), past) or self.in_output(folder, past)

    def is_current(self, entry: Entry) -> bool:
        """The same, leaving aside former outputs and those of other manifests and jobs."""
        return self.is_own(entry, past=False)

    def _in_output(self, folder: str, past: bool) -> bool:
        parent = os.path.dirname(folder)
        return parent != folder and (self._is_output(folder, past) or self.in_output(parent, past))

    def _is_output(self, path: str, past: bool) -> bool:
        if path in self.current or os.path.basename(path).startswith(FOLDER):
            return True
        if past and path in self.written:  # a trainer may since have taken the name
            return self.content(path) in self.written[path]
        companion = _COMPANION.search(path)
        return companion is not None and any(
            path[: companion.start()] in paths for paths in (self.current, self.written)
        )

    def save(self) -> None:
        for name in [name for name in self.lock.targets if name not in self.targets]:
            self.lock.set(name, None)
        if self.lock.dirty:
            taken = {record["output"] for record in self.lock.targets.values()}
            there = (pair for pair in self.lock.former.items() if os.path.lexists(resolve(self.root, pair[0])))
            self.lock.former = {output: digest for output, digest in there if output not in taken}
        self.lock.save()
        self.memo.save()
        self.ledger.compact()
