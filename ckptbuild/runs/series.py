"""Sorts what a source's paths stand for into runs, without repeats, bystanders and saves that are still in progress."""

import os
from collections.abc import Sequence
from itertools import combinations, islice, pairwise
from typing import Any, Literal, NamedTuple

from ckptbuild import formats
from ckptbuild.errors import TooFew, Unfinished, listing
from ckptbuild.progress import notice
from ckptbuild.runs import names, order, split
from ckptbuild.runs.find import Finder, Found, stamp_of
from ckptbuild.runs.member import LeftOut, Member, Run, folder_of, grouped, paths
from ckptbuild.runs.order import Named
from ckptbuild.runs.save import Save
from ckptbuild.runs.source import MOST_SUGGESTIONS, Ambiguous, Source
from ckptbuild.storage.entries import Entry

# What the caller does with the members: takes them by their order, combines or ranks them, or only lists them.
type Use = Literal["ordered", "combined", "listed"]


class Listing(NamedTuple):
    runs: list[list[Member]]
    left_out: list[LeftOut]
    named: Named
    numbers: dict[Save, int]  # those in names that turned out to be no steps

    def path_of(self, members: Sequence[Member]) -> str | list[str]:
        """What a source must say to stand for this run alone."""
        return order.path_of([member.save for member in members], self.named, members[0].run)

    def one_of(self, fact: str, runs: Sequence[list[Member]], more: str, last: Sequence[Any] = ()) -> Ambiguous:
        """Offers each series, with the `step` that it needs where its own order is in doubt too."""
        changes: list[dict[str, object]] = []
        for run in runs[: MOST_SUGGESTIONS - len(last)]:
            doubts = filter(None, (member.doubt or member.tie for member in run))
            steps = [change for doubt in islice(doubts, 1) for change in doubt.changes if "step" in change]
            path = self.path_of(run)
            changes += ({"path": path, **step} for step in steps or [{}])
        return order.one_of(fact, "series", runs[0][0].run, [*changes, *last], more)


def members(finder: Finder, source: Source, use: Use, *, whole: bool = False) -> list[Member]:
    """Oldest first. The paths of a list keep their written order."""
    every = [(path, finder.find(path, whole=whole)) for path in source.paths]
    listed = _outright(source, [(path, found.saves[0]) for path, found in every if found.kind == "outright"])
    if source.globbed and len(listed) == len(every):
        return _unglobbed(source, listed, use)
    result: list[Member] = []
    for path, found in every:
        result += [listed.pop(0)] if found.kind == "outright" else _usable(arrange(source, path, found), found, use)
    return result


def arrange(source: Source, path: str, found: Found) -> Listing:
    left_out: list[LeftOut] = []
    saves = _with_weights(found.saves, left_out)
    named = _without_repeats(_named(saves, found.top), left_out)
    parsed, series = dict(named), split.split(named, source, left_out).items()
    every = (_finished(own, Run(source, path, found.top, (found.top.path, key)), left_out) for key, own in series)
    runs = list(filter(None, every))
    for trainer in {run[-1].save.trainer for run in runs}:
        runs = trainer.live(runs, left_out)
    numbers = {save: name.time[0] for save, name in parsed.items() if name is not named[save] and name.time}
    return Listing(runs, left_out, named, numbers)


def _named(saves: Sequence[Save], top: Entry) -> Named:
    """A folder such as step-500 has the step of all that is in it."""
    texts = [save.entry.path[len(top.path) + 1 :].replace(os.sep, "/") or save.entry.name for save in saves]
    if len(texts) == 1 and names.is_step_folder(top.name) and not any(map(str.isdigit, texts[0].replace(".h5", ""))):
        texts = [f"{top.name}/{texts[0]}"]
    return dict(zip(saves, names.parse(*texts), strict=True))


def _finished(named: Named, of: Run, left_out: list[LeftOut]) -> list[Member]:
    """In order, without a newest that is still being written, and without the second of two equal saves at one step."""
    run = order.place(named, of)
    suspects = [member.save for member in run if member.aside or member.step is None or member is run[-1]]
    gone = {save: one for save in suspects if (one := _unfinished(save, newest=save is run[-1].save))}
    for first, second in pairwise(run):
        if first.tie and first.tie is second.tie and second.save.has_weights_of(first.save):
            repeat = first if named[first.save].scheme.alias else second
            gone[repeat.save] = LeftOut(repeat.save, "repeat")
    left_out += gone.values()
    if any(one.state == "repeat" for one in gone.values()) or (gone and run[-1].doubt):
        return order.place({save: name for save, name in named.items() if save not in gone}, run[0].run)
    return [member for member in run if member.save not in gone] if gone else run


