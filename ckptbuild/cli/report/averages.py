"""An average's card: how far each input lies from it, and what a greedy soup tried."""

from collections.abc import Mapping, Sequence
from statistics import median

from ckptbuild.api.survey import Point, TargetState, Trial
from ckptbuild.cli.report.markup import (
    Content,
    Markup,
    bar,
    card,
    drawing,
    long_table,
    percent,
    short_names,
    table,
    tag,
)

_ROWS, _FARTHEST = 12, 5
_FAR = 2  # times the median
_WIDTH, _HEIGHT, _COLUMNS = 460, 70, 115


def draw(average: TargetState) -> Markup:
    inputs = average.inputs
    names = short_names([point.path for point in inputs])
    distances = [point.distance for point in inputs if point.distance is not None]
    limit = _FAR * median(distances) if len(distances) > 2 else float("inf")
    largest = max(distances, default=0) or 1
    notes, overview = [], None
    if len(inputs) > _ROWS and distances:
        overview = _overview(inputs, largest, limit)
        absent = f"; {len(inputs) - len(distances):,} could not be measured" * (len(distances) < len(inputs))
        notes.append(f"The farthest of {len(inputs):,}, whose median is {percent(median(distances))}{absent}.")
        inputs = sorted(inputs, key=lambda point: -1 if point.distance is None else point.distance)[
            : -_FARTHEST - 1 : -1
        ]
    elif len(inputs) > _ROWS:
        notes.append(f"The newest of {len(inputs):,}.")
        inputs = inputs[-_FARTHEST:]
    if far := sum(distance > limit for distance in distances):
        notes.append(f"{far:,} {'is' if far == 1 else 'are'} over twice as far as the median.")
    if average.unmeasured:
        notes.append(f"Not measured: {average.unmeasured}.")
    elif average.state != "fresh":
        notes.append("This is its last build, against the inputs as they are now.")
    rows = (_row(point, names, largest, limit) for point in inputs)
    measured = [overview, table(["input", "weight.number", "distance.number", ""], rows)]
    measured.append(tag("p.note", " ".join(notes)) if notes else None)
    if average.trials:
        return card(
            average.name, average.summary, tag("div.soup", tag("div", measured), _trials(average.trials, names))
        )
    return card(average.name, average.summary, measured)


def _row(point: Point, names: Mapping[str, str], largest: float, limit: float) -> Markup:
    kind = "far" if (point.distance or 0) > limit else ""
    if point.distance is None:
        cells: Content = tag("td.dim.absence", point.absence, colspan="2")
    else:
        cells = [tag("td.number", percent(point.distance)), bar(point.distance / largest, kind)]
    weight = "" if point.weight is None else percent(point.weight)
    return tag(f"tr.{kind}", tag("td.path", names[point.path], title=point.path), tag("td.number", weight), cells)


def _overview(inputs: Sequence[Point], largest: float, limit: float) -> Markup:
    """Every input, oldest first. Where several share a column it shows the farthest."""
    count = min(len(inputs), _COLUMNS)
    width, columns = _WIDTH / count, []
    for column in range(count):
        sharing = inputs[column * len(inputs) // count : (column + 1) * len(inputs) // count]
        point = max(sharing, key=lambda point: point.distance or 0)
        if point.distance is not None:
            tall, title = max(_HEIGHT * point.distance / largest, 1), f"{point.path}: {percent(point.distance)}"
            shape = "rect.far" if point.distance > limit else "rect"
            columns.append(
                tag(shape, tag("title", title), x=column * width, y=_HEIGHT - tall, width=width - 1, height=tall)
            )
    return drawing("overview", _WIDTH, _HEIGHT, "The distance of every input, oldest first", columns)


def _trials(trials: Sequence[Trial], names: Mapping[str, str]) -> Content:
    """The soup as it grew, and then the scores that decided the order."""
    alone = {trial.inputs[0]: trial for trial in trials if len(trial.inputs) == 1}
    soup: set[str] = set()
    rows = []
    for trial in (trial for trial in trials if trial.kept or len(trial.inputs) > 1):
        added = next((path for path in trial.inputs if path not in soup), trial.inputs[-1])
        verdict = "dropped" if not trial.kept else "kept" if soup else "start"
        rows.append(_trial(names.get(added, added), [alone.get(added, trial).score, trial.score], verdict))
        soup |= set(trial.inputs) if trial.kept else set()
    rows += (_trial(names.get(path, path), [None, None], "no score") for path in alone if alone[path].score is None)
    return tag("div.trials", long_table(["tried, best first", "alone.number", "in the soup.number", ""], rows, _ROWS))


def _trial(name: str, scores: Sequence[float | None], verdict: str) -> Markup:
    cells = (tag("td.number", "" if score is None else f"{score:.6g}") for score in scores)
    return tag("tr", tag("td.path", name), cells, tag("td.kept" if verdict in ("start", "kept") else "td.dim", verdict))
