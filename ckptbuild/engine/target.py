"""What the engine needs of a rule: a recipe, a plan for this moment, and an action."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptbuild.engine.lock import Record, Row
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.memo import Memo

if TYPE_CHECKING:
    from ckptbuild.engine.workspace import Workspace


class Settings(NamedTuple):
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
    interval: float | None = None  # under `watch`, the most seconds between looks


class Missing(Exception):
    """Its argument names the targets with `keep: false` whose outputs must be made before a plan can be."""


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
            self.digest = self.measure()
            memo.put(self.key, self.digest, self.entry.seen)
        assert self.digest is not None
        return self.digest


class Result(NamedTuple):
    """What an action found out."""

    details: Mapping[str, Any] = {}  # findings to keep with the output's record, as JSON
    notes: Sequence[Mapping[str, Any]] = ()  # for each input's row, such as the weight that a search gave it
    discovered: Sequence[str] = ()  # files that it turned out to read
    failure: Exception | None = None  # fails the target, though its output is published
    state: str | None = None  # a staged file to put at `<output>.state`


class Build(NamedTuple):
    """`action(path)` writes the output at a staging path, and leaves each input measured or cheap to measure."""

    output: Entry
    summary: str
    action: Callable[[str], Result]
    inputs: list[Input]  # oldest first
    needs: Sequence[Input] = ()
    cacheable: bool = True  # whether the cache can tell its output from its inputs
    reasons: Sequence[str] = ()  # to build, even where the record matches
    hidden: str = ""  # a digest of the values from the environment that a shell sees
    streams: bool = False  # whether the action costs little more than measuring the inputs, and measures them too
    names_count: bool = False  # whether the paths of the inputs and the output's name are part of the result
    versions: Mapping[str, str] = {}  # of the packages that do its work, where installed


class Keep(NamedTuple):
    """The output stays as it is, though its inputs have changed."""

    reason: str
    record: Record


class Rank(NamedTuple):
    """How good an output is that was chosen by scores."""

    scores: list[float]  # best first, and larger is better; none where only the action will tell
    basis: object = None  # scores are comparable only where this is equal


class Context(NamedTuple):
    """What a rule may know when it plans."""

    workspace: Workspace
    settings: Settings
    outputs: Mapping[str, Entry]  # of the targets that it comes after

    @property
    def root(self) -> str:
        return self.workspace.root

    @property
    def memo(self) -> Memo:
        return self.workspace.memo


class Target(ABC):
    name: str
    rule: str  # its kind and version. A new version rebuilds all that the old one made.
    recipe: dict[str, Any]  # as JSON, free of values from the environment
    environment: str  # a digest of the values that the recipe leaves out, or ''
    source_location: str  # a digest of those that say where its sources are, or ''. It makes nothing stale.
    after: list[str]
    outputs: list[Entry]  # the paths that its output may have; a default's suffix depends on the inputs
    writes_one_checkpoint = False  # otherwise a folder that it writes may be a run
    transient = False  # whether its output exists only while something needs it
    in_cache = True  # whether its output is put in the shared cache
    publish = ""  # the URL that its output is copied to
    opened_first: tuple[str, ...] = ()  # the ends of the names of the files by which a loader knows a folder
    indexes: tuple[str, ...] = ()  # those of the files that say where the weights are
    is_final = False  # whether it is never made again from other inputs
    scored: Collection[str] = ()  # the targets that it evaluates. It goes on without those that fail.
    accumulates = False  # whether it keeps a sum of its inputs, and so must see each before the trainer deletes it

    @abstractmethod
    def plan(self, context: Context) -> Build: ...

    @abstractmethod
    def is_unchanged(self, context: Context, record: Record, row: Row, entry: Entry) -> bool:
        """Whether what is at `entry` is still the input that a row of its record describes."""

    def completed(self, context: Context, plan: Build) -> Build:
        """Its plan, with what any kind of target may add to one."""
        return plan

    def changes(self, context: Context, record: Record) -> list[str]:
        """How the inputs that are here differ from its record."""
        return []

    def score_now(self, context: Context, name: str, record: Record) -> bool:
        """Evaluate one of `scored` as soon as it is made. Returns whether its file is no longer needed for that."""
        return False

    def winners(self, context: Context) -> Collection[str]:
        """The best so far of `scored`."""
        return ()

    def table(self, record: Record) -> dict[str, Any]:
        """An outcome's `scores` and `ranked_by`."""
        return {}

    def rank(self, record: Record) -> Rank | None:
        return None
