"""The rule for an average."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptbuild import environment, formats, limits
from ckptbuild.engine.target import Build, Context, Input, Result
from ckptbuild.errors import Error
from ckptbuild.formats.description import Format
from ckptbuild.formats.registry import UNWRITTEN
from ckptbuild.options import BadOption
from ckptbuild.rules import bases
from ckptbuild.rules.needs import needs_of
from ckptbuild.rules.options import AverageOptions
from ckptbuild.rules.streaming import Streaming
from ckptbuild.runs.member import Member
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.rules.actions.averaging import Averaging


class Average(Streaming):
    kind = "average"
    options: AverageOptions

    def check(self) -> None:
        self.check_choice(self.options.method)
        self.method = self.options.chosen_method()
        self.method.check()
        if self.method.needs_base and not self.options.base:
            raise BadOption("", f"method {self.options.method} needs 'base'", "name the model that was fine-tuned")
        if (self.options.base or not self.method.is_weighted_sum) and self.options.optimizer == "average":
            raise BadOption("optimizer", "a merge combines only weights", "remove 'optimizer'")
        if self.options.base and self.accumulates:
            raise BadOption("base", "a running average has no base", "export it with 'base' in a further target")

    def suffixes(self) -> Sequence[str]:
        return formats.average_suffixes()

    def destination(self, newest: Member) -> tuple[Entry, Format]:
        """The output's path and its format."""
        facts = newest.save.facts(hold=True)
        output, own = self.output(facts.suffix), formats.named(facts.format)
        if not self.options.output:
            return output, formats.average_of(own)
        for other in (one for one in formats.FORMATS if one != own and output.path.endswith(one.own_suffixes)):
            called = other.name.title()
            raise Error(
                f"only {called} files are averaged into a {called} file, and {newest.entry} is none", "change 'output'"
            )
        suffix = os.path.splitext(output.path)[1]
        if (asked := formats.asked_by(output.path)) and asked.converter:
            raise Error(
                f"an average is no {suffix} file", f"change 'output', and export it with 'format: {asked.name}'"
            )
        if output.path.endswith(UNWRITTEN) and not output.path.endswith(own.own_suffixes):
            raise Error(f"ckptbuild writes no {suffix} files", "change 'output'")
        asked = formats.asked_by(output.path, from_file=bool(facts.suffix) or own.nested)
        return output, asked or formats.average_of(own)

    def reading(self, context: Context, member: Member, *, newest: bool) -> Input:
        return self.input(context, member, None if self.options.base else self.destination(member)[1], whole=newest)

    def plan(self, context: Context) -> Build:
        members = self.selection(context, ordered=self.method.ordered)
        base = bases.find(self, context, members)
        every = [*base, *members]
        output, form = self.destination((base or members)[-1])
        if not self.method.is_weighted_sum and len(members) > limits.MERGED:
            fact = f"{self.method_name} takes at most {limits.MERGED} checkpoints, and there are {len(members)}"
            raise Error(fact, "select fewer, or average some of them first")
        if self.method.compares_updates and base[0].entry.path in (member.entry.path for member in members):
            raise Error(f"{self.method_name} takes only fine-tunes, and {base[0].entry} is the base", "change 'from'")
        shares = self.method.shares(len(members))
        inputs = [self.input(context, member, form, whole=True, base=True) for member in base]
        inputs += [
            self.input(context, member, form, whole=not base and index == len(members) - 1, weight=share)
            for index, (member, share) in enumerate(zip(members, shares, strict=True))
        ]
        needs = needs_of(self, context)
        # Adapters of one run and of several are combined differently, so there the paths count as well.
        if not base and (config := adapter_config(members[-1])):
            needs.append(Input(config, digests.of_value(of_one_run(members))))

        def action(staged: str) -> Result:
            return Result(self.run(context, every, self.work(context, every, form), staged))

        return Build(output, f"{self.method_name} of {self.describe(members)}", action, inputs, needs, streams=True)

    @property
    def method_name(self) -> str:
        return environment.typed(self.options.method)

    def work(self, context: Context, members: Sequence[Member], form: Format) -> Averaging:
        from ckptbuild.adapters.join import is_factored
        from ckptbuild.rules.actions.averaging import Averaging
        from ckptbuild.rules.actions.joining import Joining

        given = {key: value for key, value in self.options.given.items() if not self.fields[key].script}
        options = AverageOptions(given, device=context.settings.device or self.options.device)
        one_run = of_one_run(members)
        joins = not (one_run or options.base) and is_factored(members[-1].save.open())
        return (Joining if joins else Averaging)(options, form, [self.keys(member) for member in members], one_run)


def adapter_config(member: Member) -> Entry | None:
    config = member.entry / "adapter_config.json"
    return config if formats.named(member.save.facts().format).holds_files and config.exists() else None


def of_one_run(members: Sequence[Member]) -> bool:
    """Whether one trainer saved them, each at a step of its own."""
    runs, moments = {member.run.identity for member in members}, {member.save.entry.path for member in members}
    return len(moments) == 1 or (len(runs) == 1 and all(member.run.proven and not member.aside for member in members))
