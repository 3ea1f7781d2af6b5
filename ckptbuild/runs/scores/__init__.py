"""The score measured at each checkpoint's own step."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ckptbuild.errors import Error, listing
from ckptbuild.runs import steps
from ckptbuild.runs.member import Member
from ckptbuild.storage.entries import Entry

_Keys = list[Any]


def assign(root: str, members: Sequence[Member], metric: str) -> list[float]:
    """Set the scores of one source's members. Returns the scores logged for checkpoints that are not there."""
    if path := members[0].source.metrics:
        table = members[0].memo.recall(f"rows {metric}", Entry.at(root, path), lambda entry: _table(entry, metric))
        return _join(members, table["columns"], table["rows"], path)
    for member in members:
        member.score = _pick(member, metric)
    # A folder's name may give a setting, as in bs8_acc4. It counts only if it tells them apart, and nothing else does.
    shared = os.path.commonprefix([member.entry.spelled for member in members]).count("/")  # noqa: RUF071
    stored = any(member.score is not None for member in members)
    for member in members:
        if member.score is None:
            parts = member.entry.spelled.split("/")
            first = max(0, (len(parts) - 1 if stored else shared) - metric.count("/"))
            member.score = _from_name("/".join(parts[first:]), metric)
    present = {member.facts()["step"] for member in members}

    def logged(checkpoint: Any) -> list[tuple[int, float]]:
        from ckptbuild.runs import trainers

        history = trainers.history(trainers.stored_values(checkpoint, members[-1].entry))
        return [(step, score) for step, name, score in history if name.lower() in (metric.lower(), f"eval_{metric}")]

    return [score for step, score in members[-1].recall(f"history {metric}", logged) if step not in present]


def _table(entry: Entry, metric: str) -> dict[str, Any]:
    from ckptbuild.runs.scores import tables

    columns = tables.columns(entry)
    alike = [name for name in columns if tables.normal(name) == tables.normal(metric)]
    return {"columns": columns, "rows": tables.read(entry, metric if metric in alike or not alike else alike[0])}


def _pick(member: Member, metric: str) -> float | None:
    """A stored score, by its name in any case, by the end of its dotted path, or without the Trainer's `eval_`."""
    metrics = member.facts()["metrics"]
    if metric in metrics:
        return metrics[metric]
    for end in (f".{metric}".lower(), f".eval_{metric}".lower()):
        found = {name: score for name, score in metrics.items() if f".{name}".lower().endswith(end)}
        if len(set(found.values())) > 1:
            raise Error(f"{member.entry}: '{metric}' could be any of {listing(found)}; give the whole name")
        if found:
            return next(iter(found.values()))
    return None


def _from_name(label: str, metric: str) -> float | None:
    other = "".join(rf"(?<!{word}[-_])" for word in ("val", "valid", "train", "test"))  # val_loss is not loss
    longer = r"(?!\d+(?:[=:]|(?:[-_]\d+)+\.\d))"  # in acc1_90.5, the 1 belongs to the name
    number = r"[-_=:]?(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
    found = re.findall(rf"(?<![a-z]){other}{re.escape(metric)}{longer}{number}", label, re.IGNORECASE)
    return float(found[-1]) if found else None


def _join(members: Sequence[Member], columns: list[str], rows: list[dict[str, Any]], path: str) -> list[float]:
    for column, keys in _joins(members, columns, rows):
        scores = {row[column]: row["score"] for row in rows if row.get(column) is not None}  # a resumed run logs again
        scores = {key: score for key, score in scores.items() if score is not None}
        if not any(key in scores for key in keys):
            continue
        owners: dict[Any, Member] = {}
        for member, key in zip(members, keys, strict=True):
            member.score = scores.get(key)
            if key in scores and (other := owners.setdefault(key, member)).entry.path != member.entry.path:
                raise Error(
                    f"{path}: its {column} {key} fits both {other.entry} and {member.entry}; "
                    "add a column 'file' with their paths"
                )
        return [score for key, score in scores.items() if key not in owners]
    return []


def _joins(members: Sequence[Member], columns: list[str], rows: list[dict[str, Any]]) -> Iterator[tuple[str, _Keys]]:
    """Ways to find each member's row, surest first."""
    files = {re.sub(r"^(\./)+|/$", "", row["file"].replace("\\", "/")): row["file"] for row in rows if "file" in row}
    if files:
        by_name = {name.rpartition("/")[2]: typed for name, typed in files.items()}
        by_name = by_name if len(by_name) == len(files) else {}
        yield (
            "file",
            [next((files[n] for n in _spellings(m) if n in files), by_name.get(m.entry.name)) for m in members],
        )
    own = [member.step for member in members]
    basis, facts = members[0].basis, members[0].facts()
    logged = {row.get("step") for row in rows}
    if facts["trainer"] == "lightning" and "epoch" in columns and basis == "step":
        # Its logger counts the step in progress, and its checkpoints the steps done.
        earlier = [None if step is None else step - 1 for step in own]
        if len(logged.intersection(earlier)) >= len(logged.intersection(own)):
            yield "step", earlier
    if basis == "step":
        yield "step", own
    elif logged != {None}:
        if facts["step"] is not None and not members[0].source.step:
            yield "step", [member.facts()["step"] for member in members]
        if basis != "epoch":
            yield "step", own
    epochs = [steps.epoch_of(member) for member in members]
    if epochs[0] is None and (basis != "step" or facts["format"] == "keras"):  # an unlabelled number is the epoch
        epochs = [member.step for member in members] if basis != "step" else [_first_number(m) for m in members]
    # Keras's file names count epochs from 1, and its CSVLogger from 0.
    csv_logger = columns[:1] == ["epoch"] and "loss" in columns and columns[1:] == sorted(columns[1:])
    keras = facts["format"] == "keras" and (csv_logger or any(row.get("epoch") == 0 for row in rows))
    if (keras or (csv_logger and facts["format"] in ("tf_checkpoint", "saved_model"))) and 0 not in epochs:
        epochs = [None if epoch is None else epoch - 1 for epoch in epochs]
    yield "epoch", epochs


def _spellings(member: Member) -> Iterator[str]:
    """Its path from any folder above it, with or without the suffix."""
    parts = member.entry.path.replace("\\", "/").split("/")
    for start in range(len(parts)):
        yield (path := "/".join(parts[start:]))
        yield re.sub(r"(\.[A-Za-z]\w*)+$", "", path)


def _first_number(member: Member) -> int | None:
    return next(iter(steps.numbers(member.entry.name)), None)
