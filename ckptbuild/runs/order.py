"""The one rule for a series' steps: all the evidence must agree on the order, or the order is in doubt."""

import fnmatch
import glob
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from ckptbuild.errors import Error, listing
from ckptbuild.formats.files import INDEX
from ckptbuild.runs.member import Member, Run, grouped
from ckptbuild.runs.names import Name, parse
from ckptbuild.runs.save import Save
from ckptbuild.runs.source import Ambiguous
from ckptbuild.runs.stored import lookup, whole
from ckptbuild.runs.trainers.base import Facts, Opened

type Named = dict[Save, Name]
type Saves = Sequence[Save]
_FEW = 16
_SAY_SO = "if their names give the order, say so"


class Evidence(NamedTuple):
    about: str  # for the user
    clock: str  # step or epoch, or '' where it is not known what it counts
    values: dict[Save, int]
    column: str = ""  # which of the numbers in the names it is
    key: str = ""  # or the path of the stored value


def place(named: Named, run: Run) -> list[Member]:
    """The members of one series: first those that have no step, and then the rest, oldest first."""
    if not (every := [evidence for evidence in _gather(named, run.source.step) if evidence.values]):
        return [Member(save, run) for save in named]
    chief, ranks, every = _ranking(named, every)
    placed = sorted(ranks, key=lambda save: (ranks[save], [e.values.get(save, -1) for e in every[1:]]))
    schemes = {id(name.scheme): name.scheme for name in named.values()}.values()
    bare = chief.column and chief.clock != "step" and not any(scheme.labelled for scheme in schemes)
    plain = not (run.source.step or any(s.clocks for s in schemes)) and len({s.words for s in schemes}) > 1
    run = run._replace(clock=chief.clock, evidence=chief.about, proven=not (bare or plain))
    doubt = _disagreement(named, run, chief, every, placed) or _two_clocks(named, run, ranks)
    # A bare number may be a rank or a seed, so it does not tell apart two that store one step.
    stored = next((evidence.values for evidence in every if bare and evidence.clock == "step"), {})
    steps = set(stored.values())
    coarse = len(steps) < 2 or max(steps) < max(chief.values.values())  # as an epoch is, under the name of a step
    ties = _ties(named, run, placed, ranks if coarse else stored, chief)
    if len(steps) == 1 < len(stored) and not any(evidence.clock == "epoch" for evidence in every):
        fact = f"{listing(save.entry.label for save in placed)} all store step {min(steps)}"
        doubt = run.doubt(fact, _SAY_SO, _settings(named, [chief]))
    return [Member(save, run, aside=True, doubt=doubt) for save in named if save not in ranks] + [
        Member(save, run, chief.values.get(save), *_in_name(named[save]), False, doubt, ties.get(save))
        for save in placed
    ]


def _ranking(named: Named, every: list[Evidence]) -> tuple[Evidence, Mapping[Save, Any], list[Evidence]]:
    """The evidence that gives the steps, what the saves are sorted by, and the evidence that must agree with it."""
    chief = max(every, key=lambda evidence: (len(evidence.values), len(set(evidence.values.values()))))
    if chief.clock == "told" or not (pairs := _within_epochs(named)):
        return chief, chief.values, every
    others = [evidence for evidence in every if evidence.column != "step"]
    finer = [evidence for evidence in others if len(set(evidence.values.values())) >= len(pairs)]
    if chief in finer and chief.values.keys() > pairs.keys():
        return chief, chief.values, others
    return next(iter(finer), Evidence("the epoch and the step in the name", "epoch", {})), pairs, others


def _in_name(name: Name) -> tuple[int | None, int | None]:
    clocks = ("epoch",) if "epoch" in name.scheme.clocks else (clock for clock in name.scheme.clocks if clock != "step")
    return name.number("epoch"), next(map(name.number, clocks), None)


def as_told(save: Save, spec: str) -> int | None:
    if "(" in spec:
        # The name first, so that a short pattern does not find a number in a folder above.
        found = re.search(spec, save.entry.name) or re.search(spec, save.entry.spelled)
        if found and not (found[1] or "").isdecimal():
            raise Error(save.entry, f"'step' finds '{found[1]}', which is no whole number", "change the regex")
        return int(found[1]) if found else None
    topic, trainer = f"value {spec}", save.trainer
    if save.fault():
        return None
    return save.recall(topic, lambda held: [whole(lookup(trainer.values(Opened(held, save.entry)), spec))])[0]


