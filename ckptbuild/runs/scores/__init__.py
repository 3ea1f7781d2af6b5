"""The score measured at each checkpoint's own step. A metric's name is resolved once for a run, and whole."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptbuild.errors import BadFile, Error, listing, suggest
from ckptbuild.progress import notice
from ckptbuild.runs.member import Member
from ckptbuild.runs.save import Save
from ckptbuild.runs.scores.join import join
from ckptbuild.runs.scores.logs import Log, Logs, around
from ckptbuild.runs.source import Ambiguous
from ckptbuild.storage import globs
from ckptbuild.storage.entries import Entry


class Scores(NamedTuple):
    values: dict[Save, float]
    origins: list[str]  # where they come from, for the user
    others: Sequence[float] = ()  # those logged for checkpoints that are not there
    remedy: str = ""  # if there are none


def measure(root: str, members: Sequence[Member], metric: str) -> Scores:
    """From the source's `metrics`; else from what the trainer stored, the file's name, or the logs beside the run."""
    groups: dict[object, list[Member]] = {}
    for member in members:
        groups.setdefault(id(member.source), []).append(member)
    parts = [_of_source(root, group, metric) for group in groups.values()]
    return Scores(
        {save: score for part in parts for save, score in part.values.items()},
        list(dict.fromkeys(origin for part in parts for origin in part.origins)),
        [score for part in parts for score in part.others],
        parts[-1].remedy,
    )


def _of_source(root: str, members: list[Member], metric: str) -> Scores:
    spellings = list(dict.fromkeys(members[-1].save.trainer.spellings(metric)))
    stored = _stored(members, spellings)
    lagging = any(member.save.stored().lagging for member in members)
    if members[0].source.metrics:
        logs = given_logs(root, members[0])
        found = _logged(members, dict.fromkeys(members, logs), spellings, {} if lagging else stored.values)
        if found is None:
            place, known = listing(table.label for table in logs.tables) or "its logs", logs.names()
            if known:
                raise BadFile(f"{place}: it has no column '{metric}'; {suggest(metric, known)}")
        return found or Scores({}, [], (), f"{listing(members[0].source.metrics)} has no scores yet")
    named = _in_names([member for member in members if member.save not in stored.values], metric, bool(stored.values))
    own = Scores(named | stored.values, stored.origins + ["the names"] * bool(named), stored.others)
    if not lagging and (
        len(own.values) == len(members) or (own.values and members[-1].save.trainer.logs(members[-1]) is None)
    ):
        return own
    nearby = nearby_logs(members)
    found = _logged(members, nearby, spellings, {} if lagging else own.values)
    if found and found.values:
        return found if lagging else Scores(found.values | own.values, own.origins + found.origins, found.others)
    if lagging and own.values:
        notice(f"the trainer saved between evaluations, so a stored '{metric}' is that of the evaluation before it")
    known = [*members[-1].save.facts().metrics, *(name for logs in {*nearby.values()} for name in logs.names())]
    remedy = found.remedy if found else suggest(metric, known) if known else "give the source a 'metrics' file"
    return own._replace(remedy=remedy)


def _stored(members: Sequence[Member], spellings: Sequence[str]) -> Scores:
    """By the name in any case, or by the end of its dotted path. A damaged checkpoint might have had the best."""
    metrics = {member.save: member.save.facts().metrics for member in members}
    known = dict.fromkeys(
        [*(name for own in metrics.values() for name in own), *members[-1].save.facts().more.get("names", [])]
    )
    for spelling in spellings:
        alike = (
            [spelling] if spelling in known else [n for n in known if f".{n}".lower().endswith(f".{spelling}".lower())]
        )
        columns = [{save: own[name] for save, own in metrics.items() if name in own} for name in alike]
        if any(column != columns[0] for column in columns):
            raise Error(f"{members[-1].entry}: '{spelling}' could be any of {listing(alike)}; give the whole name")
        if columns:
            steps = {member.save.facts().step for member in members}
            others = [
                score for step, score in members[-1].save.trainer.logged(members[-1], alike[0]) if step not in steps
            ]
            return Scores(columns[0], [f"the stored {alike[0]}"], others)
    return Scores({}, [])


def _in_names(members: Sequence[Member], metric: str, stored: bool) -> dict[Save, float]:
    """A folder's name may give a setting, as in bs8_acc4. It counts only where nothing else tells them apart."""
    paths = [member.entry.spelled for member in members]
    shared = os.path.commonprefix(paths).count("/")  # noqa: RUF071
    other = "".join(
        rf"(?<!{word}[-_])" for word in ("val", "valid", "train", "test", "eval", "ema")
    )  # val_loss is not loss
    longer = r"(?!\d+(?:[=:]|(?:[-_]\d+)+\.\d))"  # in acc1_90.5, the 1 belongs to the name
    number = r"[-_=:]?(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
    pattern = re.compile(rf"([a-z]_)?(?<![a-z]){other}{re.escape(metric)}{longer}{number}", re.IGNORECASE)
    scores = {}
    for member, path in zip(members, paths, strict=True):
        parts = path.split("/")
        found = pattern.findall("/".join(parts[max(0, (len(parts) - 1 if stored else shared) - metric.count("/")) :]))
        values = [value for prefix, value in found if not prefix][-1:] or list(
            dict.fromkeys(value for _, value in found)
        )
        if len(values) > 1:
            raise Error(f"{member.entry}: its name has several scores that end in '{metric}'; give the whole name")
        if values:
            scores[member.save] = float(values[0])
    return scores


