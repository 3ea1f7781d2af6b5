"""The rule for a running average, which outlives its inputs."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ckptbuild.engine.lock import Row
from ckptbuild.engine.target import Build, Context, Input, Result
from ckptbuild.errors import Error, TooFew, listing
from ckptbuild.formats import running_sum
from ckptbuild.methods.base import Cumulative
from ckptbuild.options import BadOption
from ckptbuild.progress import notice
from ckptbuild.rules.average import Average, adapter_config, of_one_run
from ckptbuild.rules.history import History, stored_index
from ckptbuild.rules.needs import needs_of
from ckptbuild.runs.member import Member
from ckptbuild.storage.entries import Entry, verify


class Running(Average):
    accumulates = True
    method: Cumulative

    def check(self) -> None:
        super().check()
        for key in ("last", "best", "every", "span"):
            if key in self.options.given:
                raise BadOption(key, f"a running average takes every checkpoint, so it cannot have '{key}'")

    def reading(self, context: Context, member: Member, *, newest: bool) -> Input:
        return self.input(context, member, None, whole=False)

    def plan(self, context: Context) -> Build:
        try:
            members = self.selection(context, ordered=True)
        except TooFew:
            for output in self.outputs:
                if plan := self._from_state(context, output, History(self, context, output, {})):
                    notice(f"its checkpoints are gone, and {output}.state stands for them")
                    return plan
            raise
        output, form = self.destination(members[-1])
        if adapter_config(members[-1]) and not of_one_run(members):
            raise Error("adapters from different runs are joined, which a running sum cannot do", "remove 'running'")
        present = {member: self.reading(context, member, newest=False) for member in members}
        history = History(self, context, output, present)
        summed, fresh = history.reconciled()
        if not fresh and not history.has_newest and (plan := self._from_state(context, output, history)):
            return plan
        inputs = self._weighted([*self._past(context, summed), *(present[member] for member in fresh)])
        newest = self.input(context, members[-1], form, whole=True)

        def describe() -> dict[str, Any]:
            rows = [
                {"path": item.entry.label, "step": item.notes["step"], "digest": item.measured(context.memo)}
                for item in (*inputs, newest)
            ]
            template = {"recipe": self._output_recipe(output), "newest": rows.pop()}
            return {"terms": history.terms, "sources": history.sources, "inputs": rows, "template": template}

        def action(staged: str) -> Result:
            from ckptbuild.rules.actions import sums

            for member in fresh:
                member.save.facts()
            self._note_gaps(inputs)
            work = self.work(context, [*fresh, members[-1]], form)
            given = self.method.weights(len(inputs))
            state, opened = history.state if summed else None, [member.save.open() for member in fresh]
            result = sums.extend(work, state, opened, members[-1].save.open(), given, describe, staged)
            verify([history.state])
            return result

        reasons = ["its running sum is missing or behind"] if fresh else []
        return self._build(context, output, action, inputs, newest, reasons)

    def _from_state(self, context: Context, output: Entry, history: History) -> Build | None:
        """The plan that needs no checkpoint, if the sum was last written for this recipe."""
        index = stored_index(context, history.state) if history.state.exists() else {}
        if index.get("recipe") != self._output_recipe(output) or index["sources"] != history.sources:
            return None
        history.check_sum()
        inputs = self._weighted(self._past(context, index["inputs"]))

        def action(staged: str) -> Result:
            self._note_gaps(inputs)
            running_sum.write_output(history.state, staged)
            return Result()

        return self._build(context, output, action, inputs, self._past(context, [index["newest"]])[0], [])

    def _build(
        self, context: Context, output: Entry, action: Any, inputs: list[Input], newest: Input, reasons: list[str]
    ) -> Build:
        summary = f"running {self.method_name} of {len(inputs)} checkpoint{'s' * (len(inputs) != 1)}"
        return Build(output, summary, action, inputs, [newest, *needs_of(self, context)], False, reasons)

    def _output_recipe(self, output: Entry) -> list[Any]:
        recipe = {key: value for key, value in self.recipe.items() if key != "output"}
        return [recipe, self.environment, os.path.splitext(output.path)[1] if self.options.output else ""]

    @staticmethod
    def _past(context: Context, rows: Sequence[Row]) -> list[Input]:
        return [Input(context.workspace.entry(row["path"]), row["digest"], step=row["step"]) for row in rows]

    def _weighted(self, inputs: list[Input]) -> list[Input]:
        for item, share in zip(inputs, self.method.shares(len(inputs)), strict=True):
            item.notes["weight"] = share
        return inputs

    @staticmethod
    def _note_gaps(inputs: Sequence[Input]) -> None:
        if found := gaps([item.notes["step"] for item in inputs if item.notes["step"] is not None]):
            between = listing(f"{low} and {high}" for low, high in found)
            notice(f"the sum has a gap between steps {between}; no build saw the checkpoints there, if there were any")


def gaps(steps: Sequence[int]) -> list[tuple[int, int]]:
    """The neighbours that lie at least twice as far apart as the trainer usually saves."""
    pairs = list(pairwise(sorted(set(steps))))
    counts = Counter(high - low for low, high in pairs)
    usual = min((distance for distance, count in counts.items() if count > 1), default=min(counts, default=0))
    # A trainer's last save may come at any step, so one short distance proves little.
    return [(a, b) for a, b in pairs if b - a >= 1.9 * usual and (counts[usual] > 1 or (b - a) % usual == 0)]
