"""The one place that decides whether an output may be replaced or removed.

Bytes are judged by their own record, found by path and digest. An output whose inputs are gone or changed cannot be
made again, and gives way only to its successor: the same recipe and sources with a later window, a better score or a
longer sum. Before anything else takes its place, it is kept as a backup.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum

from ckptbuild import environment
from ckptbuild.engine.ledger import Provenance
from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.target import Context, Keep, Rank, Settings, Target
from ckptbuild.engine.workspace import Workspace
from ckptbuild.errors import Error, NoCheckpoints, TooFew
from ckptbuild.progress import Progress
from ckptbuild.storage.entries import Entry, resolve


class Verdict(Enum):
    """What lies at an output's path."""

    REPLACEABLE = "can be made again"
    IRREPLACEABLE = "cannot be made again, since its inputs are gone or changed"
    EDITED = "was edited by hand"
    FOREIGN = "is there already, and ckptbuild did not write it"


class Retention:
    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self.workspace = workspace
        self.settings = settings

    def judge(self, path: str, new: Record | None = None) -> Verdict:
        """Whether what is at a path may give way to a new output, or with none be removed."""
        digest, ours = self.workspace.content(path), self.workspace.wrote(path)
        if _is_vacant(path) or (new and digest == new["digest"]):
            return Verdict.REPLACEABLE
        if digest not in ours:
            return Verdict.EDITED if ours else Verdict.FOREIGN
        ways = (old for old in self.workspace.provenances(path, digest) if not self._leads_back(old, path))
        return Verdict.REPLACEABLE if self._can_go(ways, new) else Verdict.IRREPLACEABLE

    def without_inputs(self, target: Target, error: TooFew) -> Keep | None:
        """An intact output stands when its source is empty, and one chosen by scores also when too few are left."""
        for old in self._intact(target):
            lost = list(self._lost(old, None))
            if lost and (target.is_final or target.rank(old.record)):
                return Keep("the trainer has deleted some of its inputs, and too few remain", old.record)
            if lost and isinstance(error, NoCheckpoints):
                return Keep(f"its checkpoints are gone ({error.problem})", old.record)
        return None

    def rather_than(self, target: Target, new: Record) -> Keep | None:
        """An intact output that cannot be made again, and is no worse than the new one of its own recipe."""
        paths = {row["path"] for row in new["inputs"]}
        for old in self._intact(target) if target.is_final else ():
            if any(row["path"] not in paths for row in self._lost(old, None)):
                return Keep("the trainer has deleted some of its inputs", old.record)
        if self.settings.force or not (target.rank(new) or self.settings.interval):
            return None
        for old in self._intact(target):
            before, after = target.rank(old.record), target.rank(new)
            if before and after and after.scores and before.basis == after.basis and self._only_run_lost(old, new):
                return Keep("the trainer has deleted some of its inputs, and the rest score no better", old.record)
            # A trainer deletes its oldest just after each save, and every such moment would otherwise leave a backup.
            if not before and _only_lost_its_oldest(old.record, new) and self._only_run_lost(old, new):
                return Keep("the trainer has deleted its oldest input; the next checkpoint replaces it", old.record)
        return None

    def _only_run_lost(self, old: Provenance, new: Record) -> bool:
        """Whether inputs are lost, and the base is not among them: with another base, the new output is wanted."""
        lost = list(self._lost(old, new))
        return bool(lost) and not any(row.get("base") for row in lost)

    def _intact(self, target: Target) -> Iterator[Provenance]:
        """The record of the bytes at the target's output, if its present recipe and sources made them."""
        mine = _lineage(target.rule, target.recipe, target.environment, target.source_location)
        for output in target.outputs:
            if self.workspace.wrote(output.path):
                for old in self.workspace.provenances(output.path, self._digest_at(output.path)):
                    if _lineage_of(old.record) == mine:
                        yield old._replace(record=old.record | {"recipe": target.recipe, "output": output.label})
                        break

    def _digest_at(self, path: str) -> str | None:
        """Of an output's bytes, or of those that it had if it is not kept."""
        workspace = self.workspace
        if (digest := workspace.content(path)) is None:
            name = workspace.owners.get(workspace.real(path), "")
            if name in workspace.lock.targets and workspace.targets[name].transient:
                return workspace.lock.targets[name]["digest"]
        return digest

    def _leads_back(self, old: Provenance, path: str) -> bool:
        """Two outputs may each have been copied from the other, and then neither can be made again that way."""
        workspace, pending = self.workspace, [old]
        seen: set[tuple[str, str]] = set()
        while pending:
            for output, digest in pending.pop().upstream.values():
                if (pair := (workspace.real(resolve(workspace.root, output)), digest)) not in seen:
                    seen.add(pair)
                    pending += workspace.provenances(*pair)
        return (workspace.real(path), old.record["digest"]) in seen

    def _can_go(self, ways: Iterable[Provenance], new: Record | None, trail: Sequence[Provenance] = ()) -> bool:
        """Bytes with no record cannot. Those with several were made in several ways, and any one will do."""
        return any(old not in trail and not any(self._lost(old, new, trail)) for old in ways)

    def _lost(self, old: Provenance, new: Record | None, trail: Sequence[Provenance] = ()) -> Iterator[Row]:
        """The inputs that are gone or changed, and that `new` does not supersede. Reading comes last."""
        record, workspace = old.record, self.workspace
        rule = workspace.project.revive(record, old.environment)
        held = {row["digest"] for row in new["inputs"]} if new else set()
        rows = [row for row in record["inputs"] if not row.get("unused") and row["digest"] not in held]
        if rule is None:
            yield from rows
            return
        successor = new if new and _lineage_of(new) == _lineage_of(record) else None
        if successor and (rank := rule.rank(record)):
            better = _is_better(rule.rank(successor), rank)
            rows, successor = [row for row in rows if row.get("base") or not better], None
        for row in rows:
            if upstream := old.upstream.get(row["path"]):
                path, digest = resolve(workspace.root, upstream[0]), upstream[1]
                if workspace.content(path) != digest:  # then it is as safe as that output was
                    ways = list(workspace.provenances(path, digest))
                    heir = next(workspace.provenances(path, self._digest_at(path)), None)
                    moved_on = (
                        heir
                        and ways
                        and heir.record["digest"] != digest
                        and _lineage_of(heir.record) == _lineage_of(ways[0].record)
                    )
                    if "judge" in row and moved_on:  # the winner of an evaluation, which no target gives any more
                        yield row
                        continue
                    if self._can_go(ways, heir.record if heir and successor else None, (*trail, old)):
                        continue
            elif successor and not rule.accumulates and _is_passed(row, record["inputs"], successor["inputs"]):
                continue
            if not self._is_unchanged(rule, old, row):
                yield row

    def _is_unchanged(self, rule: Target, old: Provenance, row: Row) -> bool:
        entry = Entry.at(self.workspace.root, environment.expand(row["path"], old.environment))
        try:
            with Progress().active():  # what a reader remarks on is not about this build
                return rule.is_unchanged(Context(self.workspace, self.settings, {}), old.record, row, entry)
        except Error, OSError:
            return False


