"""The graph, in columns from the sources on. In a crowded column, targets that are alike share a box."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean

from ckptbuild.api.outline import Node
from ckptbuild.api.survey import Survey
from ckptbuild.cli.reply import clipped, counted
from ckptbuild.cli.report.markup import Content, Markup, drawing, tag
from ckptbuild.errors import listing

_WIDTH, _HEIGHT, _LEEWAY = 196, 46, 10
_GAP, _WIDEST_GAP, _PAGE = 48, 160, 1000
_ROWS, _COLUMNS = 12, 24


@dataclass(eq=False)
class _Box:
    column: int
    nodes: list[Node]  # none where it only keeps a way clear for an edge
    inputs: list["_Box"] = field(default_factory=list)
    y: float = 0  # of its middle

    @property
    def room(self) -> int:
        return (_HEIGHT if self.nodes else 0) + _LEEWAY


def draw(survey: Survey) -> Markup:
    states = {name: target.state for name, target in survey.targets.items()}
    columns = _columns(survey.nodes, states)
    height = max(sum(box.room for box in column) for column in columns)
    for column in columns:
        _place(column, height)
    gap = min(max((_PAGE - _WIDTH) / max(len(columns) - 1, 1) - _WIDTH, _GAP), _WIDEST_GAP)
    edges, shapes = [], []
    for box in (box for column in columns for box in column):
        x = 1 + box.column * (_WIDTH + gap)
        for other in box.inputs:
            rise = box.y - other.y
            edges.append(f"M{x - gap:.0f} {other.y:.0f}c{gap / 2:.0f} 0 {gap / 2:.0f} {rise:.0f} {gap:.0f} {rise:.0f}")
        if box.nodes:
            shapes.append(
                tag("g", _shape(box.nodes, states), transform=f"translate({x:.0f} {box.y - _HEIGHT / 2:.0f})")
            )
        else:
            edges.append(f"M{x:.0f} {box.y:.0f}h{_WIDTH}")
    width = len(columns) * (_WIDTH + gap) - gap + 2
    return drawing("graph", width, height, "Sources and targets", tag("path.edge", d="".join(edges)), shapes)


def _place(column: list[_Box], height: float) -> None:
    """Each box level with its inputs, as far as its neighbours allow."""
    for box in column:
        box.y = fmean(other.y for other in box.inputs) if box.inputs else height / 2
    column.sort(key=lambda box: box.y)
    below, top = sum(box.room for box in column), 0.0
    for _, level in groupby(column, key=lambda box: box.y):
        boxes = list(level)
        top = max(top, min(boxes[0].y - sum(box.room for box in boxes) / 2, height - below))
        for box in boxes:
            box.y, top, below = top + box.room / 2, top + box.room, below - box.room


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
        lambda node: node.name,
        lambda node: node.name.partition("@")[0],
        lambda node: frozenset(boxes.get(name) for name in node.inputs),
        lambda node: None,
    ]
    for depth, column in enumerate(columns):
        for likeness in likenesses:
            groups = defaultdict(list)
            for node in layers[depth]:
                groups[node.kind, states.get(node.name), likeness(node)].append(node)
            if len(groups) <= _ROWS:
                break
        for group in groups.values():
            earlier = dict.fromkeys(boxes[name] for node in group for name in node.inputs if depths[name] < depth)
            column.append(_Box(depth, group, [carried(box, depth - 1) for box in earlier]))
            boxes |= {node.name: column[-1] for node in group}
    return columns


def _shape(nodes: Sequence[Node], states: dict[str, str]) -> Content:
    first, names = nodes[0], [node.name for node in nodes]
    state = states.get(first.name, "")
    if len(nodes) == 1:
        title, what = first.name, listing(first.paths, 1) or first.kind
    else:
        stems = {name.partition("@")[0] for name in names}
        title, what = f"{stems.pop()}@…" if len(stems) == 1 else f"{first.name}, …", counted(len(nodes), first.kind)
    return tag(
        f"g.node.{state or 'source'}",
        tag("title", listing(names, 20)),
        tag("rect", x=4, y=4, width=_WIDTH - 8, height=_HEIGHT, rx=8) if len(nodes) > 1 else None,
        tag("rect", width=_WIDTH, height=_HEIGHT, rx=8),
        tag("text.name", clipped(title, 21), x=13, y=20),
        tag("text", clipped(what, 27), x=13, y=36),
        tag("text.status.end", state, x=_WIDTH - 12, y=36) if state else None,
    )
