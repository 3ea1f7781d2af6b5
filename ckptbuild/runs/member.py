"""A checkpoint as a member of a source. It is opened only when the memo cannot answer."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar

from ckptbuild import formats
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.memo import Memo

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint

T = TypeVar("T")

_TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
TRAINER_STATE = "trainer_state.json"


class Source(NamedTuple):
    paths: Sequence[str]
    key: Sequence[str] = ()
    step: str | None = None
    metrics: str | None = None
    globbed: bool = False  # the list may be a shell's expansion, whose order is only alphabetical


class Facts(TypedDict):
    """What a checkpoint says about itself."""

    format: str
    written_as: str  # the format of its average
    suffix: str
    weights: bool  # whether it has any
    trainer: str  # where that changes how its logs are read
    step: int | None
    epoch: int | None
    metrics: dict[str, float]


class Member:
    def __init__(self, entry: Entry, source: Source, memo: Memo, *, outright: bool = False) -> None:
        self.entry = entry
        self.source = source
        self.memo = memo
        self.outright = outright  # named by its own path, so never left out
        self.origin = ""  # the target that wrote it, if any
        self.step: int | None = None
        self.basis = ""  # what the step counts: "step", "epoch", or "" where that is not known
        self.score: float | None = None
        self.opened: Checkpoint | None = None
        self.damage: BadFile | None = None  # so that a damaged file is parsed once

    def open(self) -> "Checkpoint":
        self.opened = self.opened or formats.read(self.entry)
        return self.opened

    def recall(self, topic: str, compute: Callable[["Checkpoint"], T], *, hold: bool = False) -> T:
        """Something derived from the checkpoint. `hold` keeps it open, for a member that is likely to be read."""
        key = f"{topic} {self.entry.path}"
        value: T | None = self.memo.get(key, self.entry.seen)
        if value is None:
            value = compute(self.open() if hold or self.opened else formats.read(self.entry))
            self.memo.put(key, value, self.entry.seen)
        return value

    def facts(self, *, hold: bool = False) -> Facts:
        """Raises `BadFile` if it is damaged, and `Unfinished` if it may only be incomplete."""

        def describe(checkpoint: "Checkpoint") -> Any:
            from ckptbuild.runs import trainers

            return trainers.facts(checkpoint, self.entry)

        self.check_finished()
        if self.damage:
            raise copy.copy(self.damage)
        try:
            result: Facts = self.recall("facts", describe, hold=hold)
        except BadFile as error:
            self.damage = copy.copy(error)  # without its traceback, which holds all that was parsed
            raise
        return result

    def fault(self, *, hold: bool = False) -> BadFile | None:
        try:
            self.facts(hold=hold)
        except BadFile as error:
            return error
        return None

    def check_finished(self) -> None:
        """The Trainer writes its state last. Other programs name folders the same way, and never write one."""
        entry = self.entry.afresh()
        if not _TRAINER_FOLDER.fullmatch(entry.name) or not entry.is_folder() or (entry / TRAINER_STATE).exists():
            return
        peers = [entry.parent / name for name in entry.parent.names() if _TRAINER_FOLDER.fullmatch(name)]
        if "training_args.bin" in entry.names() or any((peer / TRAINER_STATE).exists() for peer in peers):
            raise Unfinished(f"{entry}: it has no {TRAINER_STATE} yet; wait until the Trainer has finished saving it")
