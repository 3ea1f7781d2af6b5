"""A checkpoint on the disk. It is opened only when the memo cannot answer."""

import copy
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING

from ckptbuild import formats
from ckptbuild.errors import BadFile
from ckptbuild.runs import trainers
from ckptbuild.runs.trainers.base import Facts, Trainer
from ckptbuild.runs.trainers.huggingface import check_finished
from ckptbuild.storage.entries import Entry, Seen, is_url
from ckptbuild.storage.memo import Memo

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint


_AT_ONCE = 8


class _Opening:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.checkpoint: Callable[[], Checkpoint | None] = lambda: None
        self.seen: Seen = {}


class Save:
    __slots__ = ("damage", "entry", "known", "memo", "opened")

    def __init__(self, entry: Entry, memo: Memo) -> None:
        self.entry = entry
        self.memo = memo
        self.opened: Checkpoint | None = None
        self.known: Facts | None = None
        self.damage: BadFile | None = None  # so that a damaged file is parsed once

    def copy(self) -> Save:
        """For another target, which sees and opens it by itself."""
        other = Save(Entry(self.entry.path, self.entry.label, dict(self.entry.seen)), self.memo)
        other.known, other.damage = self.known, self.damage
        return other

    def open(self) -> Checkpoint:
        """Targets that have it open at the same time share one, and so its blocks and its digests."""
        if self.opened is None:
            shared = self.memo.shared.setdefault(self.entry.path, _Opening())
            with shared.lock:
                if (checkpoint := shared.checkpoint()) is None or not self.entry.agrees_with(shared.seen):
                    checkpoint = formats.read(self.entry)
                    shared.checkpoint, shared.seen = weakref.ref(checkpoint), dict(self.entry.seen)
            self.opened = checkpoint
        return self.opened

    def alone(self) -> AbstractContextManager[object]:
        return self.memo.shared.setdefault(self.entry.path, _Opening()).lock  # type: ignore[no-any-return]

    def recall[T](self, topic: str, compute: Callable[[Checkpoint], T], *, hold: bool = False) -> T:
        """Something derived from the checkpoint. `hold` keeps it open, for one that is likely to be read."""
        key = f"{topic} {self.entry.path}"
        value: T | None = self.memo.get(key, self.entry.seen)
        if value is None:
            value = compute(self.open() if hold or self.opened else formats.read(self.entry))
            self.memo.put(key, value, self.entry.seen)
        return value

    def facts(self, *, hold: bool = False) -> Facts:
        """Raises `BadFile` if it is damaged, and `Unfinished` if it may only be incomplete."""
        if self.damage:
            raise copy.copy(self.damage)
        if self.known is None:
            try:
                check_finished(self.entry.afresh())
                known = self.recall("stored", lambda held: trainers.describe(held, self.entry)._asdict(), hold=hold)
                self.known = Facts(**known)
            except BadFile as error:
                self.damage = copy.copy(error)  # without its traceback, which holds all that was parsed
                raise
        return self.known

    def fault(self, *, hold: bool = False) -> BadFile | None:
        try:
            self.facts(hold=hold)
        except BadFile as error:
            return error
        return None

    def stored(self) -> Facts:
        """Its facts, or none where it cannot be read."""
        return Facts() if self.fault() else self.facts()

    @property
    def trainer(self) -> Trainer:
        return trainers.BY_NAME[self.stored().trainer]

    def has_tensors_of(self, other: Save) -> bool:
        """By their names and shapes. One of the two may have further state dicts, such as an EMA copy."""
        ours, theirs = set(self.stored().models), set(other.stored().models)
        return ours <= theirs or theirs <= ours

    def is_unrelated_to(self, other: Save) -> bool:
        key = f"unrelated {self.entry.path} {other.entry.path}"
        if (unrelated := self.memo.get(key)) is None:
            from ckptbuild.tensors import origins

            unrelated = origins.are_unrelated(self.open(), other.open())
            self.memo.put(key, unrelated, self.entry.seen | other.entry.seen)
        return bool(unrelated)

    def has_weights_of(self, other: Save) -> bool:
        def compute(topic: str, checkpoint: Checkpoint) -> object:
            from ckptbuild.runs import likeness

            return likeness.sample(checkpoint) if topic == "sample" else likeness.weights(checkpoint)

        measures = ((topic, partial(compute, topic)) for topic in ("sample", "weights"))
        try:
            return not (self.fault() or other.fault()) and all(self.recall(*m) == other.recall(*m) for m in measures)
        except BadFile:
            return False


def open_all(saves: Sequence[Save]) -> list[Checkpoint]:
    """Check and open them. Those at URLs wait for their headers side by side."""

    def opened(save: Save) -> Checkpoint:
        save.facts(hold=True)
        return save.open()

    if not any(is_url(save.entry.path) for save in saves):
        return list(map(opened, saves))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return [one.result() for one in [pool.submit(copy_context().run, opened, save) for save in saves]]