def _gather(named: Named, told: str | None) -> Iterator[Evidence]:
    """What says when each was saved, the surest first. The source's own `step` overrules the rest."""
    if told:
        yield Evidence("the source's 'step'", "told", {s: n for s in named if (n := as_told(s, told)) is not None})
        return
    columns: dict[str, dict[Save, int]] = {}
    for save, name in named.items():
        for column in name.scheme.clocks:
            columns.setdefault(column, {})[save] = name.number(column) or 0
    first = {column: named[next(iter(values))].scheme for column, values in columns.items()}
    labelled = sorted((c for c in columns if c != "epoch" and first[c].labelled), key=lambda column: column != "step")
    others = sorted((c for c in columns if c not in labelled), key=lambda column: column != "epoch")
    chief = next(iter(labelled or others * (len(named) > _FEW)), "")
    opened = _worth_opening(named, columns[chief], is_step=bool(labelled)) if chief else list(named)
    facts = {save: save.stored() for save in opened}
    trusted = all(own.names_tell_time for own in facts.values())

    def in_names(chosen: Iterable[str]) -> Iterator[Evidence]:
        for column in chosen if trusted else ():
            clock = column if column in ("step", "epoch") else _clock_of(columns[column], facts)
            yield Evidence(f"the {column} in the name", clock, columns[column], column)

    def stored(field: str, clock: str) -> Evidence:
        values = {save: value for save, own in facts.items() if (value := getattr(own, field)) is not None}
        key = next((facts[save].keys.get(field, "") for save in values), "")
        return Evidence(f"the stored {key or field}", clock, values, key=key)

    yield from in_names(labelled)
    yield stored("step", "step")
    yield from in_names(others)
    yield stored("epoch", "epoch")
    yield stored("counter", "")


def sample(ordered: Saves, few: int = _FEW) -> Saves:
    """All of a short series, and the ends of a long one. The newest may be unfinished."""
    if ordered:
        ordered[-1].fault(hold=True)
    return ordered if len(ordered) <= few else [ordered[0], *ordered[-2:]]


def _worth_opening(named: Named, numbers: Mapping[Save, int], *, is_step: bool) -> list[Save]:
    """A long run is not opened whole where both its ends store what their names say, or store no step."""
    ends = [save for save in sample(sorted(numbers, key=numbers.__getitem__), 3) if not save.fault()]
    offsets = {None if (step := save.facts().step) is None else step - numbers[save] for save in ends}
    agree = len(offsets) == 1 and (is_step or offsets <= {None, 0}) and all(s.facts().names_tell_time for s in ends)
    others = (save.stored() for save in named if save not in numbers)  # only what all of them store can place these
    placeable = any((own.step, own.epoch, own.counter) != (None, None, None) for own in others)
    return ends if agree and not placeable and len(set(numbers.values())) == len(numbers) else list(named)


def _clock_of(numbers: Mapping[Save, int], facts: Mapping[Save, Facts]) -> str:
    """What a number with no label counts, where the checkpoints themselves say."""
    sound = [save for save in facts if save in numbers and not save.damage]
    equal = (clock for clock in ("step", "epoch") if all(numbers[s] == getattr(facts[s], clock) for s in sound))
    return next(equal, "") if sound else ""


def _within_epochs(named: Named) -> dict[Save, tuple[int, int]]:
    """Each one's epoch and step, if its step starts again with each epoch."""
    both = {save: name for save, name in named.items() if {"epoch", "step"} <= name.scheme.clocks.keys()}
    pairs = {save: (name.number("epoch") or 0, name.number("step") or 0) for save, name in both.items()}
    return pairs if any(a[0] < b[0] and a[1] >= b[1] for a, b in pairwise(sorted(pairs.values()))) else {}


def _disagreement(named: Named, run: Run, chief: Evidence, every: list[Evidence], placed: Saves) -> Ambiguous | None:
    for other in every:
        for a, b in pairwise(save for save in placed if save in other.values) if other is not chief else ():
            if other.values[a] > other.values[b]:
                fact = f"{a.entry} comes before {b.entry} by {chief.about}, but after it by {other.about}"
                changes = _settings(named, [chief, other]) or [{"path": [save.entry.label for save in placed]}]
                return run.doubt(fact, "say which gives the order", changes)
    return None


