"""A source's metric over its checkpoints, and below it a lane of weights for each target."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from ckptbuild.api.survey import Curve, Point, fairly
from ckptbuild.cli.reply import clipped, counted
from ckptbuild.cli.report.axes import PLOT, scale, score_axis, ticks
from ckptbuild.cli.report.markup import Content, Markup, card, drawing, percent, short_names, tag

_WIDTH, _LEFT, _RIGHT = 1000, 130, 972
_LANE, _BAR, _AXIS = 40, 20, 28
_LANES = 8
_DOTS = 120  # more would hide the line
_LABEL = 36  # the room that a weight's label needs


def draw(curve: Curve) -> Markup:
    points, steps = curve.points, [point.step for point in curve.points if point.step is not None]
    by_step = len(set(steps)) == len(points)
    place = scale(steps if by_step else range(len(points)), _LEFT + 20, _RIGHT)
    xs = [place(position) for position in (steps if by_step else range(len(points)))]
    lanes = sorted(fairly(list(curve.choices))[:_LANES], key=list(curve.choices).index)
    scored = any(point.score is not None for point in points)
    top = PLOT if scored else 0
    bottom = top + _LANE * len(lanes)
    if by_step:
        marks = [(place(step), f"{step:,.0f}") for step in ticks(steps[0], steps[-1], 8) if step == int(step)]
    else:
        names, stride = short_names([point.path for point in points]), math.ceil(len(points) / 7)
        marks = [(x, clipped(names[point.path], 16)) for x, point in zip(xs, points, strict=True)][::stride]
    unit = (curve.basis or "step") if by_step else "checkpoint"
    gone = sum(bool(point.absence) for point in points)
    facts = [f"{curve.metric} by {unit}" if scored else f"no scores for {curve.metric}" if curve.metric else ""]
    facts += [counted(len(points) - gone, "checkpoint"), f"{gone:,} more that are gone" if gone else ""]
    picture = drawing(
        "chart",
        _WIDTH,
        bottom + _AXIS,
        f"The checkpoints of {curve.source}",
        _plot(curve, xs, {index for name in lanes for index in curve.choices[name]}) if scored else None,
        (_lane(name, curve.choices[name], points, xs, top + _LANE * (row + 1)) for row, name in enumerate(lanes)),
        (
            tag("text.middle" if x < _RIGHT - 30 or by_step else "text.end", text, x=x, y=bottom + 20)
            for x, text in marks
        ),
        tag("text", unit, x=0, y=bottom + 20),
    )
    more = len(curve.choices) - len(lanes)
    note = tag("p.note", f"Not drawn: {counted(more, 'more target')}.") if more else None
    return card(curve.source, " · ".join(filter(None, facts)), tag("div.scroll", picture), note)


def _plot(curve: Curve, xs: Sequence[float], chosen: set[int]) -> Iterator[Content]:
    scores = {index: point.score for index, point in enumerate(curve.points) if point.score is not None}
    height, marks = score_axis(min(scores.values()), max(scores.values()))
    for tick in marks:
        yield tag("path.grid", d=f"M{_LEFT} {height(tick):.1f}H{_WIDTH}")
        yield tag("text.end", f"{tick:.6g}", x=_LEFT - 10, y=height(tick) + 4)
    marked = [index for index in scores if index in chosen]
    if len(marked) <= _DOTS:
        yield tag("path.drop", d="".join(f"M{xs[i]:.1f} {height(scores[i]):.1f}V{PLOT}" for i in marked))
    yield tag("polyline.curve", points=" ".join(f"{xs[i]:.1f},{height(score):.1f}" for i, score in scores.items()))
    for index in sorted(scores if len(scores) <= _DOTS else marked * (len(marked) <= _DOTS), key=chosen.__contains__):
        point, kind = curve.points[index], "chosen" if index in chosen else ""
        title = tag("title", f"{point.path}: {curve.metric} {scores[index]:.6g}")
        yield tag(
            f"circle.{kind}.{point.absence}", title, cx=xs[index], cy=height(scores[index]), r=4.5 if kind else 2.5
        )


def _lane(
    name: str, weights: Mapping[int, float | None], points: Sequence[Point], xs: Sequence[float], base: float
) -> Markup:
    heaviest = max(abs(weight or 0) for weight in weights.values()) or 1
    width = min(max((_RIGHT - _LEFT) / len(xs) * 0.6, 1.5), 12)
    places = sorted(xs[index] for index in weights)
    roomy = all(second - first >= _LABEL for first, second in pairwise(places))
    marks: dict[int, Content] = {}  # one bar to a pixel: the heaviest
    for index, weight in sorted(weights.items(), key=lambda pair: abs(pair[1] or 0)):
        point, label = points[index], "?" if weight is None else percent(weight)
        tall = max(_BAR * abs(weight or 0) / heaviest, 1)
        kind = "negative" if (weight or 0) < 0 else point.absence
        title = tag("title", f"{point.path}: {label}")
        marks[round(xs[index])] = [
            tag(f"rect.{kind}", title, x=xs[index] - width / 2, y=base - tall, width=width, height=tall, rx=1.5),
            tag("text.middle.weight", label, x=xs[index], y=base - tall - 4) if roomy else None,
        ]
    return tag(
        "g.lane",
        tag("text.name", tag("title", name), clipped(name, 16), x=0, y=base - 4),
        tag("path.grid", d=f"M{_LEFT} {base + 0.5}H{_WIDTH}"),
        marks.values(),
        None if roomy else _range_label(weights, places, base),
    )


def _range_label(weights: Mapping[int, float | None], places: Sequence[float], base: float) -> Content:
    """For bars too close to have a label each."""
    known = [weight for weight in weights.values() if weight is not None]
    if not known:
        return None
    low, high = percent(min(known)), percent(max(known))
    text = f"{len(known):,} at {low}" + (" each" if low == high else f" to {high}")
    if places[-1] > _WIDTH / 2:
        return tag("text.end.weight", text, x=places[-1] + 6, y=base - _BAR - 4)
    return tag("text.weight", text, x=places[0] - 6, y=base - _BAR - 4)
