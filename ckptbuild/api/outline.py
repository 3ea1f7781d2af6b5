"""A project's graph, from its manifest alone."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptbuild.api.redaction import Redaction
from ckptbuild.engine import graph
from ckptbuild.manifest.load import Manifest
from ckptbuild.rules.base import listed


class Node(NamedTuple):
    name: str
    kind: str  # source, average, export or command
    inputs: list[str]  # the names of other nodes
    paths: list[str]  # of a source, with `${env.NAME}` as typed


def outline(manifest: Manifest, names: Sequence[str]) -> list[Node]:
    """The targets and all that they are made from, each after its inputs."""
    nodes: dict[str, Node] = {}
    redact = Redaction(manifest.home.root, ())
    for name in graph.ordered(manifest.targets, manifest.select(names)):
        rule = manifest.targets[name]
        sources = rule.recipe.get("sources", {})
        for source, typed in sources.items():
            paths = listed(typed["path"] if isinstance(typed, dict) else typed)
            nodes[source] = Node(source, "source", [], list(map(redact, paths)))
        nodes[name] = Node(name, rule.kind, [*sources, *rule.after], [])
    return list(nodes.values())
