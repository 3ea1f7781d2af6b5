"""What averages and exports share: checkpoints in, through the one pipeline, a checkpoint out."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckptbuild import formats
from ckptbuild.engine.target import Context, Input
from ckptbuild.errors import TooFew
from ckptbuild.progress import notice
from ckptbuild.rules.base import Rule, listed
from ckptbuild.runs.member import Member
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.rules.actions.work import Work

# The keys that decide which of an input's tensors are read.
_READING = ("copy", "optimizer", "include", "exclude", "unwrap", "format", "variables", "meta", "graph")


def format_by_suffix(output: str) -> str:
    return formats.SUFFIXES.get(os.path.splitext(output)[1].lower(), "")


class Streaming(Rule):
    def keys(self, member: Member) -> list[str]:
        return listed(self.options.get("key")) or list(member.source.key)

    def work(self, context: Context, members: Sequence[Member], written_as: str) -> "Work":
        """The action. Asking for it loads the tensor code, which a build with nothing to do never needs."""
        raise NotImplementedError

    def input(self, context: Context, member: Member, written_as: str, *, whole: bool, **notes: Any) -> Input:
        """`whole` is for the checkpoint that gives the output its structure. Of the others only weights are read."""
        reading = [self.rule, written_as, whole, self.keys(member), [self.options.get(key) for key in _READING]]

        def measure() -> str:
            return self.work(context, [member], written_as).digest(member.open(), self.keys(member), whole=whole)

        notes = {"step": member.step, **notes} | ({} if member.score is None else {"score": member.score})
        return Input(member.entry, topic=digests.of_value(reading), measure=measure, origin=member.origin, **notes)

    def run(self, context: Context, members: Sequence[Member], work: "Work", staged: str) -> None:
        for member in members:
            member.check_finished()
        checkpoints = [member.open() for member in members]
        if context.settings.scheduler:
            from ckptbuild.rules.actions import cluster

            cluster.write(context.settings.scheduler, work, [member.entry for member in members], checkpoints, staged)
        else:
            work.write(checkpoints, staged)

    def choose(self, context: Context, *, ordered: bool) -> list[Member] | None:
        """The selection, or None where the intact output was made from better checkpoints that are now gone."""
        rows = context.record["inputs"] if context.record and context.intact and "best" in self.options else []
        lost = any(not _is_there(self.root, self.private(row["path"])) for row in rows)
        try:
            members = self.selection(context, ordered=ordered)
        except TooFew:
            if lost:
                return None
            raise
        if lost:
            old, new = [row.get("score") or 0.0 for row in rows], [member.score or 0.0 for member in members]
            gain = (sum(old) / len(old) - sum(new) / len(new)) * (1 if self.options["best"]["mode"] == "min" else -1)
            if gain <= 0:
                notice("kept: the trainer has deleted some of its inputs, and those that remain score no better")
                return None
        return members


def _is_there(root: str, path: str) -> bool:
    entry = Entry.at(root, path)
    return entry.exists() or entry.plus(".index").exists()
