"""The score measured at each checkpoint's own step. A metric's name is resolved once for a run, and whole."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain, combinations, pairwise
from typing import NamedTuple

from ckptbuild.errors import BadFile, Error, listing, suggest
from ckptbuild.progress import notice
from ckptbuild.runs.member import Member, folder_of, grouped
from ckptbuild.runs.save import Save
from ckptbuild.runs.scores.join import Rival, decimals, join
from ckptbuild.runs.scores.logs import Log, Logs, around
from ckptbuild.storage import globs
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.prefixes import common_prefix

type _Found = dict[Save, float | None]  # None where the log has NaN
_KINDS = ("val", "valid", "train", "test", "eval", "ema")


class Scores(NamedTuple):
    values: dict[Save, float]
    origins: list[str]  # where they come from, for the user
    others: Sequence[float] = ()  # those logged for checkpoints that are not there
    remedy: str = ""  # if there are none
    rivals: Sequence[Rival] = ()


def measure(root: str, members: Sequence[Member], metric: str, run: Sequence[Member] = ()) -> Scores:
    """From the source's `metrics`; else from what the trainer stored, the file's name, or the logs beside the run.

    Where the members are a selection, the rest of their `run` still shows how its log counts.
    """
    wanted, sources = set(members), {id(member.source) for member in members}
    sound = (m for m in run if m in wanted or (id(m.source) in sources and not (m.aside or m.tie or m.save.fault())))
    groups = grouped(sound if run else members, lambda member: id(member.source))
    parts = [_of_source(root, group, metric) for group in groups.values()]
    return Scores(
        {save: score for part in parts for save, score in part.values.items()},
        list(dict.fromkeys(origin for part in parts for origin in part.origins)),
        [score for part in parts for score in part.others],
        parts[-1].remedy,
        [rival for part in parts for rival in part.rivals],
    )


def _of_source(root: str, members: list[Member], metric: str) -> Scores:
    newest, stored = members[-1], _stored(members, metric)
    lagging = any(member.save.stored().lagging for member in members)
    if members[0].source.metrics:
        logs = given_logs(root, members[0])
        found = _logged(dict.fromkeys(members, logs), metric, {} if lagging else stored.values)
        if found is None and (known := logs.names()):
            place = listing(table.label for table in logs.tables) or "its logs"
            raise BadFile(place, f"it has no column '{metric}'", suggest(metric, known))
        return found or Scores({}, [], (), f"{listing(members[0].source.metrics)} has no scores yet")
    named = _in_names([member for member in members if member.save not in stored.values], metric, bool(stored.values))
    own = Scores(named | stored.values, stored.origins + ["the names"] * bool(named), stored.others)
    if not lagging and own.values and (len(own.values) == len(members) or newest.save.trainer.logs(newest) is None):
        return own
    nearby = nearby_logs(members)
    found = _logged(nearby, metric, {} if lagging else own.values)
    if found and found.values:
        both = found._replace(values=found.values | own.values, origins=own.origins + found.origins)
        return found if lagging else both
    if lagging and own.values:
        notice(f"the trainer saved between evaluations, so a stored '{metric}' is that of the evaluation before it")
    known = [*newest.save.facts().metrics, *(name for logs in {*nearby.values()} for name in logs.names())]
    remedy = found.remedy if found else suggest(metric, known) if known else "give the source a 'metrics' file"
    return own._replace(remedy=remedy)


def _stored(members: Sequence[Member], metric: str) -> Scores:
    """By the name in any case, or by the end of its dotted path. A damaged checkpoint might have had the best."""
    metrics, newest = {member.save: member.save.facts().metrics for member in members}, members[-1]
    known = dict.fromkeys(chain(*metrics.values(), newest.save.facts().more.get("names", [])))
    for spelling in newest.save.trainer.spellings(metric):
        ending = (name for name in known if f".{name}".lower().endswith(f".{spelling}".lower()))
        alike = [spelling] if spelling in known else list(ending)
        columns = [{save: own[name] for save, own in metrics.items() if name in own} for name in alike]
        if any(column != columns[0] for column in columns):
            raise Error(newest.entry, f"'{spelling}' could be any of {listing(alike)}", "give the whole name")
        if columns:
            steps = {member.save.facts().step for member in members}
            others = [score for step, score in newest.save.trainer.logged(newest, alike[0]) if step not in steps]
            return Scores(columns[0], [_origin(metric, alike[0], "the checkpoints")], others)
    return Scores({}, [])


def _origin(metric: str, name: str, place: str) -> str:
    return place if name == metric else f"{name} in {place}"


def _in_names(members: Sequence[Member], metric: str, stored: bool) -> dict[Save, float]:
    """A folder's name may give a setting, as in bs8_acc4. It counts only where nothing else tells them apart."""
    paths = [member.entry.spelled for member in members]
    shared = common_prefix(paths).count("/")
    other = "".join(rf"(?<!{word}[-_])" for word in _KINDS)  # val_loss is not loss
    longer = r"(?!\d+(?:[=:]|(?:[-_]\d+)+\.\d))"  # in acc1_90.5, the 1 belongs to the name
    number = r"[-_=:]?(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
    pattern = re.compile(rf"([a-z]_)?(?<![a-z]){other}{re.escape(metric)}{longer}{number}", re.IGNORECASE)
    scores = {}
    for member, path in zip(members, paths, strict=True):
        parts = path.split("/")
        found = pattern.findall("/".join(parts[max(0, (len(parts) - 1 if stored else shared) - metric.count("/")) :]))
        values = [value for prefix, value in found if not prefix][-1:] or list({value for _, value in found})
        if len(values) > 1:
            raise Error(member.entry, f"its name has several scores that end in '{metric}'", "give the whole name")
        if values:
            scores[member.save] = float(values[0])
    return scores


