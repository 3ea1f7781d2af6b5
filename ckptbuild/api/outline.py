"""A project's graph, from its manifest alone."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptbuild.engine import graph
from ckptbuild.manifest.load import Manifest
from ckptbuild.rules.base import Rule, listed
from ckptbuild.runs.source import Source

_URL = re.compile(r"(\w://)(?:[^/\s]*@)?([^\s?]*)(?:\?\S*[^\s:;,])?")


class Node(NamedTuple):
    name: str
    kind: str  # source, average, evaluation, export or command
    inputs: list[str]  # the names of other nodes
    paths: list[str]  # of a source, with `${env.NAME}` as typed. A path in place of a source has only its name
    kept: bool = True


def shareable(root: str, text: str) -> str:
    """Without the project's folder, or the credentials in a URL."""
    return _URL.sub(r"\1\2", text.replace(root + os.sep, "") if root.strip(os.sep) else text)


def sources_of(rule: Rule) -> dict[str, str]:
    """For each source or path that a target reads: its node's name, and the name that the target knows it by."""
    found = {name: name for name in rule.recipe.get("sources", {})}
    for key, value in rule.options.given.items():
        if rule.fields[key].names_checkpoints:
            for real, typed in zip(listed(value), listed(rule.recipe[key]), strict=True):
                if real not in found and isinstance(rule.names.get(real), Source):
                    found[shareable(rule.root, typed)] = real
    return found


def outline(manifest: Manifest, names: Sequence[str]) -> list[Node]:
    """The targets and all that they are made from, each after its inputs."""
    nodes: dict[str, Node] = {}
    for name in graph.ordered(manifest.targets, manifest.select(names)):
        rule = manifest.targets[name]
        sources = sources_of(rule)
        for source in sources:
            typed = rule.recipe.get("sources", {}).get(source)
            paths = listed(typed["path"] if isinstance(typed, dict) else typed)
            nodes[source] = Node(source, "source", [], [shareable(manifest.home.root, path) for path in paths])
        nodes[name] = Node(name, rule.kind, [*sources, *rule.after], [], not rule.transient)
    return list(nodes.values())