def _lineage(rule: str, recipe: dict[str, object], hidden: str, location: str) -> object:
    """What an output shares with its successors."""
    return rule, {key: value for key, value in recipe.items() if key != "output"}, hidden, location


def _lineage_of(record: Record) -> object:
    return _lineage(record["rule"], record["recipe"], record.get("environment", ""), record.get("source_location", ""))


def _is_better(new: Rank | None, old: Rank) -> bool:
    """Fewer checkpoints with a better mean are only what is left of the old ones."""
    if new is None or new.basis != old.basis or len(new.scores) < len(old.scores):
        return False
    return sum(new.scores[: len(old.scores)]) > sum(old.scores)


def series(row: Row) -> str:
    """The folder of an input, which is the same for the checkpoints of one run."""
    return _without_step(os.path.dirname(row["path"]), row)


def _without_step(path: str, row: Row) -> str:
    """With `#` for the row's step in the last name."""
    return re.sub(rf"(?<!\d)0*{row['step']}(?!\d)(?=[^/]*$)", "#", path) if row.get("step") is not None else path


def _are_several_runs(rows: Sequence[Row]) -> bool:
    """One run may have a folder for each save. Its steps then differ, and are not in the files' names alone."""
    if (folders := len(set(map(series, rows)))) < 2:
        return False
    folder_lacks_step = (row for row in rows if series(row) == os.path.dirname(row["path"]))
    named = any(_without_step(row["path"], row) != row["path"] for row in folder_lacks_step)
    return named or folders < len(rows) or len({row.get("step") for row in rows}) < len(rows)


def _is_passed(row: Row, old: Sequence[Row], new: Sequence[Row]) -> bool:
    """Whether the window has moved on, in the run that this input came from."""
    if row.get("base"):
        return False
    old, new = _without_base(old), _without_base(new)
    if len(set(map(series, old))) > 1 and any(series(other) == series(row) for other in new):
        old, new = ([other for other in rows if series(other) == series(row)] for rows in (old, new))
    elif _are_several_runs(old):  # and this one is gone
        return False
    if not new:
        return False
    if all(other.get("step") is not None for other in (*old, *new)):
        return bool(max(other["step"] for other in new) > max(other["step"] for other in old))
    before, after = ([other["path"] for other in rows] for rows in (old, new))
    return row["path"] not in after and after[-1] not in before and series(new[-1]) == series(row)


def _without_base(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if not row.get("base")]


def _only_lost_its_oldest(old: Record, new: Record) -> bool:
    before, after = ([(row["path"], row.get("step")) for row in _without_base(r["inputs"])] for r in (old, new))
    return 0 < len(after) < len(before) and before[-len(after) :] == after


def _is_vacant(path: str) -> bool:
    """Nothing, or an empty folder. A link is something, wherever it leads."""
    return not os.path.islink(path) and (not os.path.exists(path) or (os.path.isdir(path) and not os.listdir(path)))