def given_logs(root: str, member: Member) -> Logs:
    places: list[Entry] = []
    for path in member.source.metrics:
        if not (found := [entry for entry in globs.expand(root, path) if entry.exists()]):
            raise BadFile(Entry.at(root, path), "no such metrics file", "check 'metrics' on the source")
        places += sorted(found, key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.path))
    return Logs(member.save.memo, places)


def nearby_logs(members: Sequence[Member]) -> dict[Member, Logs]:
    """The trainer's own logs, or TensorBoard's in the folder of each run."""
    runs = grouped(members, lambda member: member.run.identity)
    folders = {identity: folder_of(member.save for member in run) for identity, run in runs.items()}
    made: dict[object, Logs] = {}
    result = {}
    for member in members:
        if (places := member.save.trainer.logs(member)) is None:
            folder, shared = member.entry.afresh().parent, folders[member.run.identity]
            while len(folder.path) > len(shared):
                folder = folder.parent
            places = [around(folder)]
        key = tuple(place.path for place in places)
        result[member] = made[key] = made.get(key) or Logs(member.save.memo, places)
    return result


def _logged(places: Mapping[Member, Logs], metric: str, stored: Mapping[Save, float]) -> Scores | None:
    """None if no log has the metric."""
    members = list(places)
    spellings = members[-1].save.trainer.spellings(metric)
    series = {logs: logs.named(*spellings) for logs in dict.fromkeys(places.values())}
    if not (every := [log for logs in series.values() for log in logs]):
        return None
    readers = _readers({member: series[places[member]] for member in members})
    joined: dict[Log, _Found] = {}
    values: _Found = {}
    origins, others, rivals = list[str](), list[float](), list[Rival]()
    for log in sorted(readers, key=lambda log: sum(map(log.resumes, readers)))[::-1]:  # a resumed run's latest first
        column, scores, more, doubts = join(readers[log], log)
        fresh = {save: score for save, score in scores.items() if save not in values}
        if column == "file" or _agrees(log, fresh, stored, asked=bool(members[0].source.metrics)):
            joined, values = {log: scores} | joined, values | fresh
            doubts = doubts if fresh.keys().isdisjoint(stored) else []  # a stored score that agrees settles it
            place = f"{log.label} (by {column}{', which may be one off' * bool(doubts)})"
            origins = [_origin(metric, log.name, place)] * bool(fresh) + origins
            others, rivals = others + more, rivals + doubts
    for first, second in combinations(joined, 2):
        if shared := {*readers[first]} & {*readers[second]}:
            _refuse_conflict([member for member in members if member in shared], first, second, joined)
    remedy = f"no row of {listing(log.label for log in readers)} is at the step, epoch or name of one"
    remedy += "; add a column 'file' with the checkpoints' names"
    if not readers:
        remedy = f"{every[0].label} lies with other checkpoints; if it is this run's log, name it under 'metrics'"
    return Scores({save: score for save, score in values.items() if score is not None}, origins, others, remedy, rivals)