def _unfinished(save: Save, *, newest: bool) -> LeftOut | None:
    if not (fault := save.fault(hold=newest)):
        return None
    # What is not recognised yet, among peers that are, has only just been begun.
    entry, reason = save.entry, f"which seems to be still being written ({fault.about(save.entry)})"
    begun = (
        entry.open().size < 64 if entry.is_file() else not any(map(formats.identify, entry.afresh().files().values()))
    )
    unfinished = isinstance(fault, Unfinished) or (begun and not formats.identify(entry))
    return LeftOut(save, "unfinished", reason) if unfinished else None


def _usable(found: Listing, where: Found, use: Use) -> list[Member]:
    """The members of a folder or a glob, if it is clear what they are."""
    for one in found.left_out:
        if one.reason:
            notice(f"left out {one.save.entry}, {one.reason}")
    if not (runs := found.runs):
        raise TooFew(str(found.left_out[-1].save.fault()))
    result = [member for run in runs for member in run]
    if use == "listed":
        return result
    series = any(found.named[run[-1].save].scheme.clocks or run[-1].run.clock == "told" or run[1:] for run in runs)
    if len(runs) > 1 and series and (where.kind == "folder" or use == "ordered"):
        fact = f"{Entry.at(os.getcwd(), runs[0][0].run.path)}: it holds {len(runs)} series of checkpoints"
        more = "to combine them all, list them or use a glob; or else " * (use != "ordered")
        raise found.one_of(fact, runs, more)
    _refuse_parts(found)
    if use != "ordered":
        return [member for run in runs for member in _with_strangers(found, run)]
    if len(result) == 1 or (len(runs) == 1 and result[-1].run.evidence):
        return result
    those = listing(member.entry.label for member in result)
    if not (why := split.difference([member.save for member in result])):
        remedy = "list them from oldest to newest, or set 'step' on the source"
        raise result[0].run.doubt(f"nothing tells the order of {those}", remedy, paths(result))
    told = order.step_regex(found.numbers) if found.numbers else []
    more = "if they are one model that changed, set 'step'; or else " * bool(told)
    raise found.one_of(f"{those} are no run: {why}", runs, more, told)


def _refuse_parts(found: Listing) -> None:
    """Series that a glob spans must be runs. Two that were saved side by side at the same steps are parts of one."""
    for first, second in combinations(found.runs, 2) if len(found.runs) < 200 else ():
        a, b = found.named[first[-1].save], found.named[second[-1].save]
        differing = set(names.words(a.text)) ^ set(names.words(b.text))
        beside = a.folder == b.folder and (a.scheme.parts or (a.scheme.clocks and a.scheme.words != b.scheme.words))
        if (beside or "ema" in differing) and {member.step for member in first} & {member.step for member in second}:
            fact = f"{first[-1].entry} and {second[-1].entry} seem to be parts of one run, not to be averaged"
            more = "if they are whole models of different runs, list them; or else "
            raise found.one_of(fact, [first, second], more)


def _with_strangers(found: Listing, run: list[Member]) -> list[Member]:
    """A file with no step is no part of a run. But ft1 and ft2 beside base may be no run at all."""
    placed = [member for member in run if not member.aside]
    unnumbered = not any(found.named[member.save].scheme.clocks for member in run)
    if unnumbered and (not run[-1].run.evidence or len(placed) < len(run) or any(member.tie for member in run)):
        return [Member(m.save, m.run._replace(identity=m.entry.path, proven=False), m.step) for m in run]
    strangers = [member for member in run if member.aside and not found.named[member.save].scheme.alias]
    if not strangers or (run[-1].run.proven and len(placed) > 1):
        return run
    fact = f"{strangers[0].entry} has no step, and may or may not belong with {listing(m.entry.label for m in placed)}"
    doubt = run[0].run.doubt(fact, "say which are meant", [{"path": found.path_of(placed)}, *paths(run)])
    return [member._replace(tie=doubt) if member in strangers else member for member in run]


