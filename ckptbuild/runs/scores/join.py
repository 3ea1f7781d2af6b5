"""Finds each checkpoint's row in a log: by its file, by its trainer's clock, or by what the evidence allows."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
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


class Joined(NamedTuple):
    column: str
    keys: Mapping[Save, Any]


def join(members: Sequence[Member], log: Log) -> tuple[str, dict[Save, float | None], list[float]]:
    """The column that was used, the members' scores, and the scores of checkpoints that are not there."""
    found = _by_file(members, log) or _by_trainer(members, log) or _by_evidence(members, log)
    if found is None:
        return "", {}, []
    column, keys = found
    rows, owners = log.at(column), dict[Any, Save]()
    for save, key in keys.items():
        if key in rows and (other := owners.setdefault(key, save)).entry.path != save.entry.path:
            raise Error(log.label, f"its {column} {key} fits both {other.entry} and {save.entry}", _FILE_COLUMN)
    # A resumed run repeats a stretch of rows. Two kinds of score in one column repeat one row after another.
    twice = {a.get(column) for a, b in pairwise(log.rows) if a != b and a | {"score": 0} == b | {"score": 0}} - {None}
    if len(twice) > 1 and not twice.isdisjoint(owners):
        raise Error(
            log.label,
            f"it has several values of '{log.name}' for one {column}",
            "log training and validation under different names, or keep one row for each",
        )
    scores = {save: rows[key]["score"] for save, key in keys.items() if key in rows and _is_whole(rows[key], log)}
    return column, scores, [row["score"] for key, row in rows.items() if key not in owners and row["score"] is not None]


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


def _by_file(members: Sequence[Member], log: Log) -> Joined | None:
    files = {re.sub(r"^(\./)+|/$", "", typed.replace("\\", "/")): typed for typed in log.at("file")}
    keys = {m.save: next((files[n] for n in _spellings(m) if n in files), None) for m in members if files}
    by_name = {name.rpartition("/")[2]: typed for name, typed in files.items()}
    if not any(keys.values()) and len(by_name) == len(files):  # the run may have been moved since
        keys = {m.save: typed for m in members if (typed := by_name.get(m.entry.name)) and not _exists(typed, m)}
    return Joined("file", keys) if any(keys.values()) else None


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


def _by_trainer(members: Sequence[Member], log: Log) -> Joined | None:
    moments = {m.save: moment for m in members if (moment := m.save.trainer.moment(m, log))}
    if not moments:
        return None
    joined = Joined(next(iter(moments.values()))[0], {save: at for save, (_, at) in moments.items()})
    return None if _ends_early(log, joined) else joined


def _by_evidence(members: Sequence[Member], log: Log) -> Joined | None:
    """Steps are joined with steps and epochs with epochs. A number with no label must fit just one of them."""
    placed = [member for member in members if not member.aside]
    if not placed:
        return None
    run = placed[-1].run
    if run.clock == "told":
        columns = ("epoch", "step") if "epoch" in str(run.source.step).lower() else ("step", "epoch")
        options = (Joined(column, {member.save: member.step for member in placed}) for column in columns)
        return next((option for option in options if _hits(log, option)), None)
    steps = Joined(
        "step", {m.save: m.step if run.clock == "step" and not m.aside else m.save.stored().step for m in members}
    )
    if len(set(steps.keys.values())) >= min(2, len(placed)) and _hits(log, steps) and not _ends_early(log, steps):
        fitting, fact = [steps], _off_by_one(log, steps, epochs=False)
    elif fitting := _without_steps(members, placed, log):
        fact = _doubt(placed, log, fitting)
    else:
        return None
    if not fact:
        return fitting[0]
    keys, stored = fitting[0].keys, placed[-1].save.stored()
    changes = order.step_regex(keys)
    if not changes and keys[placed[-1].save] == stored.epoch and "epoch" in stored.keys:
        changes = [{"step": stored.keys["epoch"]}]
    remedy = f"list the scores in a table with a column 'file'{'; or if they count alike, say so' * bool(changes)}"
    raise Ambiguous(f"{log.label}: {fact}", remedy, run.source, run.path, changes)


def _without_steps(members: Sequence[Member], placed: Sequence[Member], log: Log) -> list[Joined]:
    """The readings that fit the most rows. TensorBoard calls every clock a step."""
    epochs = {member.save: _epoch(member, log) for member in members}
    if any(epoch is not None for epoch in epochs.values()):
        options = [Joined("epoch" if log.columns else "step", epochs)]
    else:
        numbers = {member.save: member.number for member in placed}
        options = [] if placed[-1].run.clock else [Joined(clock, numbers) for clock in ("step", "epoch")]
    most = max((_hits(log, option) for option in options), default=0)
    return [option for option in options if _hits(log, option) == most > 0]


def _epoch(member: Member, log: Log) -> int | None:
    """Where its name and its stored epoch are one apart, one counts from 0 and one from 1, and the log says which."""
    named, stored = member.number if member.epoch is None else member.epoch, member.save.stored().epoch
    if named is not None and stored is not None and abs(named - stored) == 1 and _start(log) in (0, 1):
        return max(named, stored) if _start(log) else min(named, stored)
    return stored if member.epoch is None else member.epoch


def _start(log: Log) -> float | None:
    return min(log.at("step"), default=None) if log.first_epoch is None else log.first_epoch


def _doubt(members: Sequence[Member], log: Log, fitting: Sequence[Joined]) -> str:
    newest, (column, keys) = members[-1], fitting[0]
    if not newest.run.clock and newest.save.stored().counter == keys[newest.save] is not None:
        return f"it counts {column}s, and the number in {newest.entry} counts saves"
    if len(fitting) > 1 and any(log.at(column).get(key) != log.at(fitting[1].column).get(key) for key in keys.values()):
        return f"the number in {newest.entry} could be its step or its epoch"
    own, end = {key for key in keys.values() if key is not None}, max(log.at(column))
    dense = len(own) < 2 or any(key + 1 in own for key in own)  # as a count of saves is
    beyond = end >= max(2 * max(own) - 1, max(own) + 1) if dense else end >= 2 * max(own) + 2
    if beyond and (column == "step" or (dense and newest.epoch is None and newest.save.stored().epoch is None)):
        return f"it goes on to {column} {end}, so the {max(own)} of {newest.entry} may count something else"
    return _off_by_one(log, fitting[0], epochs=True)


def _off_by_one(log: Log, joined: Joined, *, epochs: bool) -> str:
    """Whether the checkpoints end one after a log that counts from 0, or one before a log that counts from 1."""
    own, logged = {key for key in joined.keys.values() if key is not None}, log.at(joined.column)
    start, lead = _start(log) if joined.column == "epoch" else min(logged), max(logged) - max(own)
    # A newest that the log does not reach yet is no evidence where an epoch 0 shows that they count alike.
    late = start == 0 and 0 not in own and lead == -1
    early = start == 1 and epochs and (lead > 0 if 0 in own else lead == 1 and max(own) - 1 in own)
    return f"it counts from {start:g}, and the checkpoints may count from {int(late)}" if late or early else ""


def _ends_early(log: Log, joined: Joined) -> bool:
    """Whether what it calls steps are epochs: they stop far short of the checkpoints', and go up more finely."""
    own, logged = {key for key in joined.keys.values() if key is not None}, log.at(joined.column)
    finer = any(key > min(own) and key not in own for key in logged) and (not log.columns or log.interval("step") == 1)
    return joined.column == "step" and finer and 2 * max(logged) <= max(own)


def _hits(log: Log, joined: Joined) -> int:
    return sum(key in log.at(joined.column) for key in joined.keys.values())
