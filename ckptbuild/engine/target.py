"""What the engine needs of a rule: a recipe, a plan for this moment, and an action."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptbuild.engine.lock import Record
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.memo import Memo


@dataclass(frozen=True)
class Settings:
    """How to build. None of it is part of a recipe."""

    dry_run: bool = False
    force: bool = False
    keep_going: bool = False
    overwrite: bool = False
    jobs: int | None = None
    device: str | None = None
    cache: str | None = None
    scheduler: str | None = None
    verbose: bool = False


class Input:
    """Something that a target reads. Its digest is measured only when a decision needs it."""

    def __init__(
        self,
        entry: Entry,
        digest: str | None = None,
        *,
        topic: str = "",
        measure: Callable[[], str] | None = None,
        origin: str = "",
        **notes: Any,
    ) -> None:
        self.entry = entry
        self.digest = digest
        self.topic = topic  # names the part of the entry that the digest covers
        self.measure = measure
        self.origin = origin  # the target that wrote it, if any
        self.notes = notes  # for the record: step, weight, score

    @property
    def key(self) -> str:
        return f"{self.topic} {self.entry.path}"

    def known(self, memo: Memo) -> str | None:
        """The digest, if that takes no reading."""
        self.digest = self.digest or memo.get(self.key, self.entry.seen)
        return self.digest

    def measured(self, memo: Memo) -> str:
        if not self.known(memo) and self.measure:
            self.settle(self.measure(), memo)
        assert self.digest is not None
        return self.digest

    def settle(self, digest: str, memo: Memo) -> None:
        self.digest = digest
        memo.put(self.key, digest, self.entry.seen)


@dataclass
class Plan:
    """`action(path)` writes the output at a staging path, and leaves each input measured or cheap to measure."""

    output: str
    summary: str
    action: Callable[[str], None]
    inputs: list[Input]  # oldest first
    needs: list[Input] = field(default_factory=list)
    discovered: list[str] = field(default_factory=list)  # files that the action turned out to read
    cacheable: bool = True
    reasons: list[str] = field(default_factory=list)  # to build, even where the record matches


@dataclass(frozen=True)
class Context:
    """What a rule may know when it plans."""

    root: str
    memo: Memo
    settings: Settings
    outputs: Mapping[str, str]  # of the targets that it comes after
    is_own: Callable[[Entry], bool]  # an output past or present, or what goes with one
    is_current: Callable[[Entry], bool]  # the same, of this manifest's targets only
    wrote: Callable[[str], object]  # whether ckptbuild has ever written at a path
    record: Record | None
    intact: bool  # the record is of this recipe and these sources, and its output is in place


class Target(ABC):
    name: str
    rule: str  # its kind and version. A new version rebuilds all that the old one made.
    recipe: dict[str, Any]  # as JSON, free of values from the environment
    environment: str  # a digest of the values that the recipe leaves out, or ''
    whereabouts: str  # a digest of those that say where its sources are, or ''. It makes nothing stale.
    after: list[str]
    outputs: list[str]  # the absolute paths that its output may have; a default's suffix depends on the inputs

    @abstractmethod
    def plan(self, context: Context) -> Plan | None:
        """None keeps the intact output, whatever has become of its inputs."""

    def is_irreplaceable(self, record: Record) -> bool:
        """Whether the recorded output is worth keeping, and could not be made again."""
        return False

    @abstractmethod
    def public(self, label: str) -> str:
        """A path as the lock may hold it."""

    @abstractmethod
    def private(self, recorded: str) -> str:
        """The inverse of `public`."""
