"""A checkpoint in its place in a run."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ckptbuild.runs.source import Ambiguous, Source
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:  # a save asks the trainers, which make members
    from ckptbuild.runs.save import Save

T = TypeVar("T")


class Run(NamedTuple):
    """What the members of one series share."""

    source: Source
    path: str  # the one of the source's paths that it was found by
    top: Entry  # the folder in which it was looked for
    identity: object  # equal only for the members of one run
    clock: str = ""  # what its steps count: step, epoch, told for the source's own `step`, or '' where that is unknown
    evidence: str = ""  # where its steps come from, for the user
    proven: bool = False  # whether more than a bare number in their names says that its members are of one run


class Member(NamedTuple):
    save: "Save"
    run: Run
    step: int | None = None
    epoch: int | None = None  # as its name has it
    number: int | None = None  # the one in its name that has no such label
    aside: bool = False  # it lies in a run, and has no place in its order
    doubt: Ambiguous | None = None  # about the order, to be raised if the order matters
    tie: Ambiguous | None = None  # shared by the members at one step
    origin: str = ""  # the target that wrote it, if any
    score: float | None = None
    judge: str = ""  # of the evaluation that gave the score, if one did

    def __hash__(self) -> int:
        return hash(self.save)

    @property
    def entry(self) -> Entry:
        return self.save.entry

    @property
    def source(self) -> Source:
        return self.run.source


class LeftOut(NamedTuple):
    save: "Save"
    state: str  # unfinished, repeat, no weights, other model or abandoned
    reason: str = ""  # for a notice, where the user might expect it to count


def grouped(items: Iterable[T], key: Callable[[T], object]) -> dict[object, list[T]]:
    groups: dict[object, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
