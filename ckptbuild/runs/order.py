"""Puts a source's checkpoints in order, without repeats, bystanders and saves that are still in progress."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ckptbuild import formats
from ckptbuild.errors import BadFile, Error, TooFew, Unfinished, listing
from ckptbuild.progress import notice
from ckptbuild.runs import steps
from ckptbuild.runs.find import Finder, family
from ckptbuild.runs.member import Member

_ALIAS = re.compile(r"last|best|latest|final", re.IGNORECASE)


def members(finder: Finder, *, ordered: bool) -> list[Member]:
    """Oldest first. The paths of a list keep their written order. `ordered` says whether the order matters."""
    groups = [finder.members(path) for path in finder.source.paths]
    named = [group[0] for group in groups if group[0].outright]
    if finder.source.globbed and len(named) == len(groups):
        return _by_step(named)
    steps.assign(named)
    return [member for group in groups for member in (group if group[0].outright else _arrange(group, ordered))]


def _by_step(named: list[Member]) -> list[Member]:
    """Undo what `run/*` does to a run: step 10 before step 2, and `last.ckpt` beside the file that it repeats."""
    kept = _without_repeats(named)
    if repeats := [member.entry.label for member in named if member not in kept]:
        notice(f"counted once, being a repeat: {listing(repeats)}")
    given = [member for member in named if member in kept]
    placed = steps.assign(given)
    if len(placed) < len(given) or placed == given or len({family(member.entry) for member in given}) > 1:
        return given
    notice("the paths are in alphabetical order, and are taken in the order of their steps")
    return placed


def _arrange(found: list[Member], ordered: bool) -> list[Member]:
    found = _without_repeats(_with_weights(found))
    placed = steps.assign(found)
    loose = sorted(set(found) - set(placed), key=lambda member: member.entry.label)
    newest = {os.path.dirname(member.entry.path): member for member in placed}  # of each run
    for member in (*newest.values(), *loose):
        if _is_unfinished(member, hold=bool(placed) and member is placed[-1]):
            (loose if member in loose else placed).remove(member)
    if not placed and not loose:
        raise TooFew(str(found[-1].fault()))
    if not ordered or len(placed) + len(loose) == 1:
        return loose + placed
    if not placed:
        names = listing(member.entry.label for member in loose)
        raise Error(f"nothing tells the order of {names}; list them from oldest to newest, or set 'step' on the source")
    if loose:
        notice(f"left out, having no step: {listing(member.entry.label for member in loose)}")
    for first, second in pairwise(placed):
        if first.step == second.step and first.step is not None:
            raise Error(
                f"{first.entry} and {second.entry} are both at step {first.step}, so their order is unknown; "
                "narrow the source to one run, or list the paths in order"
            )
    return placed


def _is_unfinished(member: Member, *, hold: bool) -> bool:
    fault = member.fault(hold=hold)
    # What is not recognised yet, among peers that are, has only just been begun.
    begun = fault is not None and (
        member.entry.is_folder() or not member.entry.exists() or member.entry.open().size < 64
    )
    if isinstance(fault, Unfinished) or (begun and not formats.identify(member.entry)):
        fact = str(fault).removeprefix(f"{member.entry}: ").split(";")[0]
        notice(f"left out {member.entry}, which seems to be still being written ({fact})")
        return True
    return False


def _with_weights(found: list[Member]) -> list[Member]:
    """Trainers put optimizer and RNG state in files of their own, beside the weights."""
    families = {family(member.entry): member for member in reversed(found)}
    if len(families) == 1:
        return found
    empty = {name for name, member in families.items() if not member.fault() and not member.facts()["weights"]}
    return [member for member in found if family(member.entry) not in empty] or found


def _without_repeats(found: list[Member]) -> list[Member]:
    """Links, and copies such as `last.ckpt`, give way to the numbered file."""

    def is_alias(member: Member) -> bool:
        name = member.entry.name
        return _ALIAS.search(name) is not None or not any(map(str.isdigit, name))

    aliases = dict.fromkeys(sorted(filter(is_alias, found), key=lambda member: not steps.numbers(member.entry.name)))
    kept: dict[object, Member] = {}
    for member in (*(member for member in found if member not in aliases), *aliases):
        stamp = member.entry.stamp or member.entry.plus(".index").stamp
        identity = stamp if stamp and stamp.ctime else member
        if (identity in kept and os.path.islink(kept[identity].entry.path) and member not in aliases) or (
            identity not in kept and not (member in aliases and _is_copy(member, list(kept.values())))
        ):
            kept[identity] = member
    return list(kept.values())


def _is_copy(member: Member, others: Sequence[Member]) -> bool:
    folder, named = os.path.dirname(member.entry.path) + os.sep, _ALIAS.search(member.entry.name)
    if steps.numbers(member.entry.name):  # such as best_epoch3.pt, which is no copy of best_epoch2.pt
        others = [other for other in others if family(other.entry) != family(member.entry)]
    peers = [o for o in others if o.entry.path.startswith(folder) and (named or steps.numbers(o.entry.name))]
    try:
        return any(_same_weights(member, other) for other in reversed(peers) if not other.fault())
    except BadFile:
        return False


def _same_weights(first: Member, second: Member) -> bool:
    def measure(member: Member, name: str) -> str:
        def compute(checkpoint: Any) -> str:
            from ckptbuild.runs import trainers

            digest: str = getattr(trainers, name)(checkpoint)
            return digest

        return member.recall(name, compute)

    same_step = first.facts()["step"] == second.facts()["step"] or first.facts()["step"] is None
    return same_step and all(measure(first, name) == measure(second, name) for name in ("sample", "weights_digest"))
