"""An evaluation's candidates as the lock has them, for the report."""

from collections.abc import Callable
from typing import NamedTuple

from ckptbuild.engine.lock import Row
from ckptbuild.engine.workspace import Workspace
from ckptbuild.rules.evaluation import Evaluation, line_of
from ckptbuild.runs.find import stamp_of
from ckptbuild.runs.select import usual_mode


class Candidate(NamedTuple):
    name: str
    source: str  # the entry of `from` that gave it
    line: str  # the same for those that follow each other from step to step
    step: int | None
    scores: dict[str, float | None]
    is_plain: bool  # a source's checkpoint, and no target
    is_deleted: bool
    chosen_by: list[str]


class Ranking(NamedTuple):
    name: str
    metric: str
    mode: str
    is_certain: bool  # a target chooses by this order, or the metric's name implies it
    candidates: list[Candidate]  # best first
    unscored: list[str]


def ranking(workspace: Workspace, rule: Evaluation, redact: Callable[[str], str]) -> Ranking | None:
    records = workspace.lock.targets
    if rule.name not in records or not (rows := rule.in_order(records[rule.name])):
        return None
    best, chosen = rule.criterion(rows), dict[object, list[str]]()
    for name, target in workspace.targets.items():
        for row in records[name]["inputs"] if name in records and rule.name in target.after else ():
            if "judge" in row and not row.get("unused"):
                chosen.setdefault((row["path"], row.get("step")), []).append(name)

    def candidate(row: Row) -> Candidate:
        name, is_plain = row["candidate"], row["candidate"] == row["path"]
        return Candidate(
            redact(name),
            redact(row["from"]),
            line_of(row),
            row.get("step"),
            {redact(metric): score for metric, score in row["scores"].items()},
            is_plain,
            is_plain and stamp_of(workspace.entry(row["path"])) is None,
            chosen.get((row["path"], row.get("step")), []),
        )

    unscored = [redact(row["candidate"]) for row in records[rule.name]["inputs"] if "scores" not in row]
    certain = bool(rule.choices or usual_mode(best.metric))
    return Ranking(rule.name, redact(best.metric), best.mode, certain, list(map(candidate, rows)), unscored)
