"""The rule for an evaluation: a row of scores for each candidate, which outlives the candidate."""

import csv
import os
from collections.abc import Iterator
from typing import Any

from ckptbuild import progress
from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.retention import series
from ckptbuild.engine.target import Build, Context, Input, Missing, Result, Target
from ckptbuild.errors import Error, InputChanged, TooFew, listing
from ckptbuild.rules.base import Rule
from ckptbuild.rules.candidates import ranked
from ckptbuild.rules.evaluator import Evaluator, Scores
from ckptbuild.rules.needs import files_at
from ckptbuild.rules.options import EvaluationOptions
from ckptbuild.runs import select
from ckptbuild.runs.find import stamp_of
from ckptbuild.runs.select import Best
from ckptbuild.runs.source import Source
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry, verify

_COLUMNS = ("candidate", "step")
_UNSCORED = 4  # outputs that are not kept, but stay until the command works


class Evaluation(Rule):
    kind = "evaluation"
    options: EvaluationOptions

    def check(self) -> None:
        self.scored = dict.fromkeys(
            t for name in self.options.from_ if type(ts := self.names.get(name)) is list for t in ts
        )
        self.early: dict[str, Scores | Error] = {}  # by digest, for outputs that were scored as soon as they were made
        self.evaluator: Evaluator | None = None

    def suffixes(self) -> list[str]:
        return [".csv"]

    def plan(self, context: Context) -> Build:
        evaluator, record = Evaluator(self, context, "run"), context.workspace.lock.targets.get(self.name)
        present = list(self._candidates(context, evaluator))
        past = list(self._past(context, evaluator, record, present))
        rows = sorted([*past, *present], key=_place)
        if not rows:
            raise TooFew("it has no candidate yet", "check 'from'")
        for row in present:
            row["scores"] = evaluator.known(row["key"])
        unscored = [row for row in present if not row["scores"]]
        made = (row for row in unscored if row["candidate"] in self.scored and row["digest"] not in self.early)
        if absent := [row["candidate"] for row in made if not _is_there(context, row)]:
            raise Missing(absent)

        def action(staged: str) -> Result:
            found: dict[str, Scores] = {}
            errors, missed = {}, [row["candidate"] for row in past if not row["scores"]]
            for row in unscored:
                try:
                    found[row["key"]] = found.get(row["key"]) or self._score(context, evaluator, row)
                except InputChanged:
                    missed.append(row["candidate"])
                except Error as error:
                    errors[row["candidate"]] = error
            self._note_losses(context, rows, missed)
            _note_restart(present, past)
            scores = [row["scores"] or found.get(row["key"]) for row in rows]
            _write(staged, [row | {"scores": own} for row, own in zip(rows, scores, strict=True) if own])
            failure = Error(f"{listing(errors)} could not be scored: {next(iter(errors.values()))}") if errors else None
            return Result({"judge": evaluator.judge}, [{"scores": own} for own in scores], failure=failure)

        def unwatched(path: str, digest: str, **notes: Any) -> Input:
            """A candidate may vanish at any time."""
            return Input(context.workspace.entry(path), digest, **{k: v for k, v in notes.items() if v is not None})

        inputs, reasons = [unwatched(**row) for row in rows], []
        if unscored:
            reasons = [f"no score for {listing((row['candidate'] for row in unscored), 3)}"]
        elif record and _table(record["inputs"]) != _table(rows):
            reasons = ["its scores changed"]
        summary = f"{len(rows)} candidate{'s' * (len(rows) > 1)}"
        return Build(
            self.outputs[0], summary, action, inputs, evaluator.needs, False, reasons, evaluator.command.hidden()
        )

    def _candidates(self, context: Context, evaluator: Evaluator) -> Iterator[Row]:
        def row(name: str, candidate: str, path: str, digest: str, step: int | None) -> Row:
            place = {"candidate": candidate, "from": name, "path": path}
            return place | {"digest": digest, "step": step, "key": evaluator.key(digest)}

        for name in dict.fromkeys(self.options.from_):
            if not isinstance(meaning := self.names[name], Source):
                for target in (target for target in meaning if target in context.outputs):
                    record = context.workspace.lock.targets[target]
                    own = row(name, target, record["output"], record["digest"], _step_of(context, record))
                    own["terms"] = list(_terms(context.workspace.targets[target]))
                    if target not in context.workspace.final or _is_there(context, own) or evaluator.known(own["key"]):
                        yield own
                continue
            ordered = bool(self.options.last or self.options.every or self.options.span)
            try:
                members = self.members(context, name, "ordered" if ordered else "listed")
                if self.options.selects:
                    members = select.select(self.root, members, self.options, ordered=ordered)
            except TooFew:
                if not context.settings.interval and self.name not in context.workspace.lock.targets:
                    raise
                members = []
            for member in members:
                label = member.entry.label
                yield row(name, label, label, evaluator.content(member.entry.afresh()), member.step)

    def _past(self, context: Context, evaluator: Evaluator, record: Record | None, present: list[Row]) -> Iterator[Row]:
        """The rows of earlier builds that still hold. After an edit, those of candidates that it leaves out do not."""
        if not record or record["rule"] != self.rule or record.get("source_location", "") != self.source_location:
            return
        taken = {(row["candidate"], row["step"]) for row in present}
        sources = [recipe.get("sources", {}) for recipe in (record["recipe"], self.recipe)]
        terms = dict(_terms(context.workspace.targets[name]) for name in self.scored)
        for row in record["inputs"]:
            if (row["candidate"], row.get("step")) in taken or row["from"] not in self.options.from_:
                continue
            if len({str(s.get(row["from"])) for s in sources}) > 1:
                continue
            if "terms" in row and terms.get(row["terms"][0], row["terms"][1]) != row["terms"][1]:
                continue
            past = {"step": None} | row | {"key": (key := evaluator.key(row["digest"]))}
            if row["key"] != key:  # an edit of the command may yet be undone
                past |= {"earlier": {"key": row["key"], "scores": row["scores"]}} if "scores" in row else {}
                past["scores"] = None
            past["scores"] = past.get("scores") or evaluator.known(key)
            doubtful = record["recipe"] != self.recipe or not past["scores"]
            if not (doubtful and row["candidate"] == row["path"] and _is_there(context, row)):
                yield past

    def _note_losses(self, context: Context, rows: list[Row], missed: list[str]) -> None:
        """What the ranking leaves out, any of which might have won."""
        from ckptbuild.rules.running import gaps

        if missed:
            progress.notice(f"no score for {listing(missed, 3)}: deleted or changed before this command gave one")
        steps: dict[str, list[int]] = {}
        for row in (row for row in rows if row["step"] is not None):
            target = context.workspace.targets.get(row["candidate"])
            if (target and "sliding" in target.recipe) or ("terms" not in row and not self.options.selects):
                steps.setdefault(line_of(row), []).append(row["step"])
        if found := sorted({gap for line in steps.values() for gap in gaps(line)}):
            between = listing((f"{low} and {high}" for low, high in found), 3)
            progress.notice(f"the scores have a gap between steps {between}; no build saw what was there, if anything")

    def _score(self, context: Context, evaluator: Evaluator, row: Row) -> Scores:
        if isinstance(early := self.early.get(row["digest"]), Error):
            raise early
        entry = context.workspace.entry(row["path"])
        if stamp_of(entry) is None or (row["candidate"] == row["path"] and evaluator.content(entry) != row["digest"]):
            raise InputChanged(entry.label)
        try:
            scores = evaluator.known(row["key"]) or evaluator.run(entry.path)
        finally:
            _check_unchanged(entry)
        if clash := scores.keys() & set(_COLUMNS):
            raise Error(f"it printed a score called '{min(clash)}', which is a column of its own", "rename it")
        evaluator.remember(row["key"], scores)
        return scores

    def score_now(self, context: Context, name: str, record: Record) -> bool:
        if not all(other in context.outputs for other in self.after if other not in self.scored):
            return False
        row = {"candidate": name, "path": record["output"], "digest": record["digest"]}
        try:
            self.evaluator = evaluator = self.evaluator or Evaluator(self, context, "run")
            row["key"] = evaluator.key(row["digest"])
            self.early[row["digest"]] = self._score(context, evaluator, row)
        except InputChanged:
            return False
        except (Error, OSError) as error:
            self.early[record["digest"]] = Error(str(error))
        return True

    def winners(self, context: Context) -> list[str]:
        records = context.workspace.lock.targets
        known = {
            row["digest"]: row["scores"] for row in records.get(self.name, {"inputs": []})["inputs"] if "scores" in row
        }
        known |= {digest: scores for digest, scores in list(self.early.items()) if isinstance(scores, dict)}
        there: list[Row] = [
            {"candidate": name, "step": _step_of(context, record), "scores": known.get(record["digest"])}
            for name in self.scored
            if (record := records.get(name)) and os.path.lexists(context.workspace.entry(record["output"]).path)
        ]
        there.sort(key=_place)
        rows = [row for row in there if row["scores"]]
        # One with no score may be the best, and a window cannot be made again for long. A former winner is oldest.
        unscored = [
            name
            for row in there
            if not row["scores"]
            and ((name := row["candidate"]) in context.workspace.final or "sliding" in records[name]["recipe"])
        ]
        chosen = [row["candidate"] for best in self.choices for row in ranked(rows, best)[: best.count]]
        return chosen + unscored[:_UNSCORED]

    def is_unchanged(self, context: Context, record: Record, row: Row, entry: Entry) -> bool:
        found = (context.workspace.content(entry.path), files_at(context, entry).digest) if stamp_of(entry) else ()
        return row["digest"] in found or "scores" not in row

    def criterion(self, rows: list[Row]) -> Best:
        """That of the first target that chooses from it, or else the first score whose name says which way is up."""
        names = sorted({name for row in rows for name in row["scores"]})
        first = next(filter(select.usual_mode, names), names[0])
        return next(iter(self.choices), Best(metric=first, mode=select.usual_mode(first) or "min"))

    def in_order(self, record: Record) -> list[Row]:
        """The rows that have scores, best first."""
        if not (rows := [row for row in record["inputs"] if "scores" in row]):
            return []
        best = self.criterion(rows)
        return ranked(rows, best) + [row for row in rows if row["scores"].get(best.metric) is None]

    def table(self, record: Record) -> dict[str, Any]:
        if not (order := self.in_order(record)):
            return {}
        best = self.criterion(order)
        scores = [
            {"candidate": row["candidate"], "step": row.get("step")}
            | dict(sorted(row["scores"].items(), key=lambda pair: (pair[0] != best.metric, pair[0])))
            for row in order
        ]
        return {"scores": scores, "ranked_by": {"metric": best.metric, "mode": best.mode}}


