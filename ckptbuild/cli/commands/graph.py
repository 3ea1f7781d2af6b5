"""`ckptbuild graph`."""

import argparse
import re
from collections.abc import Iterator, Sequence

from ckptbuild.api.outline import Node, outline
from ckptbuild.cli.commands import manifest_of
from ckptbuild.cli.reply import Reply, one_line
from ckptbuild.errors import listing

_DOT_SHAPES = {"source": "cylinder", "average": "box", "export": "note", "command": "hexagon", "evaluation": "diamond"}
_MERMAID_SHAPES = {
    "evaluation": '[/"{}"/]',
    "source": '[("{}")]',
    "average": '["{}"]',
    "export": '(["{}"])',
    "command": '{{{{"{}"}}}}',
}
_MERMAID_MARKUP = re.compile(r"[^\w ./,@=-]|(?<![^\W_])_|_(?![^\W_])")
# Icons, formulas and line breaks are found even among entities, so an invisible character goes inside each.
_MERMAID_MACRO = re.compile(r"(?<=:)(?=fa-)|(?<=\$)(?=\$)|(?<=\\)(?=n)")


def run(args: argparse.Namespace) -> Reply:
    nodes = outline(manifest_of(args), args.targets)
    text = "\n".join({"tree": _tree, "dot": _dot, "mermaid": _mermaid}[args.format](nodes))
    return Reply({"nodes": [node._asdict() for node in nodes], "text": text}, text)


def _label(node: Node) -> list[str]:
    what = f"{node.kind}: {listing(node.paths, 3)}" if node.paths else node.kind
    return [one_line(node.name), one_line(what if node.kept else f"{what}, not kept")]


def _edges(nodes: Sequence[Node]) -> list[tuple[int, int]]:
    places = {node.name: place for place, node in enumerate(nodes)}
    return [(places[name], place) for place, node in enumerate(nodes) for name in node.inputs]


def _tree(nodes: Sequence[Node]) -> Iterator[str]:
    """From each source down to what is made of it. A target with several inputs is unfolded once."""
    followers: list[list[int]] = [[] for _ in nodes]
    for start, end in _edges(nodes):
        followers[start].append(end)
    pending = [(place, "", "") for place, node in enumerate(nodes) if not node.inputs][::-1]
    drawn = set()
    while pending:
        place, branch, indent = pending.pop()
        name, what = _label(nodes[place])
        yield f"{branch}{name}  ({'see above' if place in drawn else what})"
        if place not in drawn:
            drawn.add(place)
            for index, follower in enumerate(reversed(followers[place])):
                pending.append(
                    (follower, indent + ("├── " if index else "└── "), indent + ("│   " if index else "    "))
                )
    if not nodes:
        yield "no targets"


def _dot(nodes: Sequence[Node]) -> Iterator[str]:
    yield from ("digraph ckptbuild {", "  rankdir=LR;", '  node [fontname="Helvetica"];')
    for place, node in enumerate(nodes):
        # Graphviz reads entities in plain labels too.
        label = "\\n".join(re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in _label(node))
        yield f'  n{place} [label="{label}", shape={_DOT_SHAPES[node.kind]}];'
    yield from (f"  n{start} -> n{end};" for start, end in _edges(nodes))
    yield "}"


def _mermaid(nodes: Sequence[Node]) -> Iterator[str]:
    yield "flowchart LR"
    for place, node in enumerate(nodes):
        # A label is HTML and Markdown at once, so only characters that mean nothing in either stand as they are.
        lines = (_MERMAID_MARKUP.sub(_entity, _MERMAID_MACRO.sub("\N{WORD JOINER}", line)) for line in _label(node))
        yield f"  n{place}{_MERMAID_SHAPES[node.kind].format('<br>'.join(lines))}"
    yield from (f"  n{start} --> n{end}" for start, end in _edges(nodes))


def _entity(found: re.Match[str]) -> str:
    return f"#{ord(found[0])};"
