"""Finds each checkpoint's row in a log: by its file, by its trainer's clock, or by what the evidence allows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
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
            raise Error(f"{log.label}: its {column} {key} fits both {other.entry} and {save.entry}; {_FILE_COLUMN}")
    twice = {
        a[column] for a, b in pairwise(log.rows) if column in a and a | {"score": 0} == b | {"score": 0} and a != b
    }
    if (
        len(twice) > 1
        and log.columns
        and not twice.isdisjoint(owners)
        and (column == "step" or len(twice) == len(rows))
    ):
        raise Error(f"{log.label}: it has several values of '{log.name}' for each {column}; keep one row for each")
    scores = {save: rows[key]["score"] for save, key in keys.items() if key in rows and _is_whole(rows[key], log)}
    return column, scores, [row["score"] for key, row in rows.items() if key not in owners and row["score"] is not None]


def _is_whole(row: Mapping[str, Any], log: Log) -> bool:
    """A last line with no newline was typed so, or is being written. It is the latter if its number is too short."""
    if not row.get("unterminated") or row["score"] is None:
        return True
    own, usual = _decimals(row["score"]), min((_decimals(r["score"]) for r in log.rows[:-1] if r["score"]), default=0)
    if 0 < own < usual:
        raise TooFew(f"{log.label}: its last line may be unfinished; if it is whole, end it with a newline")
    if own < usual:
        notice(f"the last line of {log.label} is unfinished, and was not read")
    return own >= usual


def _decimals(score: float) -> int:
    return len(f"{score:.6f}".rstrip("0").partition(".")[2])


def _by_file(members: Sequence[Member], log: Log) -> Joined | None:
    files = {re.sub(r"^(\./)+|/$", "", typed.replace("\\", "/")): typed for typed in log.at("file")}
    by_name = {name.rpartition("/")[2]: typed for name, typed in files.items()}
    by_name = by_name if len(by_name) == len(files) else {}
    keys = {
        m.save: next((files[n] for n in _spellings(m) if n in files), by_name.get(m.entry.name))
        for m in members
        if files
    }
    return Joined("file", keys) if any(keys.values()) else None


def _spellings(member: Member) -> Iterator[str]:
    """Its path from any folder above it, with or without the suffix, and then that of the folder around it."""
    parts = member.entry.path.replace("\\", "/").split("/")
    for start in range(len(parts)):
        yield (path := "/".join(parts[start:]))
        yield re.sub(r"(\.[A-Za-z]\w*)+$", "", path)
    yield from ("/".join(parts[start:-1]) for start in range(len(parts) - 1))


def _by_trainer(members: Sequence[Member], log: Log) -> Joined | None:
    moments = {m.save: moment for m in members if (moment := m.save.trainer.moment(m, log))}
    return Joined(next(iter(moments.values()))[0], {save: at for save, (_, at) in moments.items()}) if moments else None


def _by_evidence(members: Sequence[Member], log: Log) -> Joined | None:
    """Steps are joined with steps and epochs with epochs. A number with no label must fit just one of them."""
    placed = [member for member in members if not member.aside]
    if not placed:
        return None
    run = placed[-1].run
    own = {member.save: member.step for member in placed}
    if run.clock == "told":
        first = "epoch" if "epoch" in str(run.source.step).lower() else "step"
        return _fitting(log, [Joined(first, own), Joined("step" if first == "epoch" else "epoch", own)])
    steps = {m.save: m.step if run.clock == "step" and not m.aside else m.save.stored().step for m in members}
    if len(set(steps.values())) >= min(2, len(placed)) and (found := _fitting(log, [Joined("step", steps)])):
        return found
    epochs = {m.save: m.epoch if m.epoch is not None else m.save.stored().epoch for m in members}
    counts_saves = run.clock == "" and any(member.save.stored().counter == member.step for member in placed)
    if any(epoch is not None for epoch in epochs.values()) and (run.clock != "step" or log.columns):
        # TensorBoard calls every clock a step.
        options = [Joined("epoch", epochs), *([] if log.columns else [Joined("step", epochs)])]
    else:
        numbers = {member.save: member.number for member in placed}
        options = [
            Joined(clock, numbers)
            for clock in ("step", "epoch")
            if clock != run.clock and (log.columns or not run.clock)
        ]
    fitting = [option for option in options if _hits(log, option)]
    fitting = [option for option in fitting if _hits(log, option) == max(_hits(log, other) for other in fitting)]
    if not fitting:
        return None
    if counts_saves:
        fact = f"the number in {placed[-1].entry} counts saves, and {log.label} counts {fitting[0].column}s"
        remedy = f"have the trainer name or store each checkpoint's step, or {_FILE_COLUMN}"
        if not _is_beyond(log, fitting[0]):
            raise Ambiguous(
                fact,
                f"{remedy}; or if they are the same, say so",
                run.source,
                run.path,
                order.step_regex(fitting[0].keys),
            )
        raise Error(f"{fact}; {remedy}")
    if fact := _doubt(placed, log, fitting):
        changes = order.step_regex(fitting[0].keys)
        remedy = _FILE_COLUMN + "; or if the numbers are the log's own, say so" * bool(changes)
        raise Ambiguous(f"{log.label}: {fact}", remedy, run.source, run.path, changes)
    return fitting[0]


def _doubt(members: Sequence[Member], log: Log, fitting: Sequence[Joined]) -> str:
    column, keys = fitting[0]
    if len(fitting) > 1 and any(log.at(column).get(key) != log.at(fitting[1].column).get(key) for key in keys.values()):
        return f"the number in {members[-1].entry} could be its step or its epoch"
    own, logged = [key for key in keys.values() if key is not None], log.at(column)
    bare = members[-1].epoch is None and members[-1].save.stored().epoch is None
    if (column == "step" or bare) and _is_beyond(log, fitting[0]):
        return f"it goes on to {column} {max(logged)}, so the {max(own)} of {members[-1].entry} may count saves"
    start = min(logged) if log.first_epoch is None or column != "epoch" else log.first_epoch
    # A newest that the log does not reach yet is no evidence where an epoch 0 shows that they count alike.
    if (start == 0 and 0 not in own and max(own) == max(logged) + 1) or (
        start == 1 and 0 in own and max(own) < max(logged)
    ):
        return f"it counts from {start:g}, and the checkpoints seem to count from {1 - start:g}"
    return ""


def _is_beyond(log: Log, joined: Joined) -> bool:
    """Whether the numbers go up by one, while the log runs far past them."""
    own = sorted(key for key in joined.keys.values() if key is not None)
    dense = len(own) < 2 or min(b - a for a, b in pairwise(own)) <= 1
    return dense and bool(max(log.at(joined.column)) >= max(2 * own[-1] - 1, own[-1] + 1))


def _hits(log: Log, joined: Joined) -> int:
    return sum(key in log.at(joined.column) for key in joined.keys.values())


def _fitting(log: Log, options: Sequence[Joined]) -> Joined | None:
    return next((option for option in options if _hits(log, option)), None)