def _is_there(context: Context, row: Row) -> bool:
    return stamp_of(context.workspace.entry(row["path"])) is not None


def _note_restart(present: list[Row], past: list[Row]) -> None:
    """Rotation deletes the oldest. A deleted checkpoint that is ahead of all that are left is from another attempt."""
    newest: dict[str, int] = {}
    for row in (row for row in present if row["step"] is not None and "terms" not in row):
        newest[row["from"]] = max(newest.get(row["from"], 0), row["step"])
    if ahead := [row["step"] for row in past if row["from"] in newest and (row["step"] or 0) > newest[row["from"]]]:
        progress.notice(
            f"it also ranks deleted checkpoints up to step {max(ahead)}, which is past the run's newest; "
            "if this is a new run, give it a folder of its own"
        )


def _check_unchanged(entry: Entry) -> None:
    """A score of a checkpoint that changed meanwhile is no score of this one. If it is still there, it may yet win."""
    try:
        verify([entry])
    except InputChanged:
        if stamp_of(entry.afresh()) is None:
            raise
        remedy = "if the command writes into it, write elsewhere; otherwise build again"
        raise Error("it changed while the command ran", remedy) from None


def line_of(row: Row) -> str:
    """What the candidates that follow each other from step to step have in common."""
    return str(row["terms"][0]) if "terms" in row else f"{row['from']} {series(row)}"


