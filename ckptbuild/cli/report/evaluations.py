"""An evaluation's card: its winner, the averages' scores over the checkpoints', and the ranking."""

from collections import Counter
from collections.abc import Iterator, Mapping

from ckptbuild.api.rankings import Candidate, Ranking
from ckptbuild.cli.reply import counted
from ckptbuild.cli.report.axes import PLOT, scale, score_axis, ticks
from ckptbuild.cli.report.markup import Content, Markup, card, long_table, tag
from ckptbuild.errors import listing

_ROWS, _COLOURS, _AXIS = 8, 5, 24
_DOTS = 120  # on one line; more would hide it


def draw(ranking: Ranking) -> Markup:
    candidates = ranking.candidates
    sources = sorted({one.source for one in candidates if not one.is_plain})
    colours = {source: f"colour{place % _COLOURS}" for place, source in enumerate(sources)}
    direction = "lowest" if ranking.mode == "min" else "highest"
    return card(
        ranking.name,
        f"{counted(len(candidates), 'candidate')} · {direction} {ranking.metric} first",
        _verdict(ranking),
        _chart(ranking, colours),
        tag("div.ranking", _table(ranking)),
        tag("p.note", f"Not scored: {listing(ranking.unscored)}.") if ranking.unscored else None,
    )


def _number(score: float | None) -> str:
    return "–" if score is None else f"{score:.6g}"  # noqa: RUF001


def _verdict(ranking: Ranking) -> Content:
    """The winner, beside the best of the other kind."""
    metric = ranking.metric
    if not (scored := [one for one in ranking.candidates if one.scores.get(metric) is not None]):
        return tag("p.verdict", f"No candidate has a score for {metric}.")
    if not ranking.is_certain:
        return tag("p", f"Nothing says whether a low or a high {metric} is better; choose a winner with 'best'.")
    first = scored[0]
    parts = [tag("b", first.name), f" is best, with {metric} {_number(first.scores[metric])}."]
    if other := next((one for one in scored if one.is_plain != first.is_plain), None):
        kind = "plain checkpoint" if other.is_plain else "of the targets"
        parts.append(f" The best {kind}, {other.name}, has {_number(other.scores[metric])}.")
    return tag("p.verdict", parts)


def _chart(ranking: Ranking, colours: Mapping[str, str]) -> Content:
    """Its places across are in percent, so that it fits a page of any width and its text keeps its size."""
    points = [
        (one.step, score, one)
        for one in ranking.candidates
        if one.step is not None and (score := one.scores.get(ranking.metric)) is not None
    ]
    steps, scores = [step for step, _, _ in points], [score for _, score, _ in points]
    if len(set(steps)) < 2:
        return None
    across, (height, levels) = scale(steps, 3, 97), score_axis(min(scores), max(scores), steep=4)
    lines: dict[tuple[str, str, str], list[tuple[float, float, Candidate]]] = {}
    for step, score, one in sorted(points, key=lambda point: (not point[2].is_plain, point[0])):
        key = "plain" if one.is_plain else colours[one.source], one.source, one.line
        lines.setdefault(key, []).append((across(step), height(score), one))

    def marks() -> Iterator[Content]:
        for (colour, _, _), line in lines.items():
            path = tag("polyline", points=" ".join(f"{x:.2f},{y:.1f}" for x, y, _ in line))
            stretched = tag("svg", path, viewBox=f"0 0 100 {PLOT}", height=PLOT, preserveAspectRatio="none")
            is_curve = max(Counter(x for x, _, _ in line).values()) == 1
            dots = (_dot(x, y, one, ranking) for x, y, one in line if len(line) <= _DOTS or not is_curve)
            yield tag(f"g.series.{colour}", stretched if is_curve else None, dots)

    step, score, first = points[0]
    picture = tag(
        "svg.scores",
        (tag("line.grid", x1=0, x2="100%", y1=height(level), y2=height(level)) for level in levels),
        (tag("text.end", f"{level:.6g}", x=-6, y=height(level) + 4) for level in levels),
        (
            tag("text.middle", f"{tick:,.0f}", x=f"{across(tick):.2f}%", y=PLOT + 16)
            for tick in ticks(min(steps), max(steps), 5)
            if tick == int(tick)
        ),
        tag("text.end", "step", x=-18, y=PLOT + 16),
        marks(),
        tag("circle.winner", cx=f"{across(step):.2f}%", cy=height(score), r=7.5)
        if first is ranking.candidates[0] and ranking.is_certain
        else None,
        height=PLOT + _AXIS,
        role="group",
        aria_label=f"{ranking.metric} by step",
    )
    keys = [tag(f"span.{colour}", source) for colour, source in dict.fromkeys(key[:2] for key in lines)]
    keys += [tag("span.plain.gone", "deleted")] * any(one.is_deleted for _, _, one in points)
    return [tag("p.legend", keys), picture]


def _dot(x: float, y: float, one: Candidate, ranking: Ranking) -> Markup:
    title = tag("title", f"{one.name} at step {one.step:,}: {ranking.metric} {_number(one.scores[ranking.metric])}")
    return tag("circle.gone" if one.is_deleted else "circle", title, cx=f"{x:.2f}%", cy=y, r=3)


def _table(ranking: Ranking) -> Content:
    metrics = list(dict.fromkeys([ranking.metric, *(name for one in ranking.candidates for name in one.scores)]))
    rows = [
        tag(
            "tr",
            tag("td.number.dim", f"{place:,}"),
            tag(
                "td",
                tag("span.path", one.name),
                tag("small", " deleted") if one.is_deleted else None,
                tag("small.kept", f" chosen by {listing(one.chosen_by, 3)}") if one.chosen_by else None,
            ),
            (tag("td.number", _number(one.scores.get(metric))) for metric in metrics),
            tag("td.number.dim", "" if one.step is None else f"{one.step:,}"),
        )
        for place, one in enumerate(ranking.candidates, 1)
    ]
    headings = [".number", "candidate", *(f"{metric}.number" for metric in metrics), "step.number"]
    return long_table(headings, rows, _ROWS)
