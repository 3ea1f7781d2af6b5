"""What there is to know about a project, for its report. It builds nothing, and draws nothing."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptbuild.api import builds, scoring
from ckptbuild.api.gauge import Gauge
from ckptbuild.api.outline import Node, outline, shareable, sources_of
from ckptbuild.api.rankings import Ranking, ranking
from ckptbuild.engine import staleness
from ckptbuild.engine.outcome import Listener, Outcome
from ckptbuild.engine.target import Settings
from ckptbuild.engine.workspace import Workspace
from ckptbuild.errors import Error
from ckptbuild.formats.description import Weights
from ckptbuild.manifest.load import Manifest
from ckptbuild.rules.base import Rule
from ckptbuild.rules.evaluation import Evaluation
from ckptbuild.rules.options import StreamingOptions
from ckptbuild.runs import scores, series
from ckptbuild.runs.find import Finder
from ckptbuild.runs.member import Member
from ckptbuild.runs.save import Save
from ckptbuild.runs.source import Source
from ckptbuild.storage.entries import Entry

# Measuring reads checkpoints, so only this many are looked at closely.
MOST_AVERAGES = 24
MOST_CURVES = 12


@dataclass
class Point:
    """A checkpoint, in a source or as a target's input."""

    path: str
    step: int | None
    score: float | None = None
    weight: float | None = None
    distance: float | None = None  # from the average, as a share of the average's norm
    absence: str = ""  # why it could not be read


class Trial(NamedTuple):
    inputs: list[str]
    score: float | None
    kept: bool


@dataclass
class TargetState:
    """A target's state, and what the lock says of its output. One that was never built has its plan instead."""

    name: str
    state: str
    summary: str
    output: str
    size: int | None
    messages: list[str]
    inputs: list[Point]
    trials: list[Trial]
    quantization: tuple[float, str] | None  # the worst error, and its tensor
    prediction_error: float | None
    is_absent: bool  # it is not kept, and not on the disk now
    unmeasured: str = ""  # why no input has a distance


@dataclass
class Curve:
    source: str
    metric: str
    basis: str  # what its steps count
    points: list[Point]  # also those that were chosen and are gone
    choices: dict[str, dict[int, float | None]]  # each target's weights, by point


class Survey(NamedTuple):
    title: str
    nodes: list[Node]
    targets: dict[str, TargetState]
    curves: list[Curve]
    averages: list[TargetState]  # those that were looked at closely
    rankings: list[Ranking]


def survey(manifest: Manifest, names: Sequence[str]) -> Survey:
    """Its text is fit to publish."""
    surveyor = _Surveyor(manifest)
    outcomes = builds.run(manifest, names, Settings(dry_run=True), Listener())
    targets = {outcome.name: surveyor.standing(outcome) for outcome in outcomes}
    nodes = outline(manifest, names)
    sources = [node.name for node in nodes if node.kind == "source"][:MOST_CURVES]
    curves = [curve for source in sources for curve in surveyor.curves(source, targets)]
    built = (name for name in targets if name in surveyor.workspace.lock.targets and not targets[name].is_absent)
    rules = _without_earlier_windows(manifest.targets[name] for name in built)
    averages = [rule.name for rule in rules if rule.kind == "average" and len(targets[rule.name].inputs) > 1]
    averages = sorted(fairly(averages)[:MOST_AVERAGES], key=averages.index)
    for name in averages:
        surveyor.measure(targets[name])
    for points in (*(target.inputs for target in targets.values()), *(curve.points for curve in curves)):
        for point in points:  # last, since the paths were needed to find the files
            point.path = surveyor.redact(point.path)
    title = surveyor.workspace.masked(os.path.basename(manifest.home.root))
    evaluations = (rule for name in targets if isinstance(rule := manifest.targets[name], Evaluation))
    rankings = filter(None, (ranking(surveyor.workspace, rule, surveyor.redact) for rule in evaluations))
    return Survey(title, nodes, targets, curves, [targets[name] for name in averages], list(rankings))


def _without_earlier_windows(rules: Iterable[Rule]) -> list[Rule]:
    """The newest window of a sliding target stands for them all."""
    newest = {rule.name.rstrip("0123456789") if "sliding" in rule.recipe else rule.name: rule for rule in rules}
    return list(newest.values())


def fairly(names: Sequence[str]) -> list[str]:
    """In an order whose start is a fair sample: no matrix has a second target before each has its first."""
    seen: Counter[str] = Counter()

    def turn(name: str) -> int:
        seen[stem := name.partition("@")[0]] += 1
        return seen[stem]

    return sorted(names, key=turn)


def _metric(rule: Rule) -> str:
    return best.metric if (best := rule.options.view(StreamingOptions).best) else ""


def _from(rule: Rule) -> Sequence[str]:
    return rule.options.view(StreamingOptions).from_


