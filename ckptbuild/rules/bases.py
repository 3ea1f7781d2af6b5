"""The one checkpoint that `base` names. It comes first among a target's inputs, and its row is marked `base`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptbuild.adapters.named_base import base_named_by
from ckptbuild.engine.target import Context
from ckptbuild.errors import Error, NoCheckpoints, TooFew, listing
from ckptbuild.runs import series
from ckptbuild.runs.find import Finder
from ckptbuild.runs.member import Member
from ckptbuild.runs.source import Source
from ckptbuild.storage.entries import Entry, is_url
from ckptbuild.storage.prefixes import is_within

if TYPE_CHECKING:
    from ckptbuild.rules.streaming import Streaming


def find(rule: Streaming, context: Context, members: Sequence[Member]) -> list[Member]:
    """The base of these inputs, or nothing where the rule has none."""
    if not (name := rule.options.base):
        return []
    try:
        if name in rule.names:
            found = rule.members(context, name, "combined")
        else:
            source = Source([path := _named_by_adapters(rule.root, context, members)])
            _refuse_output(rule, context, path)
            found = series.members(Finder(rule.root, context.memo), source, "combined")
    except TooFew as error:
        raise NoCheckpoints(f"'base': {error.problem}", error.remedy) from None
    if len(found) > 1:
        those = listing((member.entry.label for member in found), 3)
        raise Error(f"'base' takes one checkpoint, and {name} stands for {len(found)}: {those}", "name one of them")
    (base,) = found
    source = base.source._replace(key=base.source.key or members[-1].source.key)
    return [base._replace(run=base.run._replace(source=source))]


def _refuse_output(rule: Streaming, context: Context, path: str) -> None:
    """The manifest does not show what `auto` stands for, so neither the order of targets nor their outputs heed it."""
    folder = os.path.realpath(path)
    for output, name in () if is_url(path) else context.workspace.owners.items():
        if is_within(folder, output):
            fact = f"'base: auto' stands for {Entry.at(rule.root, path)}, which {name} writes"
            raise Error(fact, "give it another 'output'" if name == rule.name else f"set 'base: {name}'")


def _named_by_adapters(root: str, context: Context, members: Sequence[Member]) -> str:
    """The path or URL for `base: auto`."""
    workspace, configs = context.workspace, (member.entry / "adapter_config.json" for member in members)
    rows = (row for record in workspace.lock.targets.values() for row in record["inputs"] if row.get("base"))
    known = {workspace.entry(row["path"]).path for row in rows}
    known |= {output.path for target in workspace.targets.values() for output in target.outputs}
    if not (named := {base_named_by(one, root, context.memo, known): one.parent for one in configs if one.is_file()}):
        raise Error("'base: auto' needs an adapter whose config names its base", "name the base")
    if len(named) > 1:
        those = listing(map(str, named.values()))
        raise Error(f"'base: auto' finds different base models in {those}", "leave one out, or name the base")
    return next(iter(named))
