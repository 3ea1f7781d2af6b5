"""Finds each checkpoint's row in a log: by its file, by its trainer's clock, or by what the evidence allows."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from ckptbuild.errors import Error, TooFew
from ckptbuild.progress import notice
from ckptbuild.runs import order
from ckptbuild.runs.member import Member
from ckptbuild.runs.save import Save
from ckptbuild.runs.scores.logs import Log
from ckptbuild.runs.source import Ambiguous

_FILE_COLUMN = "add a column 'file' with the checkpoints' names"
type Rival = tuple[dict[Save, float | None], Ambiguous]  # the scores by another reading that fits as well


class Reading(NamedTuple):
    """A way to find rows: a column, and each checkpoint's value in it."""

    column: str
    keys: Mapping[Save, Any]
    shift: int = 0  # what may have to be added to each key
    doubt: Ambiguous | None = None  # which says so


def join(members: Sequence[Member], log: Log) -> tuple[str, dict[Save, float | None], list[float], list[Rival]]:
    """The column that was used, the members' scores, those of checkpoints that are not there, and any rival."""
    found = _by_file(members, log) or _by_trainer(members, log) or _by_evidence(members, log)
    column, keys, shift, doubt = found or Reading("", {})
    rows, owners = log.at(column), dict[Any, Save]()
    for save, key in keys.items():
        if key in rows and (other := owners.setdefault(key, save)).entry.path != save.entry.path:
            raise Error(log.label, f"its {column} {key} fits both {other.entry} and {save.entry}", _FILE_COLUMN)
    # A resumed run repeats a stretch of rows. Two kinds of score in one column repeat one row after another.
    twice = {a.get(column) for a, b in pairwise(log.rows) if a != b and a | {"score": 0} == b | {"score": 0}} - {None}
    if len(twice) > 1 and not twice.isdisjoint(owners):
        remedy = "log training and validation under different names, or keep one row for each"
        raise Error(log.label, f"it has several values of '{log.name}' for one {column}", remedy)
    scores = {save: rows[key]["score"] for save, key in keys.items() if key in rows and _is_whole(rows[key], log)}
    others = [row["score"] for key, row in rows.items() if key not in owners and row["score"] is not None]
    rivals = [({s: rows.get(key + shift, {}).get("score") for s, key in keys.items()}, doubt)] if doubt else []
    return column, scores, others, rivals


def _is_whole(row: Mapping[str, Any], log: Log) -> bool:
    """A last line with no newline was typed so, or is being written. It is the latter if its number is too short."""
    if not row.get("unterminated") or row["score"] is None:
        return True
    own, usual = decimals(row["score"]), median_low([decimals(r["score"]) for r in log.rows[:-1] if r["score"]] or [0])
    if 0 < own < usual:
        raise TooFew(log.label, "its last line may be unfinished", "if it is whole, end it with a newline")
    if own < usual:
        notice(f"the last line of {log.label} is unfinished, and was not read")
    return own >= usual


def decimals(score: float) -> int:
    return len(f"{score:.6f}".rstrip("0").partition(".")[2])


def _by_file(members: Sequence[Member], log: Log) -> Reading | None:
    files = {re.sub(r"^(\./)+|/$", "", typed.replace("\\", "/")): typed for typed in log.at("file")}
    keys = {m.save: next((files[n] for n in _spellings(m) if n in files), None) for m in members if files}
    by_name = {name.rpartition("/")[2]: typed for name, typed in files.items()}
    if not any(keys.values()) and len(by_name) == len(files):  # the run may have been moved since
        keys = {m.save: typed for m in members if (typed := by_name.get(m.entry.name)) and not _exists(typed, m)}
    return Reading("file", keys) if any(keys.values()) else None


def _exists(typed: str, member: Member) -> bool:
    """Whether a path leads to another run's file, from any folder above this checkpoint."""
    paths = (folder / typed for folder in Path(member.entry.path).parents)
    return any(os.path.exists(path) and os.path.realpath(path) != os.path.realpath(member.entry.path) for path in paths)


