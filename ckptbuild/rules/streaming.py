"""What averages and exports share: checkpoints in, through the one pipeline, a checkpoint out."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

from ckptbuild import formats
from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.target import Context, Input, Missing, Rank
from ckptbuild.environment import typed
from ckptbuild.errors import Error, NoCheckpoints, TooFew, suggest
from ckptbuild.formats.description import Format, Weights
from ckptbuild.options import BadOption
from ckptbuild.progress import notice
from ckptbuild.rules import candidates
from ckptbuild.rules.base import Declaration, Rule
from ckptbuild.rules.options import StreamingOptions
from ckptbuild.runs import select
from ckptbuild.runs.find import stamp_of
from ckptbuild.runs.member import Member, Run
from ckptbuild.runs.names import family
from ckptbuild.runs.save import Save, open_all
from ckptbuild.runs.source import Source
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry, store_of

if TYPE_CHECKING:
    from ckptbuild.rules.actions.work import Work

_RELEASED_READS = 9  # places in a cache key that are there whether or not their keys are given


class Streaming(Rule):
    writes_one_checkpoint = True
    options: StreamingOptions

    def __init__(self, declaration: Declaration) -> None:
        super().__init__(declaration)
        sliding = self.options.sliding
        self.end: int | None = sliding.given.get("end") if sliding else None  # the last step of a sliding window
        self.transient, self.is_final = not self.options.keep, self.end is not None and not self.after
        self.in_cache, self._keys = not self.transient, self.options.view(Weights).key
        if self.transient and self.publish:
            raise BadOption("publish", "an output that is not kept cannot be published", "remove 'keep'")
        if self.accumulates and (sliding or self.transient):
            raise BadOption("sliding" if sliding else "keep", "a running average is one output, which is always kept")
        if sliding and self.end is None and self.options.output and "${step}" not in self.options.output:
            raise BadOption("output", "each window needs an output of its own", "put ${step} in it")

    def keys(self, member: Member) -> list[str]:
        return list(self._keys or member.source.key)

    def work(self, context: Context, members: Sequence[Member], form: Format) -> Work:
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
        if member.entry.path == os.path.dirname(self.outputs[0].path):  # writing there would change it
            raise Error(f"its output lies in {member.entry}, which it reads", "give it another 'output'")
        written = form.name if form and not self.options.base else ""
        reading = [self.rule, written, whole, self.keys(member), self._reads]

        def measure() -> str:
            work = self.work(context, [member], form or formats.named(member.save.facts().format))
            with member.save.alone():  # so that targets side by side do not each read it
                return work.digest(member.save.open(), self.keys(member), whole=whole)

        notes = {"step": member.step, **notes} | ({} if member.score is None else {"score": member.score})
        notes["judge"] = member.judge or None
        if isinstance(member.save, candidates.NotKept):
            digest = candidates.recorded_row(context, self.name, member.origin).get("digest", "not kept")
            return Input(member.entry, digest, origin=member.origin, **notes)
        if commit := store_of(member.entry.path).commit(member.entry.path):
            notes["commit"] = commit
        return Input(member.entry, topic=digests.of_value(reading), measure=measure, origin=member.origin, **notes)

    def run(self, context: Context, members: Sequence[Member], work: Work, staged: str) -> dict[str, Any]:
        checkpoints = open_all([member.save for member in members])
        if self.options.base and self.options.unrelated != "allow":
            from ckptbuild.adapters import identity

            for member, checkpoint in zip(members[1:], checkpoints[1:], strict=True):
                identity.check(self.root, members[0].entry, checkpoints[0], member.entry, checkpoint)
        details = {"format": work.format.name} if self.transient else {}  # for those that use it while it is not there
        if context.settings.scheduler:
            from ckptbuild.rules.actions import cluster

            return details | cluster.write(
                context.settings.scheduler, work, [member.entry for member in members], checkpoints, staged
            )
        return details | work.write(checkpoints, staged)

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
        rows = [row for row in record["inputs"] if not row.get("base")]
        scores = sorted((sign * row.get("score", 0.0) for row in rows), reverse=True)
        return Rank(scores, sorted({row.get("judge", "") for row in rows}))

    def selection(self, context: Context, *, ordered: bool, newest: bool = False) -> list[Member]:
        """The checkpoints that the keys pick. An output is never among them, so it may not displace one."""
        options = self.options
        ordered = ordered or bool(options.last or options.every or options.span or options.sliding)
        # What an evaluation or an output that is not kept offers depends on this target's own record.
        own = self.after and (options.best or any(context.workspace.targets[name].transient for name in self.after))
        asked = options.from_, *map(typed, options.from_), ordered, self.name if own else ""
        found = context.memo.once(
            asked,
            lambda: [member for name in options.from_ for member in self._offered(context, name, ordered=ordered)],
        )
        if options.sliding and self.end is None:
            self.window_ends(context)
            raise TooFew("no checkpoint ends a full selection yet", "wait for more, or ask for fewer")
        if self.is_final:
            found = [member for member in found if member.step is not None and member.step <= (self.end or 0)]
            if not found or found[-1].step != self.end:
                raise NoCheckpoints(f"the checkpoint at step {self.end} is gone")
        if not found:
            raise TooFew("'from' stands for no checkpoint yet", "check its pattern")
        output = self.outputs[0].afresh()
        if "#" in (series := family(output.name)) and output.exists() and not context.workspace.wrote(output.path):
            beside = (member.entry.name for member in found if member.entry.parent.path == output.parent.path)
            if series in map(family, beside):
                raise Error(f"{output} is one of its inputs, and ckptbuild did not write it", "change 'output'")
        options = options.replaced(last=options.last or 1) if newest and ordered else options
        keys = str([options.given.get(key) for key in select.Selection.fields])
        return context.memo.once(
            (asked, self.is_final, self.end, keys), partial(select.select, self.root, found, options, ordered=ordered)
        )[:]

    def _offered(self, context: Context, name: str, *, ordered: bool) -> list[Member]:
        best, targets = self.options.best, meaning if isinstance(meaning := self.names[name], list) else []
        rules = [cast(Rule, context.workspace.targets[target]) for target in targets]
        if not best or not any(rule.kind == "evaluation" for rule in rules):
            members = self.members(context, name, "ordered" if ordered else "combined")
            if best and (missing := [m.origin for m in members if isinstance(m.save, candidates.NotKept)]):
                raise Missing(missing)  # their scores are stored in them
            return members
        rows = [(m, row, rule.name) for rule in rules for m, row in candidates.of_evaluation(context, self.name, rule)]
        if not (scored := [one for one in rows if one[1]["scores"].get(best.metric) is not None]):
            known = {metric for _, row, _ in rows for metric in row["scores"]}
            raise TooFew(f"no candidate of {name} has a score for '{best.metric}'", suggest(best.metric, known))
        record = context.workspace.lock.targets.get(self.name)
        held = [row.get("score") for row in record["inputs"]] if record else []
        for top in candidates.ranked([row | {"gone": not m} for m, row, _ in scored], best)[: best.count]:
            if top["gone"] and top["scores"][best.metric] not in held:
                which = "the best candidate" if best.count == 1 else "one of the best candidates"
                notice(f"{which}, {top['candidate']} at step {top.get('step')}, is gone")
        judges = {rule.name: context.workspace.lock.targets[rule.name]["details"]["judge"] for rule in rules}
        if len(set(judges.values())) > 1:
            notice(f"the evaluations of {name} run different commands, and 'best' compares their scores all the same")
        return [m._replace(score=row["scores"][best.metric], judge=judges[by]) for m, row, by in scored if m]

    def window_ends(self, context: Context) -> list[int]:
        """The steps of the checkpoints that end a full selection."""
        options = self.options
        if any(isinstance(self.names[name], list) for name in options.from_):
            if all(cast(Rule, context.workspace.targets[target]).options.given.get("sliding") for target in self.after):
                return []
            raise Error("'sliding' takes its steps from a source, or from one other sliding target", "change 'from'")
        members = [member for name in options.from_ for member in self.members(context, name, "ordered")]
        members = select.select(
            self.root, members, select.Selection(steps=options.given.get("steps", {})), ordered=True
        )
        steps = [member.step or 0 for member in members]
        if steps != sorted(set(steps)):
            raise Error("'sliding' needs one run, whose steps rise", "change 'from'")
        # The save before the oldest may have been deleted, and is taken to be as far back as the next is ahead.
        before = [2 * steps[0] - steps[1] if steps[1:] else steps[0] - 1, *steps]
        count = options.at_least or options.last or (options.best.count if options.best else 1)
        every, ends = options.sliding.every if options.sliding else None, []
        for index, step in enumerate(steps):
            within = [other for other in steps[: index + 1] if not options.span or other > step - options.span]
            full = len(within) > (count - 1) * (options.every or 1) and (
                not options.span or before[0] <= step - options.span
            )
            if full and (not every or step // every > before[index] // every):
                ends.append(step)
        return ends
