"""The graph, in columns from the sources on. A sweep is one box, and so are targets alike in a crowded column."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean

from ckptbuild.api.outline import Node
from ckptbuild.api.survey import Survey
from ckptbuild.cli.reply import URGENCY, clipped, counted
from ckptbuild.cli.report.markup import Content, Markup, drawing, tag
from ckptbuild.errors import listing

_WIDTH, _HEIGHT, _LEEWAY = 196, 46, 10
_GAP, _WIDEST_GAP, _DOWN_GAP = 48, 160, 28
_PAGE, _PHONE = 1000, 330  # the widths to fit
_ROWS, _COLUMNS = 12, 24


@dataclass(eq=False)
class _Box:
    column: int
    nodes: list[Node]  # none where it only keeps a way clear for an edge
    inputs: list[_Box] = field(default_factory=list)
    place: float = 0  # of its middle, along its column

    def room(self, size: int) -> int:
        return (size if self.nodes else 0) + _LEEWAY


def draw(survey: Survey) -> Content:
    """From left to right where that fits, and else downward if that is narrower."""
    states = {name: target.state for name, target in survey.targets.items()}
    columns = _columns(survey.nodes, states)
    across = len(columns) * (_WIDTH + _GAP) - _GAP
    narrower = max(sum(box.room(_WIDTH) for box in column) for column in columns) < across
    wide, narrow = (narrower and across > 1.2 * room for room in (_PAGE, _PHONE))
    if wide == narrow:
        return _picture(columns, states, "", down=wide)
    return [_picture(columns, states, "wide", down=wide), _picture(columns, states, "narrow", down=narrow)]


def _picture(columns: list[list[_Box]], states: dict[str, str], kind: str, *, down: bool) -> Markup:
    depth, size = (_HEIGHT, _WIDTH) if down else (_WIDTH, _HEIGHT)

    def pair(onward: float, along: float) -> str:
        return f"{along:.0f} {onward:.0f}" if down else f"{onward:.0f} {along:.0f}"

    length = max(sum(box.room(size) for box in column) for column in columns)
    for column in columns:
        _place(column, length, size)
    gap = _DOWN_GAP if down else min(max((_PAGE - _WIDTH) / max(len(columns) - 1, 1) - _WIDTH, _GAP), _WIDEST_GAP)
    edges, shapes = [], []
    for box in (box for column in columns for box in column):
        start = 1 + box.column * (depth + gap)
        for other in box.inputs:
            rise = box.place - other.place
            edges.append(
                f"M{pair(start - gap, other.place)}c{pair(gap / 2, 0)} {pair(gap / 2, rise)} {pair(gap, rise)}"
            )
        if box.nodes:
            corner = pair(start, box.place - size / 2)
            shapes.append(tag("g", _shape(box.nodes, states), transform=f"translate({corner})"))
        else:
            edges.append(f"M{pair(start, box.place)}l{pair(depth, 0)}")
    extent = len(columns) * (depth + gap) - gap + 6
    width, height = (length, extent) if down else (extent, length)
    return drawing(f"graph.{kind}", width, height, "Sources and targets", tag("path.edge", d="".join(edges)), shapes)


def _place(column: list[_Box], length: float, size: int) -> None:
    """Each box level with its inputs, as far as its neighbours allow."""
    for box in column:
        box.place = fmean(other.place for other in box.inputs) if box.inputs else length / 2
    column.sort(key=lambda box: box.place)
    below, top = sum(box.room(size) for box in column), 0.0
    for _, level in groupby(column, key=lambda box: box.place):
        boxes = list(level)
        top = max(top, min(boxes[0].place - sum(box.room(size) for box in boxes) / 2, length - below))
        for box in boxes:
            room = box.room(size)
            box.place, top, below = top + room / 2, top + room, below - room


def _sweep(node: Node) -> str:
    return node.name if node.kind == "source" else node.name.partition("@")[0]


def _columns(nodes: Sequence[Node], states: dict[str, str]) -> list[list[_Box]]:
    depths: dict[str, int] = {}
    layers = defaultdict(list)
    for node in nodes:
        depths[node.name] = min(max((depths[name] + 1 for name in node.inputs), default=0), _COLUMNS - 1)
        layers[depths[node.name]].append(node)
    columns: list[list[_Box]] = [[] for _ in layers]
    boxes: dict[str, _Box] = {}
    onward: dict[_Box, _Box] = {}

    def carried(box: _Box, column: int) -> _Box:
        """The box, or the end of its edge in a later column."""
        while box.column < column:
            if box not in onward:
                onward[box] = _Box(box.column + 1, [], [box])
                columns[box.column + 1].append(onward[box])
            box = onward[box]
        return box

    likenesses: list[Callable[[Node], Hashable]] = [
        _sweep,
        lambda node: (states.get(node.name), frozenset(boxes.get(name) for name in node.inputs)),
        lambda node: states.get(node.name),
    ]
    for depth, column in enumerate(columns):
        for likeness in likenesses:
            groups = defaultdict(list)
            for node in layers[depth]:
                groups[node.kind, likeness(node)].append(node)
            if len(groups) <= _ROWS:
                break
        for group in groups.values():
            earlier = dict.fromkeys(boxes[name] for node in group for name in node.inputs if depths[name] < depth)
            column.append(_Box(depth, group, [carried(box, depth - 1) for box in earlier]))
            boxes |= {node.name: column[-1] for node in group}
    return columns


def _shape(nodes: Sequence[Node], states: dict[str, str]) -> Content:
    first, names = nodes[0], [node.name for node in nodes]
    counts = Counter(states.get(name, "") for name in names)
    state = next((state for state in URGENCY if counts[state]), "")
    status = state if len(counts) == 1 else f"{counts[state]:,} {state}"
    if len(nodes) == 1:
        title, what = first.name, listing(first.paths, 1) or first.kind
    else:
        stems = set(map(_sweep, nodes))
        title, what = f"{stems.pop()}@…" if len(stems) == 1 else f"{first.name}, …", counted(len(nodes), first.kind)
    return tag(
        f"g.node.{state or 'source'}.{'' if first.kept else 'transient'}",
        tag("title", listing(names, 20), None if first.kept else " (not kept)"),
        tag("rect", x=4, y=4, width=_WIDTH - 8, height=_HEIGHT, rx=8) if len(nodes) > 1 else None,
        tag("rect", width=_WIDTH, height=_HEIGHT, rx=8),
        tag("text.name", clipped(title, 21), x=13, y=20),
        tag("text", clipped(what, 27), x=13, y=36),
        tag("text.status.end", status, x=_WIDTH - 12, y=36) if state else None,
    )