def _outright(source: Source, listed: Sequence[tuple[str, Save]]) -> list[Member]:
    """Those that a list names one by one. None is left out, and a bare number is a step only among peers."""
    if not listed:
        return []
    top = Entry(folder_of(save for _, save in listed))
    named, placed = _named([save for _, save in listed], top), dict[Save, Member]()
    for save, name in named.items():
        if name.scheme.guessed and not save.entry.name.partition(".")[0].isdecimal():
            named[save] = name.without_clocks()
    for identity, saves in grouped(named, lambda s: named[s].series if named[s].scheme.clocks else s).items():
        placed |= {m.save: m for m in order.place({s: named[s] for s in saves}, Run(source, "", top, identity))}
    result = []
    for path, save in listed:
        member, folder = placed[save], save.entry.afresh().parent
        run = member.run._replace(path=path, top=folder, proven=member.run.proven and not member.tie)
        result.append(Member(save, run, member.step, member.epoch, member.number))
    return result


def _unglobbed(source: Source, given: list[Member], use: Use) -> list[Member]:
    """Undo what a shell's `run/*` does to a run: step 10 before step 2, and `last.ckpt` beside what it repeats."""
    saves = [member.save for member in given]
    where = Found(saves, top := Entry.at(os.getcwd(), folder_of(saves) or os.sep), "glob")
    found = arrange(source._replace(paths=[top.label]), top.label, where)
    if extra := [one.save for one in found.left_out if one.state in ("repeat", "no weights")]:
        notice(f"left out, as repeats or as having no weights: {listing(save.entry.label for save in extra)}")
    kept = [member for member in given if member.save not in extra]
    by_chance = len(kept) == 2 and len({os.path.dirname(save.entry.path) for save in saves}) > 1
    if use == "ordered" and found.numbers:
        return _usable(found, where, use)  # which says why their numbers are no steps
    if not by_chance and any(_is_shuffled(run, kept, found, use) for run in found.runs if run[-1].run.evidence):
        notice("the paths are in alphabetical order, and are taken in the order of their steps")
        return _usable(found, where, use)
    if len(kept) > 2 and any(len(run) > 1 for run in found.runs):
        _refuse_parts(found)
    return kept


def _is_shuffled(run: list[Member], given: list[Member], found: Listing, use: Use) -> bool:
    """Whether the alphabet puts a run out of order. It may put `best` or `final` anywhere."""
    if use == "ordered" and len(run) > 2 and any(found.named[member.save].scheme.alias for member in run):
        return True
    places = {member.save: place for place, member in enumerate(given)}
    pairs = pairwise(member.save for member in run if not member.aside)
    return any(places[a] > places[b] and found.named[a].scheme is found.named[b].scheme for a, b in pairs)


def _with_weights(saves: list[Save], left_out: list[LeftOut]) -> list[Save]:
    """Trainers put optimizer and RNG state in files of their own, beside the weights."""
    kinds = {save: names.family(save.entry.label) for save in saves}
    samples = {kind: save for save, kind in reversed(kinds.items())}
    empty = {kind for kind, save in samples.items() if len(samples) > 1 and not save.stored().weights}
    if not empty or len(empty) == len(samples):
        return saves
    left_out += (LeftOut(save, "no weights") for save in saves if kinds[save] in empty)
    return [save for save in saves if kinds[save] not in empty]


def _without_repeats(named: Named, left_out: list[LeftOut]) -> Named:
    """Links, and copies such as `last.ckpt`, give way to the numbered file."""
    aliases = [save for save, name in named.items() if name.scheme.alias or not name.scheme.clocks]
    later = dict.fromkeys(sorted(aliases, key=lambda save: not named[save].scheme.clocks))
    kept: dict[object, Save] = {}
    for save in (*(save for save in named if save not in later), *later):
        stamp = stamp_of(save.entry)
        identity = stamp if stamp and stamp.ctime else save
        if identity in kept:
            if save not in later and os.path.islink(kept[identity].entry.path):
                kept[identity] = save
        elif not (save in later and _is_copy(save, list(kept.values()), named)):
            kept[identity] = save
    own = set(kept.values())
    left_out += (LeftOut(save, "repeat") for save in named if save not in own)
    return {save: name for save, name in named.items() if save in own}


def _is_copy(save: Save, others: Sequence[Save], named: Named) -> bool:
    """best_epoch3.pt is no copy of best_epoch2.pt, and two models with plain names are both meant."""
    folder, scheme = os.path.dirname(save.entry.path) + os.sep, named[save].scheme
    for other in reversed(others):
        theirs = named[other].scheme
        near = other.entry.path.startswith(folder) or named[save].folder.startswith(named[other].folder)
        possible = near and (theirs is not scheme or not scheme.clocks) and (scheme.alias or theirs.clocks)
        if possible and save.stored().step in (None, other.stored().step) and save.has_weights_of(other):
            return True
    return False