def _spellings(member: Member) -> Iterator[str]:
    """Its path from any folder above it, with or without the suffix, and then that of the folder around it."""
    parts = member.entry.path.replace("\\", "/").split("/")
    for start in range(len(parts)):
        yield (path := "/".join(parts[start:]))
        yield re.sub(r"(\.[A-Za-z]\w*)+$", "", path)
    yield from ("/".join(parts[start:-1]) for start in range(len(parts) - 1))


def _by_trainer(members: Sequence[Member], log: Log) -> Reading | None:
    moments = {m.save: moment for m in members if (moment := m.save.trainer.moment(m, log))}
    if not moments:
        return None
    reading = Reading(next(iter(moments.values()))[0], {save: at for save, (_, at) in moments.items()})
    return None if _ends_early(log, reading) else reading


def _by_evidence(members: Sequence[Member], log: Log) -> Reading | None:
    """Steps are joined with steps and epochs with epochs. A number with no label must fit just one of them."""
    if not (placed := [member for member in members if not member.aside]):
        return None
    run = placed[-1].run
    if run.clock == "told":
        columns = ("epoch", "step") if "epoch" in str(run.source.step).lower() else ("step", "epoch")
        options = (_reading(column, placed, lambda member: member.step) for column in columns)
        return next((option for option in options if _hits(log, option)), None)
    steps = _reading("step", members, lambda m: m.step if run.clock == "step" and not m.aside else m.save.stored().step)
    if len(set(steps.keys.values())) >= min(2, len(placed)) and _hits(log, steps) and not _ends_early(log, steps):
        return _aligned(placed[-1], log, steps, epochs=False)
    if not (fitting := _without_steps(members, placed, log)):
        return None
    if fact := _other_clock(placed[-1], log, fitting):
        raise _refusal(placed[-1], log, fitting[0], fact)
    return _aligned(placed[-1], log, fitting[0], epochs=True)


def _reading(column: str, members: Sequence[Member], key: Callable[[Member], Any]) -> Reading:
    return Reading(column, {member.save: value for member in members if (value := key(member)) is not None})


def _refusal(newest: Member, log: Log, reading: Reading, fact: str) -> Ambiguous:
    changes, stored = order.step_regex(reading.keys), newest.save.stored()
    if not changes and reading.keys.get(newest.save) == stored.epoch and "epoch" in stored.keys:
        changes = [{"step": stored.keys["epoch"]}]
    remedy = f"list the scores in a table with a column 'file'{'; or if they count alike, say so' * bool(changes)}"
    return newest.run.doubt(f"{log.label}: {fact}", remedy, changes)


def _without_steps(members: Sequence[Member], placed: Sequence[Member], log: Log) -> list[Reading]:
    """The readings that fit the most rows. TensorBoard calls every clock a step."""
    column = "epoch" if log.columns else "step"
    options = [_reading(column, members, lambda member: _epoch(member, log.ends[column][0]))]
    if not options[0].keys and not placed[-1].run.clock:
        options = [_reading(clock, placed, lambda member: member.number) for clock in ("step", "epoch")]
    most = max(_hits(log, option) for option in options)
    return [option for option in options if _hits(log, option) == most > 0]


def _epoch(member: Member, first: float | None) -> int | None:
    """Where its name and its stored epoch are one apart, one counts from 0 and one from 1, and the log says which."""
    if first in (0, 1) and (both := _both_epochs(member)):
        return both[first == 1]
    return member.save.stored().epoch if member.epoch is None else member.epoch


def _both_epochs(member: Member) -> list[int]:
    named, stored = member.number, member.save.stored().epoch
    return sorted([named, stored]) if named is not None and stored is not None and abs(named - stored) == 1 else []