class _Surveyor:
    def __init__(self, manifest: Manifest) -> None:
        self.rules = manifest.targets
        self.workspace = Workspace(manifest)
        self.found: dict[str, dict[str, Member]] = {}

    def redact(self, text: str) -> str:
        return shareable(self.workspace.root, text)

    def standing(self, outcome: Outcome) -> TargetState:
        redact = self.redact
        record = self.workspace.lock.targets.get(outcome.name)
        rows = outcome.inputs
        if record and (outcome.state != "fresh" or "trials" in outcome.details):
            rows = record["inputs"]
        details: dict[str, Any] = record.get("details", {}) if record else {}
        worst = details.get("quantization")
        transient = self.rules[outcome.name].transient
        is_absent = bool(transient and record and not self.workspace.entry(record["output"]).exists())
        return TargetState(
            outcome.name,
            outcome.state,
            redact(record["summary"] if record else outcome.summary),
            redact(record["output"] if record else outcome.output or ""),
            record["size"] if record and not is_absent else None,
            [redact(text) for text in (outcome.error, *outcome.reasons, *outcome.notices) if text],
            [Point(row["path"], row.get("step"), row.get("score"), row.get("weight")) for row in rows],
            [Trial([redact(path) for path in t["inputs"]], t["score"], t["kept"]) for t in details.get("trials", [])],
            (worst["worst_error"], redact(worst["tensor"])) if worst else None,
            details.get("prediction_error"),
            is_absent,
        )

    def members(self, rule: Rule, name: str) -> dict[str, Member]:
        """A source's checkpoints by path. The state of its targets already says why there are none."""
        if name not in self.found:
            self.found[name], workspace = {}, self.workspace
            if isinstance(source := rule.names[name], Source):
                with suppress(Error, OSError):
                    finder = Finder(workspace.root, workspace.memo, workspace.is_derived)
                    self.found[name] = {m.entry.label: m for m in series.members(finder, source, "listed")}
        return self.found[name]

    def curves(self, source: str, targets: dict[str, TargetState]) -> Iterator[Curve]:
        """One for each metric that a target selects by. The other targets join the first."""
        users: dict[str, list[Rule]] = {}
        rules = [self.rules[name] for name in targets if self.rules[name].kind != "evaluation"]
        rules = _without_earlier_windows(rule for rule in rules if sources_of(rule).get(source) in _from(rule))
        first = next(filter(None, map(_metric, rules)), "")
        for rule in rules:
            users.setdefault(_metric(rule) or first, []).append(rule)
        for metric, group in users.items():
            curve = self.curve(source, metric, {rule: targets[rule.name].inputs for rule in group})
            if len(curve.points) > 1:
                yield curve

    def curve(self, source: str, metric: str, taken: dict[Rule, list[Point]]) -> Curve:
        members = self.members(user := next(iter(taken)), sources_of(user)[source])
        metric, values = self.scores([member for member in members.values() if not member.save.fault()], metric)
        points = {path: Point(path, member.step, values.get(member.save)) for path, member in members.items()}
        for rule, inputs in taken.items():
            if len(_from(rule)) == 1:  # so what is not found was this source's
                for point in (point for point in inputs if point.path not in members):
                    gone = points.setdefault(point.path, Point(point.path, point.step, absence="gone"))
                    gone.score = point.score if _metric(rule) else gone.score
        line = list(points.values())
        if all(point.step is not None for point in line):
            line.sort(key=lambda point: point.step or 0)
        places = {point.path: place for place, point in enumerate(line)}
        choices = {
            rule.name: weights
            for rule, inputs in taken.items()
            if (weights := {places[p.path]: p.weight for p in inputs if p.path in places and p.weight != 0})
        }
        basis = next((member.run.clock for member in members.values()), "")
        return Curve(source, self.workspace.masked(metric), basis, line, choices)

    def scores(self, members: list[Member], metric: str) -> tuple[str, dict[Save, float]]:
        """By a metric, or with none by the likeliest that the run has."""
        root = self.workspace.root
        with suppress(Error, OSError):  # a metrics file that lacks it
            if members and metric:
                return metric, scores.measure(root, members, metric).values
            for score in scoring.find(root, members):
                return score.name, score.values
        return metric, {}

    def measure(self, standing: TargetState) -> None:
        """Give an average's inputs their distances."""
        rule, workspace = self.rules[standing.name], self.workspace
        record = workspace.lock.targets[rule.name]
        sources = [self.members(rule, name) for name in _from(rule)]

        def locate(point: Point) -> tuple[Entry, list[str]]:
            member = next((found[point.path] for found in sources if point.path in found), None)
            keys = list(rule.options.view(Weights).key) or (list(member.source.key) if member else [])
            return workspace.entry(point.path), keys

        try:
            if reasons := staleness.of_output(workspace, record):
                standing.unmeasured = reasons[0]
            else:
                output = Source([workspace.entry(record["output"]).path])  # TensorFlow's is a folder around a prefix
                found = series.members(Finder(workspace.root, workspace.memo), output, "listed", whole=True)
                gauge = Gauge(rule, found[-1].entry, locate(standing.inputs[-1])[1])
                for point in standing.inputs:
                    point.distance, point.absence = gauge.distance(*locate(point))
        except (Error, OSError) as error:
            standing.unmeasured = self.redact(workspace.masked(str(error)))