def given_logs(root: str, member: Member) -> Logs:
    places: list[Entry] = []
    for path in member.source.metrics:
        if not (found := [entry for entry in globs.expand(root, path) if entry.exists()]):
            raise BadFile(f"{Entry.at(root, path)}: no such metrics file; check 'metrics' on the source")
        places += sorted(found, key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.path))
    return Logs(member.save.memo, places)


def nearby_logs(members: Sequence[Member]) -> dict[Member, Logs]:
    """The trainer's own logs, or TensorBoard's in the folder of each run."""
    folders: dict[object, str] = {}
    for member in members:
        own = os.path.dirname(member.entry.path) + os.sep
        folders[member.run.identity] = os.path.commonprefix([folders.get(member.run.identity, own), own])  # noqa: RUF071
    made: dict[object, Logs] = {}
    result = {}
    for member in members:
        if (places := member.save.trainer.logs(member)) is None:
            folder, shared = member.entry.afresh().parent, folders[member.run.identity].rpartition(os.sep)[0]
            while len(folder.path) > len(shared):
                folder = folder.parent
            places = [around(folder)]
        key = tuple(place.path for place in places)
        result[member] = made[key] = made.get(key) or Logs(member.save.memo, places)
    return result


def _logged(
    members: Sequence[Member], places: Mapping[Member, Logs], spellings: Sequence[str], stored: Mapping[Save, float]
) -> Scores | None:
    """None if no log has the metric."""
    series = {
        logs: next(filter(None, (list(logs.named(name)) for name in spellings)), []) for logs in {*places.values()}
    }
    readers: dict[Log, list[Member]] = {}
    for member in members:
        for log in _nearest(member, series[places[member]]):
            readers.setdefault(log, []).append(member)
    if not readers:
        return None
    values: dict[Save, tuple[float | None, Log]] = {}
    origins, others = [], []
    for log, own in readers.items():
        column, scores, more = join(own, log)
        if column != "file":
            _check(log, column, scores, stored)
        for member in (member for member in own if member.save in scores):
            score, (before, rival) = scores[member.save], values.get(member.save, (None, log))
            if rival is not log and not _is_close(before, score) and not _is_later(member, rival, log):
                fact = f"{rival.label} and {log.label} give {member.entry} different values of '{spellings[0]}'"
                changes = [{"metrics": [one.label]} for one in readers]
                raise Ambiguous(fact, "name the log that is meant", member.source, member.run.path, changes)
            values[member.save] = score, log
        origins += [f"{log.name} in {log.label}, by {column}"] * bool(scores)
        others += more
    remedy = f"no row of {listing(log.label for log in readers)} is at the step, epoch or name of one"
    remedy += "; add a column 'file' with the checkpoints' names"
    return Scores({save: score for save, (score, _) in values.items() if score is not None}, origins, others, remedy)


def _nearest(member: Member, logs: Sequence[Log]) -> Iterator[Log]:
    """Of the logs of several runs, those whose paths have the most in common with the checkpoint's."""
    own = member.entry.path.split(os.sep)[:-1]

    def nearness(log: Log) -> tuple[int, int]:
        parts = [
            os.path.splitext(part)[0] if part == os.path.basename(log.path) else part for part in log.path.split(os.sep)
        ]
        shared = len(os.path.commonprefix([own, parts]))  # noqa: RUF071
        return shared, len(set(own[shared:]) & set(parts[shared:]))

    return (log for log in logs if len(logs) == 1 or log.at("file") or nearness(log) == max(map(nearness, logs)))


def _is_later(member: Member, first: Log, second: Log) -> bool:
    """Whether the source lists the second after the first, as the log of a resumed run."""
    listed = [os.path.normpath(path) for path in member.source.metrics]
    return all(any(log.path.endswith(os.sep + path.lstrip(os.sep)) for path in listed) for log in (first, second))


def _is_close(first: float | None, second: float | None) -> bool:
    """Allowing for the digits that a log or a name has dropped."""
    if first is None or second is None:
        return first is second
    digits = min(len(f"{score:.6f}".rstrip("0").partition(".")[2]) for score in (first, second))
    return math.isclose(first, second, rel_tol=1e-4, abs_tol=0.51 * 10 ** -max(digits, 2))


def _check(log: Log, column: str, scores: Mapping[Save, float | None], stored: Mapping[Save, float]) -> None:
    """A log that contradicts the checkpoints is another run's, or has another clock."""
    both = [save for save, score in scores.items() if save in stored and score is not None]
    wrong = [save for save in both if not _is_close(scores[save], stored[save])]
    same_order = len(both) == len(scores) > 2 and sorted(both, key=stored.__getitem__) == sorted(
        both, key=lambda s: scores[s] or 0
    )
    if wrong and not same_order:
        raise Error(
            f"{log.label}: by its {column}, {wrong[0].entry} has {log.name} {scores[wrong[0]]:g}, but it stores "
            f"{stored[wrong[0]]:g}; remove 'metrics' to use the stored scores, or add a column 'file' with the names"
        )
