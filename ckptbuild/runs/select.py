"""The selection keys: steps, every, best, last and at_least."""

import re
from collections.abc import Mapping, Sequence

from ckptbuild.errors import Error, TooFew, listing
from ckptbuild.options import Mode, Options, option
from ckptbuild.progress import notice
from ckptbuild.runs.member import Member
from ckptbuild.runs.save import Save

MODES: dict[Mode, str] = {
    "min": "loss|err|error|ppl|perplexity|nll|wer|cer|mse|rmse|mae|fid",
    "max": r"acc|accuracy|top\d|f1|bleu|rouge\w*|auc|auroc|map|m?iou|dice|psnr|ssim|precision|recall|reward|fitness",
}


class Steps(Options):
    min: int | None = option("The first step to keep.")
    max: int | None = option("The last step to keep.")

    def holds(self, step: int) -> bool:
        return (self.min is None or self.min <= step) and (self.max is None or step <= self.max)


class Best(Options):
    count: int = option("How many to keep.", 1, minimum=1)
    metric: str = option("The metric's name, as the trainer or the metrics file has it.", required=True)
    mode: Mode = option("Whether a lower or a higher score is better.", required=True)


class Selection(Options):
    """They apply in this order."""

    steps: Steps | None = option("Keep the steps in an inclusive range.")
    span: int | None = option("Keep the checkpoints whose step is above the newest's minus this many steps.", minimum=1)
    every: int | None = option("Keep every Kth checkpoint, counted back from the newest.", minimum=1)
    best: Best | None = option("Keep the best checkpoints by a metric.")
    last: int | None = option("Keep the newest N checkpoints.", minimum=1)
    at_least: int | None = option(
        "Accept fewer checkpoints than 'last' or 'best' asks for, down to this many.", minimum=1
    )

    @property
    def selects(self) -> bool:
        return not self.given.keys().isdisjoint(Selection.fields)


def usual_mode(metric: str) -> Mode | None:
    """Whether a score of such a name is usually better when low or when high."""
    return next((mode for mode, words in MODES.items() if has_word(words, metric)), None)


def has_word(words: str, name: str) -> bool:
    return re.search(rf"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE) is not None


def select(root: str, members: Sequence[Member], options: Selection, *, ordered: bool) -> list[Member]:
    """Pick from members that are oldest first, and keep that order. A doubt is raised if it could change the pick."""
    chosen = _in_order(members, ordered=ordered, ranked=bool(options.best and not options.steps))
    if ordered or options.steps:
        for doubt in filter(None, (member.doubt for member in members)):
            raise doubt
    if (options.steps or options.span) and (unknown := [m.entry.label for m in chosen if m.step is None]):
        key = "steps" if options.steps else "span"
        raise Error(f"'{key}' needs a step for {listing(unknown)}", "set 'step' on the source")
    if options.steps:
        first, last = chosen[0].step, chosen[-1].step
        if not (chosen := [member for member in chosen if options.steps.holds(member.step or 0)]):
            raise TooFew(f"no checkpoint is within 'steps': they run from {first} to {last}")
    if options.span:
        chosen = [member for member in chosen if (member.step or 0) > (chosen[-1].step or 0) - options.span]
    counted = chosen
    chosen = chosen[:: -(options.every or 1)][::-1]
    if options.best:
        chosen = _best(root, chosen, members, options.best, options)
    if options.last:
        _require(len(chosen), options.last, "last", options)
        chosen = chosen[-options.last :]
    if len(chosen) < (options.at_least or 1):
        raise TooFew(f"'at_least' asks for {options.at_least} checkpoints, and there are {len(chosen)}")
    if options.every:
        counted = counted[[member.save for member in counted].index(chosen[0].save) :]
    ties = [member.tie for member in (counted if options.every else chosen) if member.tie and not member.aside]
    for tie in (tie for tie in ties if ordered or ties.count(tie) > 1):
        raise tie
    return chosen


def _in_order(members: Sequence[Member], *, ordered: bool, ranked: bool) -> list[Member]:
    """Without the files that lie in a run and have no step. Only a score of its own can still speak for one."""
    aside = [member for member in members if member.aside]
    if not aside or (ranked and not ordered):
        return list(members)
    for doubt in filter(None, (member.doubt or (None if ordered else member.tie) for member in aside)):
        raise doubt
    notice(f"left out, having no step: {listing(member.entry.label for member in aside)}")
    return [member for member in members if not member.aside]


def _require(found: int, asked: int, key: str, options: Selection) -> None:
    if found < min(asked, options.at_least or asked):
        key, asked = ("at_least", options.at_least) if options.at_least else (key, asked)
        there = "there is only 1" if found == 1 else f"there are only {found}"
        remedy = "lower it" if key == "at_least" else "lower it, or accept fewer with 'at_least'"
        raise TooFew(f"'{key}' asks for {asked} checkpoints, and {there}", remedy)


def _best(root: str, members: list[Member], run: Sequence[Member], best: Best, options: Selection) -> list[Member]:
    from ckptbuild.runs import scores

    metric, count, sign = best.metric, best.count, 1 if best.mode == "min" else -1
    logged = [member for member in members if member.score is None]  # the others have an evaluation's score
    found = scores.measure(root, logged, metric, run) if logged else scores.Scores({}, [])
    found.values.update((member.save, member.score) for member in members if member.score is not None)

    def ranking(values: Mapping[Save, float | None]) -> list[tuple[float, int]]:
        return sorted((sign * score, -i) for i, m in enumerate(members) if (score := values.get(m.save)) is not None)

    ranked = ranking(found.values)
    for rival, doubt in found.rivals:
        if {place for _, place in ranking({**found.values, **rival})[:count]} != {p for _, p in ranked[:count]}:
            raise doubt
    if not ranked:
        raise TooFew(f"no checkpoint has a score for '{metric}'", found.remedy)
    if unscored := [member.entry.label for member in members if member.save not in found.values]:
        notice(f"left out, having no score for '{metric}': {listing(unscored)}")
    _require(len(ranked), count, "best", options)
    ranked = ranked[:count]
    better = [score for score in found.others if sign * score < ranked[-1][0]]
    if better and not (options.steps or options.every):
        top = min(better, key=lambda score: sign * score)
        notice(f"{len(better)} better scores for '{metric}' (the best is {top:g}) belong to checkpoints that are gone")
    picked = (members[index] for index in sorted(-place for _, place in ranked))
    return [member._replace(score=found.values[member.save]) for member in picked]