def _other_clock(newest: Member, log: Log, fitting: Sequence[Reading]) -> str:
    """Why the checkpoints' numbers may count something else than the log does."""
    column, keys, *_ = fitting[0]
    if not newest.run.clock and newest.save.stored().counter == keys.get(newest.save) is not None:
        return f"it counts {column}s, and the number in {newest.entry} counts saves"
    if len(fitting) > 1 and any(log.at(column).get(key) != log.at(fitting[1].column).get(key) for key in keys.values()):
        return f"the number in {newest.entry} could be its step or its epoch"
    own, end = set(keys.values()), max(log.at(column))
    dense = len(own) < 2 or any(key + 1 in own for key in own)  # as a count of saves is
    beyond = end >= max(2 * max(own) - 1, max(own) + 1) if dense else end >= 2 * max(own) + 2
    if beyond and (column == "step" or (dense and newest.epoch is None and newest.save.stored().epoch is None)):
        return f"it goes on to {column} {end}, so the {max(own)} of {newest.entry} may count something else"
    return ""


def _aligned(newest: Member, log: Log, reading: Reading, *, epochs: bool) -> Reading:
    """A log that counts from 0 may have checkpoints that count from 1, and the other way round."""
    first, last = log.ends[reading.column]
    if first not in (0, int(epochs)):
        return reading
    chosen = epochs and _both_epochs(newest)  # then the other of the two is the rival
    shift = (1 if first else -1) * (-1 if chosen else 1)
    other = Reading(reading.column, {save: key + shift for save, key in reading.keys.items()})
    lead = _hits(log, reading) - _hits(log, other)
    vouched = not epochs or chosen or newest.save.trainer.first_epoch == first
    if lead > 0 or (lead == 0 and (vouched or _counts_alike(log, reading, other))):
        return reading
    if len(shifted := set(other.keys.values())) == last - first + 1 > 2 and (min(shifted), max(shifted)) == (
        first,
        last,
    ):
        notice(f"{log.label} counts from {first}, and the checkpoints from {first - shift}")
        return other
    fact = f"it counts from {first}, and the checkpoints may count from {first - shift}"
    return reading._replace(shift=shift, doubt=_refusal(newest, log, reading, fact))


def _counts_alike(log: Log, reading: Reading, other: Reading) -> bool:
    """Where both find as many rows: whether the first better explains which checkpoints the trainer kept."""
    (first, last), (own, theirs) = log.ends[reading.column], (sorted({*r.keys.values()}) for r in (reading, other))
    gap, *uneven = {b - a for a, b in pairwise(own)} or {1}
    period = gap if not uneven and gap > (1 if own[2:] else 4) else 0
    # The last few, or one after every so many epochs.
    timed, rival = (keys[-1] == last or (period and (keys[0] + 1 - first) % period == 0) for keys in (own, theirs))
    best = _are_best(log, reading.column, own)
    favoured = timed or (best and uneven) or (not rival and (best or own[0] == first))
    return own[0] == first == 0 or (bool(favoured) and not _are_best(log, reading.column, theirs))


def _are_best(log: Log, column: str, keys: Sequence[int]) -> bool:
    """Whether they are the best few, or each beat all before it. The first score is taken to be a bad one."""
    scores = {key: row["score"] for key, row in log.at(column).items() if row["score"] is not None}
    rising = bool(scores) and scores[min(scores)] <= median_low(scores.values())
    ranked = sorted(scores, key=scores.__getitem__, reverse=rising)
    records = list(dict.fromkeys(accumulate(ranked, min)))
    return keys in (sorted(ranked[: len(keys)]), sorted(records[: len(keys)]))


def _ends_early(log: Log, reading: Reading) -> bool:
    """Whether what it calls steps are epochs: they stop far short of the checkpoints', and go up more finely."""
    own, logged = set(reading.keys.values()), log.at(reading.column)
    finer = any(key > min(own) and key not in own for key in logged) and (not log.columns or log.interval("step") == 1)
    return reading.column == "step" and finer and 2 * max(logged) <= max(own)


def _hits(log: Log, reading: Reading) -> int:
    return sum(key in log.at(reading.column) for key in reading.keys.values())
