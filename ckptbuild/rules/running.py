"""The rule for a running average, which outlives its inputs."""

from collections.abc import Sequence
from typing import Any

from ckptbuild.engine.target import Context, Input, Plan
from ckptbuild.errors import Error, TooFew
from ckptbuild.rules import weights
from ckptbuild.rules.average import Average, adapter_config, of_one_run
from ckptbuild.rules.base import BadOption
from ckptbuild.rules.needs import needs_of
from ckptbuild.runs.find import family
from ckptbuild.runs.member import Member
from ckptbuild.storage.entries import Entry

_Row = dict[str, Any]


class Running(Average):
    def check(self) -> None:
        super().check()
        for key in ("last", "best", "every"):
            if key in self.options:
                raise BadOption(key, f"a running average takes every checkpoint, so it cannot have '{key}'")

    def terms(self, members: Sequence[Member]) -> dict[str, Any]:
        """What the stored sum depends on, apart from its inputs."""
        options = self.options
        decay = [options.get("decay", weights.DECAY), options.get("debias", True)] if self.method == "ema" else None
        tensors = [self.keys(members[-1]), options.get("copy"), options.get("optimizer") == "average"]
        return {"method": [self.method, decay], "tensors": tensors}

    def sources(self) -> list[Any]:
        return [self.recipe.get("sources"), self.whereabouts]

    def plan(self, context: Context) -> Plan | None:
        try:
            members = self.selection(context, ordered=True)
        except TooFew:
            if context.intact:
                return None
            raise
        output, written_as = self.destination(members[-1])
        if adapter_config(members[-1]) and not of_one_run(members):
            raise Error("adapters from different runs are joined, which a running sum cannot do; remove 'running'")
        state = Entry.at(self.root, f"{output}.state")
        present = {member: self.input(context, member, "", whole=False) for member in members}
        summed, fresh = self._reconcile(context, state, present)

        given = weights.weights(self.options, len(summed) + len(fresh))
        past = [
            Input(Entry.at(self.root, self.private(row["path"])), row["digest"], step=row["step"]) for row in summed
        ]
        inputs, divisor = [*past, *(present[member] for member in fresh)], weights.divisor(self.options, given)
        for item, weight in zip(inputs, given, strict=True):
            item.notes["weight"] = weight / divisor
        newest = self.input(context, members[-1], written_as, whole=True)

        def action(staged: str) -> None:
            from ckptbuild.rules.actions import sums

            work = self.work(context, [*fresh, members[-1]], written_as)
            for member in fresh:
                member.check_finished()

            def index() -> dict[str, Any]:
                rows = [
                    {
                        "path": self.public(item.entry.label),
                        "step": item.notes["step"],
                        "digest": item.measured(context.memo),
                    }
                    for item in inputs
                ]
                return {"terms": self.terms(members), "sources": self.sources(), "inputs": rows}

            if fresh:
                opened = [(member.entry, member.open()) for member in fresh]
                sums.extend(work, state, len(summed), opened, given, index, f"{staged}.state")
            sums.write_average(work, state.afresh() if fresh else state, members[-1].open(), divisor, staged)

        needs = [newest, *needs_of(self, context)]
        summary = f"running {self.recipe.get('method', 'mean')} of {len(inputs)} checkpoints"
        reasons = ["its running sum is missing or behind"] if fresh else []
        return Plan(output, summary, action, inputs, needs, cacheable=False, reasons=reasons)

    def _reconcile(
        self, context: Context, state: Entry, present: dict[Member, Input]
    ) -> tuple[list[_Row], list[Member]]:
        """The inputs that the stored sum holds, and the members to add to it."""
        members = list(present)
        if not state.exists():
            rows = self._in_output(context)
            if gone := self._gone(rows, self._match(context, rows, present), members):
                raise Error(
                    f"{state} is missing, and {gone} is gone, so the sum cannot be made again; "
                    "restore that file, or pass -B to start over with the checkpoints that remain"
                )
            return [], members

        def read_index(entry: Entry) -> dict[str, Any]:
            from ckptbuild.rules.actions import sums

            return sums.summary(entry)

        stored = context.memo.recall("running", state, read_index)
        rows = list(stored["inputs"])
        matched = self._match(context, rows, present)
        fresh = [member for member in members if member not in matched.values()]
        conflict = self._conflict(stored, [row for i, row in enumerate(rows) if i not in matched], fresh, members)
        if not conflict:
            # A checkpoint goes by its present name, unless that is an alias with no step.
            for index, member in matched.items():
                if member.step is not None:
                    rows[index] = rows[index] | {"path": self.public(member.entry.label), "step": member.step}
            return rows, fresh
        if gone := self._gone(rows, matched, members):
            raise Error(
                f"{conflict}, and {state} holds checkpoints that are gone, such as {gone}; "
                "undo that, or move the file away and pass -B to start over with those that remain"
            )
        return [], members

    def _in_output(self, context: Context) -> list[_Row]:
        """What a new sum must hold. The lock may come from a machine that saw more, so only an output here counts."""
        record = context.record
        if context.settings.force or not record or not record["recipe"].get("running"):
            return []
        there = Entry.at(self.root, self.private(record["output"])).exists()
        return [{"step": None} | row for row in record["inputs"]] if there else []

    def _match(self, context: Context, rows: list[_Row], present: dict[Member, Input]) -> dict[int, Member]:
        """Which member each row is. The next in a series, at a new path and step, is not read to make sure."""
        places: dict[object, list[int]] = {}
        for index, row in enumerate(rows):
            for place in (row["path"], row["step"]):
                places.setdefault(place, []).append(index)
        matched: dict[int, Member] = {}
        for member, item in present.items():
            candidates = [*places.get(self.public(member.entry.label), []), *places.get(member.step, [])]
            if rows and family(member.entry) != family(Entry(rows[-1]["path"])):  # such as last.ckpt
                candidates += reversed(range(len(rows)))
            same = (i for i in candidates if i not in matched and rows[i]["digest"] == item.measured(context.memo))
            if (found := next(same, None)) is not None:
                matched[found] = member
        return matched

    def _gone(self, rows: list[_Row], matched: dict[int, Member], members: list[Member]) -> str:
        """The path of a row that a new sum would lack. One that was saved again at its step has a successor."""
        steps = {self.public(member.entry.label): member.step for member in members}
        latest = {row["path"]: row for row in rows}

        def remains(row: _Row) -> bool:
            if row["path"] not in steps:
                return Entry.at(self.root, self.private(row["path"])).exists()
            return latest[row["path"]] is row and row["step"] in (None, steps[row["path"]])

        return next((row["path"] for index, row in enumerate(rows) if index not in matched and not remains(row)), "")

    def _conflict(self, stored: dict[str, Any], absent: list[_Row], fresh: list[Member], members: list[Member]) -> str:
        """Why the new members cannot simply be added to the sum."""
        steps = [row["step"] for row in stored["inputs"] if row["step"] is not None]
        low, high = (self.options.get("steps", {}).get(end) for end in ("min", "max"))
        if stored["terms"] != self.terms(members):
            return "the method or the tensors to average have changed"
        if any((low is not None and step < low) or (high is not None and step > high) for step in steps):
            return "'steps' has been narrowed"
        if stored["sources"] != self.sources() and len(fresh) == len(members):
            return "the source has changed"
        rewritten = {(row["path"], row["step"]) for row in absent if row["step"] is not None}
        for member in fresh:
            if (self.public(member.entry.label), member.step) in rewritten:
                return f"{member.entry} has been replaced"
            if self.method == "ema" and steps and member.step is not None and member.step < steps[-1]:
                return f"{member.entry} is older than the newest checkpoint in the sum"
        return ""
