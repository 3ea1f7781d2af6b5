"""The one checkpoint that `base` names. It comes first among a target's inputs, and its row is marked `base`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptbuild import adapters
from ckptbuild.engine.target import Context
from ckptbuild.errors import Error, NoCheckpoints, TooFew, listing
from ckptbuild.runs import series
from ckptbuild.runs.find import Finder
from ckptbuild.runs.member import Member
from ckptbuild.runs.source import Source

if TYPE_CHECKING:
    from ckptbuild.rules.streaming import Streaming


def find(rule: "Streaming", context: Context, members: Sequence[Member]) -> list[Member]:
    """The base of these inputs, or nothing where the rule has none."""
    if not (name := rule.options.base):
        return []
    try:
        if name in rule.names:
            found = rule.members(context, name, "combined")
        else:
            source = Source([_named_by_adapters(rule.root, context, members)])
            found = series.members(Finder(rule.root, context.memo), source, "combined")
    except TooFew as error:
        raise NoCheckpoints(f"'base': {error.problem}", "check 'base'") from None
    if len(found) > 1:
        those = listing((member.entry.label for member in found), 3)
        raise Error(f"'base' takes one checkpoint, and {name} stands for {len(found)}: {those}", "name one of them")
    (base,) = found
    source = base.source._replace(key=base.source.key or members[-1].source.key)
    return [base._replace(run=base.run._replace(source=source))]


def _named_by_adapters(root: str, context: Context, members: Sequence[Member]) -> str:
    """The path or URL for `base: auto`."""
    own = [member.entry for member in members if (member.entry / "adapter_config.json").is_file()]
    if not (named := {adapters.base_named_by(entry, root, context.memo): entry for entry in own}):
        raise Error("'base: auto' needs an adapter whose config names its base", "name the base")
    if len(named) > 1:
        those = listing(map(str, named.values()))
        raise Error(f"'base: auto' finds different base models in {those}", "leave one out, or name the base")
    return next(iter(named))
