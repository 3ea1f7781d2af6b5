"""The checkpoints that other targets stand for: their outputs, or an evaluation's candidates with their scores."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from ckptbuild import environment, formats
from ckptbuild.engine.lock import Row
from ckptbuild.engine.target import Context, Missing
from ckptbuild.runs import series
from ckptbuild.runs.find import Finder, stamp_of
from ckptbuild.runs.member import Member, Run
from ckptbuild.runs.save import Save
from ckptbuild.runs.select import Best
from ckptbuild.runs.source import Source
from ckptbuild.runs.trainers.base import Facts

if TYPE_CHECKING:
    from ckptbuild.rules.base import Rule


class NotKept(Save):
    """An output with `keep: false` that is not on the disk. Its record is enough to show that its user is fresh."""

    __slots__ = ("target",)
    target: str

    def open(self) -> NoReturn:
        raise Missing([self.target])


def output_of(context: Context, user: str, target: str, use: series.Use) -> list[Member]:
    workspace, output = context.workspace, context.outputs[target].afresh()
    source, maker = Source([environment.expand(output.label)]), workspace.targets[target]
    if not maker.transient or output.exists():
        members = series.members(Finder(context.root, context.memo), source, use, whole=maker.writes_one_checkpoint)
        return [member._replace(origin=target) for member in members]
    row = recorded_row(context, user, target)
    save = NotKept(workspace.entry(row.get("path", output.label)), context.memo)
    suffix = max((suffix for suffix in formats.average_suffixes() if output.path.endswith(suffix)), key=len)
    save.target, save.known = target, Facts(workspace.lock.targets[target]["details"]["format"], suffix=suffix)
    return [Member(save, Run(source, "", output, target), row.get("step"), origin=target)]


def recorded_row(context: Context, user: str, target: str) -> Row:
    """What the lock says of an input that was this very output of another target."""
    records = context.workspace.lock.targets
    rows = records[user]["inputs"] if user in records else []
    return next((row for row in rows if row.get("origin") == records[target]["digest"]), {})


def ranked(rows: list[Row], best: Best) -> list[Row]:
    """Those that have the score, best first. Ties go to the later."""
    scored = [row for row in reversed(rows) if row["scores"].get(best.metric) is not None]
    return sorted(scored, key=lambda row: row["scores"][best.metric] * (1 if best.mode == "min" else -1))


def of_evaluation(context: Context, user: str, evaluation: Rule) -> Iterator[tuple[Member | None, Row]]:
    """Each row that has scores, with its checkpoint if that is still there or can be made again."""
    workspace = context.workspace
    record, found = workspace.lock.targets[evaluation.name], dict[str, dict[str, Member]]()
    for row in (row for row in record["inputs"] if "scores" in row):
        member, name, entry = None, row["candidate"], workspace.entry(row["path"])
        if name != row["path"]:
            current = name in context.outputs and workspace.lock.targets[name]["digest"] == row["digest"]
            if current and (entry.exists() or name not in workspace.final):
                *_, member = output_of(context, user, name, "ordered")
                member = member._replace(step=row.get("step"))
        elif stamp_of(entry) and evaluation.is_unchanged(context, record, row, entry):
            if row["from"] not in found:
                found[row["from"]] = {m.entry.label: m for m in evaluation.members(context, row["from"], "listed")}
            if member := found[row["from"]].get(row["path"]):
                member = member._replace(aside=False)
        yield member, row