def _readers(offered: Mapping[Member, Sequence[Log]]) -> dict[Log, list[Member]]:
    """Each log goes to the run whose path is most like its own, unless the source names it alone."""
    offers = [(member, log, _nearness(member, log)) for member, logs in offered.items() for log in logs]
    nearest: dict[Member | Log, tuple[int, int]] = {}
    for member, log, nearness in offers:
        nearest |= {one: max(nearest.get(one, nearness), nearness) for one in (member, log)}
    owners = {(member.run.identity, log) for member, log, nearness in offers if nearness == nearest[log]}
    foreign: dict[tuple[object, Log], bool] = {}
    readers: dict[Log, list[Member]] = {}
    for member, log, nearness in offers:
        listed, pair = _is_listed(member, log), (member.run.identity, log)
        if pair not in foreign:
            foreign[pair] = not listed and log.has_other_checkpoints(member.entry)
        own = pair in owners and not foreign[pair] and (listed or nearness == nearest[member])
        if own or (listed and len(offered[member]) == 1):
            readers.setdefault(log, []).append(member)
    return readers


def _nearness(member: Member, log: Log) -> tuple[int, int]:
    """How many folders lead to both, and how many names their paths share after those."""
    own = member.entry.path.split(os.sep)[:-1]
    parts = (os.path.splitext(log.path)[0] if log.columns else log.path).split(os.sep)
    shared = len(common_prefix([own, parts]))
    return shared, len(set(own[shared:]) & set(parts[shared:]))


def _is_listed(member: Member, log: Log) -> bool:
    """Whether the source names this very log, and not only a pattern or a folder above it."""
    ends = (re.sub(r"^(\.\.?[/\\])+", "", os.path.normpath(path)) for path in member.source.metrics)
    return any(log.path == path or log.path.endswith(os.sep + path) for path in (*member.source.metrics, *ends))


def _refuse_conflict(members: Sequence[Member], first: Log, second: Log, joined: Mapping[Log, _Found]) -> None:
    """Two logs of one run agree or follow each other. Only the source can say that one overrules the other."""
    ours, theirs, newest = joined[first], joined[second], members[-1]
    both = [member for member in members if member.save in ours and member.save in theirs]
    turns = [member.save in ours for member in members if member.save in ours or member.save in theirs]
    if odd := [member for member in both if not _is_close(ours[member.save], theirs[member.save])]:
        fact = f"give {odd[0].entry} different values of '{first.name}'"
    elif not both and not newest.source.metrics and sum(a != b for a, b in pairwise(turns)) > 1:
        fact = f"both have '{first.name}', at different steps"
    else:
        return
    if _is_listed(newest, first) and _is_listed(newest, second) and (first.resumes(second) or second.resumes(first)):
        return
    logs = [log for log, scores in joined.items() if scores]
    resumed = bool(odd) and all(later.resumes(earlier) for earlier, later in pairwise(logs))
    choices = [[log.label for log in logs]] * resumed + [[log.label] for log in logs]
    remedy = "list them all if they are of one resumed run, or " * resumed + "name the log that is meant"
    changes = [{"metrics": labels} for labels in choices]
    raise newest.run.doubt(f"{first.label} and {second.label} {fact}", remedy, changes)


def _is_close(first: float | None, second: float | None) -> bool:
    """Allowing for the digits that a log or a name has dropped."""
    if first is None or second is None:
        return first is second
    digits = max(min(decimals(first), decimals(second)), 2)
    return math.isclose(first, second, rel_tol=1e-4, abs_tol=0.51 * 10**-digits)


def _agrees(log: Log, scores: _Found, stored: Mapping[Save, float], *, asked: bool) -> bool:
    """A log that contradicts the checkpoints is another run's, or has another clock. One that was asked for fails."""
    both = {save: score for save, score in scores.items() if save in stored and score is not None}
    wrong = next((save for save in both if not _is_close(both[save], stored[save])), None)
    if wrong is None or not asked:
        return wrong is None
    if len(both) == len(scores) > 2 and sorted(both, key=stored.__getitem__) == sorted(both, key=both.__getitem__):
        return True
    fact = f"it gives {wrong.entry} a {log.name} of {both[wrong]:g}, but that stores {stored[wrong]:g}"
    raise Error(log.label, fact, "remove 'metrics' to use the stored scores, or add a column 'file' with the names")