def _two_clocks(named: Named, run: Run, ranks: Mapping[Save, Any]) -> Ambiguous | None:
    """Some names count one thing and some another, and no stored step relates them."""
    odd = [save for save, name in named.items() if save not in ranks and name.scheme.clocks and not name.scheme.alias]
    if not odd or run.source.step:
        return None
    kinds = grouped(named, lambda save: tuple(named[save].scheme.clocks))
    paths = [{"path": path_of(saves, named, run)} for clocks, saves in kinds.items() if clocks]
    fact = f"the numbers in {odd[0].entry} and {next(iter(ranks)).entry} count different things"
    return one_of(fact, "kind", run, paths)


def _ties(named: Named, run: Run, placed: Saves, ranks: Mapping[Save, Any], chief: Evidence) -> dict[Save, Ambiguous]:
    ties: dict[Save, Ambiguous] = {}
    if len(set(ranks.values())) == len(ranks):
        return ties
    kinds, unit = {save: named[save].pattern() for save in placed}, "epoch" if run.clock == "epoch" else "step"
    by_name = _settings(named, [chief]) if len(set(chief.values.values())) == len(placed) else []
    for rank, group in groupby(placed, ranks.get):
        if len(tied := list(group)) > 1 and rank is not None:
            apart = len({kinds[save] for save in tied}) == len(tied)
            others = ({s for s in placed if kinds[s] != kinds[one]} if apart else {*tied} - {one} for one in tied)
            choices = ([save for save in placed if save not in without] for without in others)
            changes = [*by_name, *({"path": path_of(saves, named, run)} for saves in choices)]
            fact = f"{tied[0].entry} and {tied[1].entry} are both at {unit} {rank}"
            ties |= dict.fromkeys(tied, one_of(fact, "series", run, changes, f"{_SAY_SO}; or else " * bool(by_name)))
    return ties


def one_of(fact: str, noun: str, run: Run, changes: Sequence[Mapping[str, Any]], more: str = "") -> Ambiguous:
    example = f", as in '{path}'" if isinstance(path := changes[0].get("path"), str) else ""
    return run.doubt(fact, f"{more}name one {noun}{example}", changes)


def path_of(saves: Saves, named: Named, run: Run) -> str | list[str]:
    """A folder, a glob or a list that stands for these and for none of the others."""
    own, top = set(saves), "" if run.top.label == "." else f"{run.top.label}/"
    others = [name.text for save, name in named.items() if save not in own]
    folders = {named[save].folder for save in saves}
    if len(folders) == 1 and (folder := folders.pop()) and not any(text.startswith(f"{folder}/") for text in others):
        return top + folder
    for clock in ("*", "[0-9]*", "*[0-9]"):
        patterns = {named[save].pattern(clock) for save in saves if named[save].scheme.clocks}
        if len(patterns) == 1 and not fnmatch.filter(others, pattern := patterns.pop()):
            return glob.escape(top) + pattern + ("" if saves[-1].entry.exists() else INDEX)
    return [save.entry.label for save in saves]


def _settings(named: Named, options: Sequence[Evidence]) -> list[dict[str, Any]]:
    """For each kind of evidence, the source's `step` that makes it the only one."""
    specs = (evidence.key or _regex(named, evidence.column, evidence.values) for evidence in options)
    return [{"step": spec} for spec in specs if spec]


def _regex(named: Named, column: str, steps: Mapping[Save, int]) -> str:
    specs = named[next(iter(steps))].regexes(column) if column else ()
    return next((spec for spec in specs if all(as_told(save, spec) == step for save, step in steps.items())), "")


def step_regex(numbers: Mapping[Save, int]) -> list[dict[str, Any]]:
    """The source's `step` that gives the saves these numbers, as the user's own word for them."""
    steps = dict(reversed([*numbers.items()]))
    named = dict(zip(steps, parse(*(save.entry.spelled for save in steps)), strict=True))
    specs = (_regex(named, column, steps) for column in named[next(iter(steps))].scheme.clocks)
    return [{"step": spec} for spec in specs if spec][:1]
