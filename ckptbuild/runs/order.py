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
from ckptbuild.runs.find import Finder, family, stamp_of
from ckptbuild.runs.member import Member

_ALIAS = re.compile(r"last|best|latest|final", re.IGNORECASE)


def members(finder: Finder, *, ordered: bool) -> list[Member]:
    """Oldest first. The paths of a list keep their written order. `ordered` says whether the order matters."""
    groups = [finder.members(path) for path in finder.source.paths]
    steps.assign([group[0] for group in groups if group[0].outright])
    found = [member for group in groups for member in (group if group[0].outright else _arrange(group, ordered))]
    return _unglobbed(found, ordered) if finder.source.globbed and len(found) == len(groups) else found


def _unglobbed(named: list[Member], ordered: bool) -> list[Member]:
    """Undo what a shell's `run/*` does to a run: step 10 before step 2, and `last.ckpt` beside what it repeats."""
    kept = set(_without_repeats(_with_weights(named)))
    if extra := [member.entry.label for member in named if member not in kept]:
        notice(f"left out, as repeats or as having no weights: {listing(extra)}")
    given = [member for member in named if member in kept]
    placed = steps.assign(given)
    places = {member: place for place, member in enumerate(placed)}
    series = sorted((member for member in given if member in places), key=lambda member: family(member.entry))
    shuffled = any(family(a.entry) == family(b.entry) and places[a] > places[b] for a, b in pairwise(series))
    # Two paths may be in alphabetical order by chance.
    if not shuffled or (len(given) == 2 and given[0].entry.parent.path != given[1].entry.parent.path):
        return given
    notice("the paths are in alphabetical order, and are taken in the order of their steps")
    return _in_order(placed, [member for member in given if member not in places], ordered)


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
    return _in_order(placed, loose, ordered)


def _in_order(placed: list[Member], loose: list[Member], ordered: bool) -> list[Member]:
    """`loose` are those that have no step."""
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
                f"narrow the source to one run, as in '{_series(second)}', or list the paths in order"
            )
    return placed


def _series(one: Member) -> str:
    """A glob for a checkpoint and its like at other steps."""
    label = one.entry.label
    head, digits, tail = label.rpartition(str(one.step))
    return f"{head.rstrip('0')}*{re.sub(r'[0-9][0-9.]*[0-9]|[0-9]', '*', tail)}" if digits else f"{one.entry.parent}/*"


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
    kinds = {member: family(member.entry, whole_path=True) for member in found}
    samples = {kind: member for member, kind in reversed(kinds.items())}
    if len(samples) == 1:
        return found
    empty = {kind for kind, member in samples.items() if not member.fault() and not member.facts()["weights"]}
    return [member for member in found if kinds[member] not in empty] or found


def _without_repeats(found: list[Member]) -> list[Member]:
    """Links, and copies such as `last.ckpt`, give way to the numbered file."""

    def is_alias(member: Member) -> bool:
        name = member.entry.name
        return _ALIAS.search(name) is not None or not any(map(str.isdigit, name))

    aliases = dict.fromkeys(sorted(filter(is_alias, found), key=lambda member: not steps.numbers(member.entry.name)))
    kept: dict[object, Member] = {}
    for member in (*(member for member in found if member not in aliases), *aliases):
        stamp = stamp_of(member.entry)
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
