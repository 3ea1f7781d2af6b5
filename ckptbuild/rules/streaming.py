"""What averages and exports share: checkpoints in, through the one pipeline, a checkpoint out."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ckptbuild import formats
from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.target import Context, Input, Rank
from ckptbuild.errors import Error
from ckptbuild.formats.description import Format, Weights
from ckptbuild.rules.base import Rule
from ckptbuild.rules.options import StreamingOptions
from ckptbuild.runs import select
from ckptbuild.runs.find import stamp_of
from ckptbuild.runs.member import Member, Run
from ckptbuild.runs.names import family
from ckptbuild.runs.save import Save
from ckptbuild.runs.source import Source
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry, store_of

if TYPE_CHECKING:
    from ckptbuild.rules.actions.work import Work

_RELEASED_READS = 9  # places in a cache key that are there whether or not their keys are given


class Streaming(Rule):
    writes_one_checkpoint = True
    options: StreamingOptions

    def keys(self, member: Member) -> list[str]:
        return list(self.options.view(Weights).key or member.source.key)

    def work(self, context: Context, members: Sequence[Member], form: Format) -> "Work":
        """The action. Asking for it loads the tensor code, which a build with nothing to do never needs."""
        raise NotImplementedError

    @cached_property
    def _reads(self) -> list[Any]:
        """The values of the keys that decide which of an input's tensors are read."""
        given = {
            place: value for key, value in self.options.given.items() if (place := self.fields[key].reads) is not None
        }
        given |= {self.fields["base"].reads or 0: True} if self.options.base else {}  # its name changes no reading
        return [given.get(place) for place in range(max([_RELEASED_READS - 1, *given]) + 1)]

    def input(self, context: Context, member: Member, form: Format | None, *, whole: bool, **notes: Any) -> Input:
        """`whole` is for the checkpoint that gives the output its structure. Of the others only weights are read."""
        reading = [
            self.rule,
            form.name if form and not self.options.base else "",
            whole,
            self.keys(member),
            self._reads,
        ]

        def measure() -> str:
            work = self.work(context, [member], form or formats.named(member.save.facts().format))
            return work.digest(member.save.open(), self.keys(member), whole=whole)

        notes = {"step": member.step, **notes} | ({} if member.score is None else {"score": member.score})
        if commit := store_of(member.entry.path).commit(member.entry.path):
            notes["commit"] = commit
        return Input(member.entry, topic=digests.of_value(reading), measure=measure, origin=member.origin, **notes)

    def run(self, context: Context, members: Sequence[Member], work: "Work", staged: str) -> dict[str, Any]:
        for member in members:
            member.save.facts()
        checkpoints = [member.save.open() for member in members]
        if self.options.base and self.options.unrelated != "allow":
            from ckptbuild.adapters import identity

            for member, checkpoint in zip(members[1:], checkpoints[1:], strict=True):
                identity.check(self.root, members[0].entry, checkpoints[0], member.entry, checkpoint)
        if context.settings.scheduler:
            from ckptbuild.rules.actions import cluster

            return cluster.write(
                context.settings.scheduler, work, [member.entry for member in members], checkpoints, staged
            )
        return work.write(checkpoints, staged)

    def describe(self, members: Sequence[Member]) -> str:
        """Which checkpoints these are, in a few words."""
        first, last = members[0], members[-1]
        if len(members) == 1:
            return first.origin or os.path.basename(first.entry.label)
        if (runs := len({member.run.identity for member in members})) > 1 and any(m.run.proven for m in members):
            return f"{len(members)} checkpoints of {runs} runs"
        if first.step is None or last.step is None or first.step >= last.step:
            return f"{len(members)} checkpoints"
        return f"{'epochs' if last.run.clock == 'epoch' else 'steps'} {first.step}..{last.step} ({len(members)})"

    def reading(self, context: Context, member: Member, *, newest: bool) -> Input:
        """The input that a checkpoint would be."""
        raise NotImplementedError

    def is_unchanged(self, context: Context, record: Record, row: Row, entry: Entry) -> bool:
        sources = [source for source in self.names.values() if isinstance(source, Source)]
        members = (
            Member(Save(entry, context.memo), Run(source, "", entry, None))
            for source in (*sources, Source([]))
            if stamp_of(entry)
        )
        newest = row == record["inputs"][-1]
        newest = bool(row.get("base")) if self.options.base else newest  # whichever gives the structure
        return any(self.reading(context, m, newest=newest).measured(context.memo) == row["digest"] for m in members)

    def rank(self, record: Record) -> Rank | None:
        if not self.options.best:
            return None
        sign = -1 if self.options.best.mode == "min" else 1
        rows = (row for row in record["inputs"] if not row.get("base"))
        return Rank(sorted((sign * row.get("score", 0.0) for row in rows), reverse=True))

    def selection(self, context: Context, *, ordered: bool, newest: bool = False) -> list[Member]:
        """The checkpoints that the keys pick. An output is never among them, so it may not displace one."""
        names, options = self.options.from_, self.options
        ordered = ordered or bool(options.last or options.every)
        found = [
            member for name in names for member in self.members(context, name, "ordered" if ordered else "combined")
        ]
        output = self.outputs[0].afresh()
        if "#" in (series := family(output.name)) and output.exists() and not context.workspace.wrote(output.path):
            beside = (member.entry.name for member in found if member.entry.parent.path == output.parent.path)
            if series in map(family, beside):
                raise Error(f"{output} is one of its inputs, and ckptbuild did not write it", "change 'output'")
        return select.select(
            self.root,
            found,
            options.replaced(last=options.last or 1) if newest and ordered else options,
            ordered=ordered,
        )
