"""What averages and exports share: checkpoints in, through the one pipeline, a checkpoint out."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckptbuild import formats
from ckptbuild.engine.lock import Record
from ckptbuild.engine.target import Context, Input
from ckptbuild.errors import Error, TooFew
from ckptbuild.progress import notice
from ckptbuild.rules.base import Rule, listed
from ckptbuild.runs import select
from ckptbuild.runs.find import family, stamp_of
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

    def describe(self, members: Sequence[Member]) -> str:
        """Which checkpoints these are, in a few words."""
        first, last = members[0], members[-1]
        if len(members) == 1:
            return first.origin or os.path.basename(self.public(first.entry.label))
        if first.step is None or last.step is None or first.step >= last.step:
            return f"{len(members)} checkpoints"
        return f"{'epochs' if last.basis == 'epoch' else 'steps'} {first.step}..{last.step} ({len(members)})"

    def is_irreplaceable(self, record: Record) -> bool:
        inputs = (Entry.at(self.root, self.private(row["path"])) for row in record["inputs"])
        return "best" in record["recipe"] and not all(map(stamp_of, inputs))

    def selection(self, context: Context, *, ordered: bool) -> list[Member]:
        """The checkpoints that the keys pick. An output is never among them, so it may not displace one."""
        names = listed(self.options["from"])
        ordered = ordered or "last" in self.options or "every" in self.options
        found = [member for name in names for member in self.members(context, name, ordered=ordered)]
        output = Entry.at(self.root, self.outputs[0])
        if "#" in (series := family(output)) and output.exists() and not context.wrote(output.path):
            beside = (member.entry for member in found if member.entry.parent.path == output.parent.path)
            if series in map(family, beside):
                raise Error(f"{output} is one of its inputs, and ckptbuild did not write it; change 'output'")
        return select.select(self.root, found, self.options)

    def choose(self, context: Context, *, ordered: bool) -> list[Member] | None:
        """The selection, or None where the intact output was made from better checkpoints that are now gone."""
        if not (context.record and context.intact and self.is_irreplaceable(context.record)):
            return self.selection(context, ordered=ordered)
        try:
            members = self.selection(context, ordered=ordered)
        except TooFew:
            return None
        old, new = [row.get("score") or 0.0 for row in context.record["inputs"]], [m.score or 0.0 for m in members]
        if (sum(old) / len(old) - sum(new) / len(new)) * (1 if self.options["best"]["mode"] == "min" else -1) > 0:
            return members
        notice("kept: the trainer has deleted some of its inputs, and those that remain score no better")
        return None
