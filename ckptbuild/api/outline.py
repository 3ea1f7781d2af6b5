"""A project's graph, from its manifest alone."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptbuild.engine import graph
from ckptbuild.manifest.load import Manifest
from ckptbuild.rules.base import listed

_URL = re.compile(r"(\w://)(?:[^/\s]*@)?([^\s?]*)(?:\?\S*[^\s:;,])?")


class Node(NamedTuple):
    name: str
    kind: str  # source, average, export or command
    inputs: list[str]  # the names of other nodes
    paths: list[str]  # of a source, with `${env.NAME}` as typed


def shareable(root: str, text: str) -> str:
    """Without the project's folder, or the credentials in a URL."""
    return _URL.sub(r"\1\2", text.replace(root + os.sep, "") if root.strip(os.sep) else text)


def outline(manifest: Manifest, names: Sequence[str]) -> list[Node]:
    """The targets and all that they are made from, each after its inputs."""
    nodes: dict[str, Node] = {}
    for name in graph.ordered(manifest.targets, manifest.select(names)):
        rule = manifest.targets[name]
        sources = rule.recipe.get("sources", {})
        for source, typed in sources.items():
            paths = listed(typed["path"] if isinstance(typed, dict) else typed)
            nodes[source] = Node(source, "source", [], [shareable(manifest.home.root, path) for path in paths])
        nodes[name] = Node(name, rule.kind, [*sources, *rule.after], [])
    return list(nodes.values())
