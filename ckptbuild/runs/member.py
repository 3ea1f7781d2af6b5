"""A checkpoint in its place in a run."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptbuild.runs.source import Ambiguous, Source
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.prefixes import common_prefix

if TYPE_CHECKING:  # a save asks the trainers, which make members
    from ckptbuild.runs.save import Save


class Run(NamedTuple):
    """What the members of one series share."""

    source: Source
    path: str  # the one of the source's paths that it was found by
    top: Entry  # the folder in which it was looked for
    identity: object  # equal only for the members of one run
    clock: str = ""  # what its steps count: step, epoch, told for the source's own `step`, or '' where that is unknown
    evidence: str = ""  # where its steps come from, for the user
    proven: bool = False  # whether more than a bare number in their names says that its members are of one run

    def doubt(self, fact: str, remedy: str, changes: Sequence[Mapping[str, Any]]) -> Ambiguous:
        return Ambiguous(fact, remedy, self.source, self.path, changes)


class Member(NamedTuple):
    save: Save
    run: Run
    step: int | None = None
    epoch: int | None = None  # as its name has it
    number: int | None = None  # that epoch, or else the number in its name that has no label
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
    save: Save
    state: str  # unfinished, repeat, no weights, other model or abandoned
    reason: str = ""  # for a notice, where the user might expect it to count


def paths(*choices: Iterable[Member]) -> list[dict[str, Any]]:
    """The changes to a source that list each of these."""
    return [{"path": [member.entry.label for member in members]} for members in choices]


def folder_of(saves: Iterable[Save]) -> str:
    """The innermost that holds them all."""
    return common_prefix([os.path.dirname(save.entry.path) + os.sep for save in saves]).rpartition(os.sep)[0]


def grouped[T](items: Iterable[T], key: Callable[[T], object]) -> dict[object, list[T]]:
    groups: dict[object, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
