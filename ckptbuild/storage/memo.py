"""Results remembered for as long as the files that they came from keep their stamps."""

import json
import time
from collections.abc import Callable
from typing import Any, cast

from ckptbuild.progress import Progress, notice
from ckptbuild.storage import durable
from ckptbuild.storage.base import Stamp
from ckptbuild.storage.entries import Entry, Seen, stamp_at
from ckptbuild.version import __version__

# A file written this recently could be written again without its stamp changing, where clocks are coarse.
SETTLING_NS = 3_000_000_000


class Memo:
    """Values are JSON, and never None. Losing the memo costs time and nothing else."""

    def __init__(self, path: str | None = None, *, forgetful: bool = False) -> None:
        self.path = path
        self.entries: dict[str, tuple[Any, dict[str, Any]]] = {} if forgetful else self._load()
        self.recent: dict[str, tuple[Any, dict[str, Any]]] = {}  # too new to keep beyond this run
        self.listings: dict[object, Any] | None = None  # what paths stand for, while a build finds all fresh
        self.answers: dict[object, tuple[Any, Progress]] = {}  # for `once`
        self.shared: dict[str, Any] = {}  # for what the targets of one build have open
        self.used: set[str] = set()
        self.dirty = False
        self.opened = time.time_ns()  # no later than any look

    def _load(self) -> Any:
        try:
            with open(self.path or "", "rb") as file:
                stored = json.load(file)
            return stored["entries"] if stored["version"] == __version__ else {}
        except OSError, ValueError, KeyError, TypeError:
            return {}

    def get(self, key: str, seen: Seen | None = None) -> Any:
        """The value, if still valid. Its stamps are then added to `seen`."""
        found = self.recent.get(key) or self.entries.get(key)
        if found is None:
            return None
        value, stamps = found
        present = {} if seen is None else seen
        for path, stamp in stamps.items():
            if path not in present:
                present[path] = stamp_at(path)
            if present[path] != (stamp and tuple(stamp)):
                return None
        self.used.add(key)
        return value

    def put(self, key: str, value: Any, seen: Seen, *, clock: int | None = None) -> None:
        """Remember a value. `clock` is a time that the filesystem itself gave, before which no one else could write."""

        def settled(stamp: Stamp) -> bool:
            if clock is not None:
                return stamp.mtime < clock
            return not stamp.ctime or stamp.ctime < self.opened - SETTLING_NS

        self.answers.clear()  # something was read, and they would keep it open
        if all(stamp is None or settled(stamp) for stamp in seen.values()):
            self.recent.pop(key, None)
            self.entries[key] = (value, dict(seen))
            self.used.add(key)
            self.dirty = True
        else:
            self.recent[key] = (value, dict(seen))

    def recall[T](self, topic: str, entry: Entry, compute: Callable[[Entry], T]) -> T:
        """`compute(entry)`, from memory where possible."""
        key = f"{topic} {entry.path}"
        value: T | None = self.get(key, entry.seen)
        if value is None:
            own = entry.afresh()
            value = compute(own)
            self.put(key, value, own.seen)
            entry.seen.update(own.seen)
        return value

    def once[T](self, key: object, compute: Callable[[], T]) -> T:
        """`compute()` and its notices, which targets share for as long as a build finds all fresh.

        So at most one target that is to be made has the result, and its stamps are checked before that publishes.
        """
        if self.listings is None:
            return compute()
        value, progress = self.answers.get(key) or (None, Progress())
        try:
            if key not in self.answers:
                with progress.active():
                    self.answers[key] = (value := compute()), progress
        finally:
            for text in progress.notices:
                notice(text, passing=text in progress.passing)
        return cast(T, value)

    def save(self) -> None:
        if self.dirty and self.path:
            spare = [key for key in self.entries if key not in self.used]
            for key in spare[: max(0, len(spare) - 2 * len(self.used) - 500)]:  # the oldest that this run did not use
                del self.entries[key]
            durable.write_text(self.path, json.dumps({"version": __version__, "entries": self.entries}))
            self.dirty = False