def _terms(target: Target) -> tuple[str, str]:
    """A target's name and a digest of its recipe, both the same for each window of one sliding target."""
    recipe = {key: value for key, value in target.recipe.items() if key not in ("sliding", "output", "keep")}
    name, sliding = target.name, target.recipe.get("sliding")
    if isinstance(sliding, dict) and "end" in sliding:
        name = name.removesuffix(str(sliding["end"]))[:-1]
    if sliding and "@" in str(recipe["from"]):  # it follows the windows of another
        del recipe["from"]
    return name, digests.of_value(sorted(recipe.items()))


def _place(row: Row) -> tuple[bool, int]:
    return row.get("step") is not None, row.get("step") or 0


def _table(rows: list[Row]) -> list[Any]:
    return [(row["candidate"], row.get("step"), row.get("scores")) for row in rows]


def _step_of(context: Context, record: Record) -> int | None:
    """That of the newest checkpoint that went into an output."""
    workspace, steps = context.workspace, []
    for row in (row for row in record["inputs"] if not row.get("unused")):
        earlier = (r for r in workspace.lock.targets.values() if r["digest"] == row["origin"] and r is not record)
        upstream = next(earlier, None) if "origin" in row else None
        steps.append(
            _step_of(context, upstream) if upstream and upstream["digest"] != record["digest"] else row.get("step")
        )
    return max((step for step in steps if step is not None), default=None)


def _write(path: str, rows: list[Row]) -> None:
    """A spreadsheet would take a cell that starts with one of =+-@ for a formula."""
    names = sorted({name for row in rows for name in row["scores"]})

    def as_text(text: str, guard: str) -> str:
        return guard + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text

    with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*_COLUMNS, *(as_text(name, "'") for name in names)])
        writer.writerows([as_text(row["candidate"], "./"), row["step"], *map(row["scores"].get, names)] for row in rows)
