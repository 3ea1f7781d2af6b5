"""A path that the user names outside any manifest, seen as a build would see it. Nothing here writes to disk."""

import os
from typing import Literal, NamedTuple

from ckptbuild.engine.workspace import Home, Project, Workspace
from ckptbuild.errors import TooFew, Unfinished
from ckptbuild.manifest import load
from ckptbuild.runs import order
from ckptbuild.runs.find import Finder
from ckptbuild.runs.member import Member, Source
from ckptbuild.storage.entries import Entry, refresh

State = Literal["ready", "unfinished", "damaged", "repeat", "no weights"]


class Standing(NamedTuple):
    member: Member
    state: State
    problem: str | None = None


class Run(Finder):
    """A run, a pattern or one checkpoint. What ckptbuild has written from this folder is no part of it."""

    def __init__(self, path: str) -> None:
        refresh()
        root, stem = os.getcwd(), os.path.splitext(load.DEFAULT)[0]
        workspace = Workspace(Project(Home(root, os.path.join(root, f"{stem}.lock"), stem)))
        self.entry = Entry.at(root, path)
        is_own = (lambda entry: False) if workspace.is_own(self.entry) else workspace.is_own
        super().__init__(root, Source([path]), workspace.memo, is_own)
        self.found = super().members(path)
        # With nothing sound to show, the fault is the answer.
        if not self.is_checkpoint and all(member.fault() for member in self.found):
            self.found[-1].facts()

    def members(self, path: str) -> list[Member]:
        return self.found

    @property
    def is_checkpoint(self) -> bool:
        return self.found[0].outright

    def newest(self) -> Member:
        member = order.members(self, ordered=True)[-1]
        member.facts(hold=True)  # which refuses an unfinished one
        return member

    def standings(self) -> list[Standing]:
        """All that was found: oldest first those that a selection chooses among, then the rest."""
        try:
            kept = dict.fromkeys(order.members(self, ordered=False))
        except TooFew:
            kept = {}
        result = []
        for member in kept | dict.fromkeys(self.found):
            if fault := member.fault():
                unfinished = member not in kept or (isinstance(fault, Unfinished) and member.entry.is_folder())
                result.append(Standing(member, "unfinished" if unfinished else "damaged", str(fault)))
            elif member in kept:
                result.append(Standing(member, "ready"))
            else:
                result.append(Standing(member, "repeat" if member.facts()["weights"] else "no weights"))
        return result
