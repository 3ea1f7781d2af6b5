"""A path that the user names outside any manifest, seen as a build would see it. Nothing here writes to disk."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ckptbuild.engine.workspace import Home, Project, Workspace
from ckptbuild.errors import Unfinished
from ckptbuild.manifest import load
from ckptbuild.runs import select, series
from ckptbuild.runs.find import Finder
from ckptbuild.runs.member import Member
from ckptbuild.runs.save import Save
from ckptbuild.runs.source import Source
from ckptbuild.storage.entries import Entry, refresh


class Sighting(NamedTuple):
    save: Save
    member: Member | None  # none if it was left out
    state: str  # ready, damaged, no step, or why it was left out
    problem: str | None = None


class Inspection:
    """A run, a pattern or one checkpoint. What ckptbuild has made of it is no part of it."""

    def __init__(self, path: str) -> None:
        refresh()
        self.root, stem = os.getcwd(), os.path.splitext(load.DEFAULT)[0]
        workspace = Workspace(Project(Home(self.root, os.path.join(self.root, f"{stem}.lock"), stem)))
        self.entry, self.source = Entry.at(self.root, path), Source([path])
        self.finder = Finder(self.root, workspace.memo, workspace.is_derived)
        found = self.finder.find(path)
        self.is_checkpoint = found.kind == "outright"
        if all(save.fault() for save in found.saves):  # with nothing sound to show, the fault is the answer
            found.saves[-1].facts()
        self.listing = series.arrange(self.source, path, found)

    def newest(self) -> Member:
        members = series.members(self.finder, self.source, "ordered")
        (member,) = select.select(self.root, members, select.Selection({"last": 1}), ordered=True)
        member.save.facts(hold=True)  # which refuses an unfinished one
        return member

    def sightings(self, run: list[Member]) -> Iterator[Sighting]:
        for member in sorted(run, key=lambda member: member.aside):
            if fault := member.save.fault():
                unfinished = isinstance(fault, Unfinished) and member.entry.is_folder()
                yield Sighting(member.save, member, "unfinished" if unfinished else "damaged", str(fault))
            else:
                yield Sighting(member.save, member, "no step" if member.aside else "ready")

    def left_out(self) -> Iterator[Sighting]:
        for save, state, reason in self.listing.left_out:
            yield Sighting(save, None, state, str(save.fault() or re.sub("^which (was|is) ", "", reason)) or None)
