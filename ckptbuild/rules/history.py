"""Compares a running sum with the checkpoints that are there now, and refuses what it cannot follow."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.retention import series
from ckptbuild.engine.target import Context, Input
from ckptbuild.errors import Error
from ckptbuild.formats import running_sum
from ckptbuild.methods.base import Cumulative
from ckptbuild.rules.average import Average
from ckptbuild.runs.find import stamp_of
from ckptbuild.runs.member import Member
from ckptbuild.runs.names import family
from ckptbuild.storage import durable
from ckptbuild.storage.entries import Entry


def stored_index(context: Context, state: Entry) -> dict[str, Any]:
    """A sum's index, less its long lists of tensors."""

    def summary(entry: Entry) -> dict[str, Any]:
        index = running_sum.index_of(entry)
        template = {key: value for key, value in index.get("template", {}).items() if key in ("recipe", "newest")}
        return {key: index[key] for key in ("terms", "sources", "inputs")} | template

    return context.memo.recall("running", state, summary)


def _sources_of(recipe: Mapping[str, Any]) -> Any:
    return recipe.get("sources") or recipe.get("from")


class History:
    def __init__(self, rule: Average, context: Context, output: Entry, present: Mapping[Member, Input]) -> None:
        self.rule, self.context, self.output, self.present = rule, context, output, present
        self.members = list(present)
        self.state = output.afresh().plus(".state")
        self.marker = self.state.afresh().plus(".conflict")  # so that an error outlasts the file that caused it
        self.sources = [_sources_of(rule.recipe), rule.source_location]
        self.has_newest = False  # whether the last checkpoint in the sum is still there

    @property
    def terms(self) -> dict[str, Any]:
        """What the stored sum depends on, apart from its inputs."""
        rule, options = self.rule, self.rule.options
        assert isinstance(rule.method, Cumulative)
        tensors = [rule.keys(self.members[-1]), options.given.get("copy"), options.optimizer == "average"]
        return {"method": [options.method, rule.method.terms()], "tensors": tensors}

    def reconciled(self) -> tuple[list[Row], list[Member]]:
        """The inputs that the stored sum holds, and the members to add to it."""
        stored = stored_index(self.context, self.state) if self.state.exists() else None
        rows: list[Row] = list(stored["inputs"]) if stored else []
        matched = self._match(rows)
        taken = set(matched.values())
        fresh = [member for member in self.members if member not in taken]
        changed = self._changed_recipe(stored, fresh) if stored else ""
        repeated, row = self._repeated_step(rows, fresh) if not changed else ("", None)
        if not stored or changed or repeated:
            if gone := self._gone(rows, matched):
                if repeated and not self.context.settings.dry_run and not self.marker.exists():
                    line = " ".join(repeated.splitlines())
                    durable.write_text(self.marker.path, f"{line}\n{row['digest'] if row else ''}\n")
                raise Error(
                    f"{changed or repeated}, and {self.state} holds checkpoints that are gone, such as {gone}",
                    "undo that, or move the file away and pass -B to start over with those that remain",
                )
            self._check_records([])
            self._forget_conflict()
            return [], self.members
        self.check_sum()
        self.has_newest = len(rows) - 1 in matched
        # A checkpoint goes by its present name, unless that is an alias with no step.
        for index, member in matched.items():
            if member.step is not None:
                rows[index] = rows[index] | {"path": member.entry.label, "step": member.step}
        return rows, fresh

    def check_sum(self) -> None:
        """Refuse a stored sum that has had a conflict, or that lacks what the lock says it had."""
        if self.marker.is_file():
            message, _, digest = self.marker.read().decode().strip().partition("\n")
            if not digest or digest not in (item.measured(self.context.memo) for item in self.present.values()):
                raise Error(
                    f"{message}, so {self.state} may hold a save that the trainer abandoned",
                    f"to go on with it, delete {self.marker}; to start over, move the sum away and pass -B",
                )
            self._forget_conflict()  # the save that is in the sum has been put back
        self._check_records(stored_index(self.context, self.state)["inputs"])

    def _forget_conflict(self) -> None:
        if not self.context.settings.dry_run:
            durable.remove(self.marker.path)

    def _check_records(self, held: list[Row]) -> None:
        """What the lock or the output has must be in the sum, or still be there to add."""
        for record in () if self.context.settings.force else self._records():
            lacking, rows = Counter(row["digest"] for row in held), []
            for row in record["inputs"]:
                lacking[row["digest"]] -= 1
                if lacking[row["digest"]] < 0:
                    rows.append({"step": None} | row)
            if rows and (gone := self._gone(rows, self._match(rows))):
                fact = "is older than the lock says" if self.state.exists() else "is missing"
                remedy = "restore the newest copy of that file, or pass -B to go on without what it lacks"
                former = self.context.workspace.entry(record["output"]).plus(".state")
                if former.exists() and not self.state.exists():
                    remedy = f"rename {former} to it, or set 'output: {record['output']}'"
                raise Error(f"{self.state} {fact}, and {gone} is gone, so the sum cannot be made again", remedy)

    def _records(self) -> Iterator[Record]:
        """Those of this sum: under this target's name, at this output, or both."""
        workspace, path, rule = self.context.workspace, self.output.path, self.rule
        records = list(workspace.locked.get(workspace.real(path), ()))
        own = workspace.lock.targets.get(rule.name)
        if own and own not in records and _sources_of(own["recipe"]) == self.sources[0]:
            records.append(own)
        if "${env." in self.output.label:  # the lock's record may be about another value's output
            records = [record for record in records if record.get("source_location", "") == rule.source_location]
        if workspace.wrote(path) and all(record["digest"] != workspace.content(path) for record in records):
            records += [old.record for old in workspace.provenances(path, workspace.content(path))][:1]
        return (record for record in records if record["recipe"].get("running"))

    def _match(self, rows: list[Row]) -> dict[int, Member]:
        """Which member each row is. The next in a series, at a new path and step, is not read to make sure."""
        places: dict[object, list[int]] = {}
        for index, row in enumerate(rows):
            for place in (row["path"], row["step"]):
                places.setdefault(place, []).append(index)
        matched: dict[int, Member] = {}
        for member, item in self.present.items():
            candidates = [*places.get(member.entry.label, []), *places.get(member.step, [])]
            if rows and family(member.entry.name) != family(rows[-1]["path"].rpartition("/")[2]):  # such as last.ckpt
                candidates += reversed(range(len(rows)))
            same = (i for i in candidates if i not in matched and rows[i]["digest"] == item.measured(self.context.memo))
            if (found := next(same, None)) is not None:
                matched[found] = member
        return matched

    def _gone(self, rows: list[Row], matched: dict[int, Member]) -> str:
        """The path of a row that a new sum would lack. One that was saved again at its step has a successor."""
        steps = {member.entry.label: member.step for member in self.members}
        latest = {row["path"]: row for row in rows}

        def remains(row: Row) -> bool:
            if row["path"] not in steps:
                return stamp_of(self.context.workspace.entry(row["path"])) is not None
            return latest[row["path"]] is row and row["step"] is not None and row["step"] == steps[row["path"]]

        return next((row["path"] for index, row in enumerate(rows) if index not in matched and not remains(row)), "")

    def _changed_recipe(self, stored: dict[str, Any], fresh: list[Member]) -> str:
        steps = [row["step"] for row in stored["inputs"] if row["step"] is not None]
        if stored["terms"] != self.terms:
            return "the method or the tensors to average have changed"
        if self.rule.options.steps and not all(map(self.rule.options.steps.holds, steps)):
            return "'steps' has been narrowed"
        if stored["sources"] != self.sources and len(fresh) == len(self.members):
            return "the source has changed"
        return ""

    def _repeated_step(self, rows: list[Row], fresh: list[Member]) -> tuple[str, Row | None]:
        """A step that comes again or goes backwards, and the row that it replaces. Each run has its own steps."""
        several = len(list(self.rule.source_paths())) > 1
        for member in (member for member in fresh if member.step is not None):
            own = series({"path": member.entry.label, "step": member.step})
            earlier = {r["step"]: r for r in rows if r["step"] is not None and (not several or series(r) == own)}
            if row := earlier.get(member.step):
                again = "has been replaced" if row["path"] == member.entry.label else f"repeats step {member.step}"
                return f"{member.entry} {again}", row
            if earlier and member.step < max(earlier):
                return f"{member.entry} is older than the newest checkpoint in the sum", None
        return "", None
