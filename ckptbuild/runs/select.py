"""The selection keys: steps, every, best, last and at_least."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from ckptbuild.errors import Error, TooFew, listing, suggest
from ckptbuild.progress import notice
from ckptbuild.runs.member import Member


def select(root: str, members: Sequence[Member], options: Mapping[str, Any]) -> list[Member]:
    """Pick from members that are oldest first, and keep that order."""
    chosen = list(members)
    if "steps" in options:
        if unknown := [member.entry.label for member in chosen if member.step is None]:
            raise Error(f"'steps' needs a step for {listing(unknown)}; set 'step' on the source")
        low, high = options["steps"].get("min", float("-inf")), options["steps"].get("max", float("inf"))
        chosen = [member for member in chosen if member.step is not None and low <= member.step <= high]
        if not chosen:
            raise TooFew(f"no checkpoint is within 'steps': they run from {members[0].step} to {members[-1].step}")
    chosen = chosen[:: -options.get("every", 1)][::-1]
    if "best" in options:
        chosen = _best(root, chosen, options)
    if "last" in options:
        _require(len(chosen), options["last"], "last", options)
        chosen = chosen[-options["last"] :]
    if len(chosen) < options.get("at_least", 1):
        raise TooFew(f"'at_least' asks for {options['at_least']} checkpoints, and there are {len(chosen)}")
    return chosen


def _require(found: int, asked: int, key: str, options: Mapping[str, Any]) -> None:
    if found < min(asked, options.get("at_least", asked)):
        key, asked = ("at_least", options["at_least"]) if "at_least" in options else (key, asked)
        there = "there is only 1" if found == 1 else f"there are only {found}"
        remedy = "lower it" if key == "at_least" else "lower it, or accept fewer with 'at_least'"
        raise TooFew(f"'{key}' asks for {asked} checkpoints, and {there}; {remedy}")


def _best(root: str, members: list[Member], options: Mapping[str, Any]) -> list[Member]:
    from ckptbuild.runs import scores

    metric, count = options["best"]["metric"], options["best"].get("count", 1)
    sign = 1 if options["best"]["mode"] == "min" else -1
    gone: list[float] = []
    for _, group in groupby(members, lambda member: member.source):
        gone += scores.assign(root, list(group), metric)
    ranked = sorted((sign * m.score, -index) for index, m in enumerate(members) if m.score is not None)
    if not ranked:
        known = members[-1].facts()["metrics"]
        remedy = suggest(metric, known) if known else "give the source a 'metrics' file"
        if file := members[-1].source.metrics:
            remedy = f"no row of {file} is at the step, epoch or name of one"
        raise TooFew(f"no checkpoint has a score for '{metric}'; {remedy}")
    if unscored := [member.entry.label for member in members if member.score is None]:
        notice(f"left out, having no score for '{metric}': {listing(unscored)}")
    _require(len(ranked), count, "best", options)
    ranked = ranked[:count]
    better = [score for score in gone if sign * score < ranked[-1][0]]
    if better and not options.keys() & {"steps", "every"}:
        best = min(better, key=lambda score: sign * score)
        notice(f"{len(better)} better scores for '{metric}' (the best is {best:g}) belong to checkpoints that are gone")
    return [members[index] for index in sorted(-place for _, place in ranked)]
