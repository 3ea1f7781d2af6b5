"""A run's logs, tables and TensorBoard's alike, as named series of scores."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any

from ckptbuild.errors import BadFile
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.memo import Memo
from ckptbuild.storage.prefixes import common_prefix

_DEPTH, _MOST_LOOKS = 4, 3000
# A folder of this name holds only a run's checkpoints, so the run's logs may lie beside it.
_CHECKPOINTS = re.compile(r"(saved?_?)?(checkpoint|ckpt|model|weight|save|snapshot)s?", re.IGNORECASE)
_SAVED = re.compile(rf"{_CHECKPOINTS.pattern}|checkpoint-\d+|.*\.(pth?|ckpt|safetensors|keras|h5)", re.IGNORECASE)


class Log:
    """One metric in one table, or in one folder of event files."""

    def __init__(self, entry: Entry, name: str, rows: list[dict[str, Any]], columns: Sequence[str] = ()) -> None:
        self.entry, self.path, self.label = entry, entry.path, entry.label
        self.name = name  # of its column or tag
        self.rows = rows  # in the order of writing, each with a score and any of file, step and epoch
        self.columns = columns  # none for TensorBoard's
        self._at: dict[str, dict[Any, dict[str, Any]]] = {}
        self.clocks = {clock for clock in ("step", "epoch") if self.at(clock)}
        self.ends = {clock: _ends(self.at(clock)) for clock in ("step", "epoch")}  # the first and the last

    def at(self, column: str) -> dict[Any, dict[str, Any]]:
        """The rows by their value in a column. A resumed run logs again, and the later row counts."""
        if column not in self._at:
            self._at[column] = {row[column]: row for row in self.rows if column in row}
        return self._at[column]

    def interval(self, column: str) -> float | None:
        return min((b - a for a, b in pairwise(sorted(self.at(column)))), default=None)

    def resumes(self, other: Log) -> bool:
        """Whether it starts later than another, and logs as often."""
        return any(
            min(self.at(clock)) > min(other.at(clock))
            and len({self.interval(clock), other.interval(clock)} - {None}) < 2
            for clock in self.clocks & other.clocks
        )

    def has_other_checkpoints(self, checkpoint: Entry) -> bool:
        """Whether it lies with checkpoints of its own, in a folder that does not hold this one."""
        folder = self.entry.afresh().parent if self.columns else self.entry.afresh()
        for _ in range(3):
            if checkpoint.path.startswith(os.path.join(folder.path, "")):
                break
            if any(_SAVED.fullmatch(name) and ("." in name or (folder / name).is_folder()) for name in folder.names()):
                return True
            folder = folder.parent
        return False


class Logs:
    """What some tables, event files and folders of event files hold."""

    def __init__(self, memo: Memo, places: Sequence[Entry]) -> None:
        self.memo = memo
        self.tables: list[Entry] = []
        self.events: dict[str, tuple[Entry, str, list[Entry]]] = {}  # by path: a folder, its name, and its files
        for place in places:
            if place.is_folder():
                for folder, name, files in _event_folders(place):
                    self.events.setdefault(folder.path, (folder, name, files))
            elif "tfevents" in place.name:
                self.events.setdefault(place.parent.path, (place.parent, "", []))[2].append(place)
            elif place.exists():
                self.tables.append(place)

    def columns(self, table: Entry) -> list[str]:
        return self.memo.recall("columns", table, _table)

    def _tags(self, file: Entry) -> list[str]:
        return self.memo.recall("tags", file, lambda entry: list(self._scalars(entry)))

    def _scalars(self, file: Entry) -> dict[str, list[list[Any]]]:
        from ckptbuild.runs.scores import tensorboard

        key = f"scalars {file.path}"  # for this build only, since it may be large
        scalars: dict[str, list[list[Any]]] | None = self.memo.get(key, file.seen)
        if scalars is None:
            scalars = tensorboard.read(file)
            self.memo.recent[key] = scalars, dict(file.seen)
        return scalars

    def names(self) -> list[str]:
        """A tag has only those folders in its name that tell it from the others."""
        shared = common_prefix([name for _, name, _ in self.events.values()]).rfind("/") + 1
        tags = (name[shared:] + tag for _, name, files in self.events.values() for f in files for tag in self._tags(f))
        return list(dict.fromkeys([*(column for table in self.tables for column in self.columns(table)), *tags]))

    def named(self, *spellings: str) -> list[Log]:
        """Each series with the first of these names that any has."""
        return next(filter(None, (list(self._named(name)) for name in spellings)), [])

    def _named(self, metric: str) -> Iterator[Log]:
        """The folders in a tag's name may be left out, from the outermost."""
        for table in self.tables:
            columns = self.columns(table)
            alike = [metric] if metric in columns else [name for name in columns if normal(name) == normal(metric)]
            if len(alike) > 1:
                raise BadFile(table, f"'{metric}' could be either '{alike[0]}' or '{alike[1]}'", "give the exact name")
            if alike:
                log = Log(table, alike[0], self._rows(table, alike[0]), columns)
                if "epoch" in log.clocks and "loss" in columns:  # training may log epochs that have no such score
                    every = (*self._rows(table, "loss"), *log.rows)
                    log.ends["epoch"] = _ends({row["epoch"] for row in every if "epoch" in row})
                yield log
        for folder, name, files in self.events.values():
            wholes = (outer + metric for outer in ("", *(name[: found.end()] for found in re.finditer("/", name))))
            for tag in dict.fromkeys(whole.removeprefix(name) for whole in wholes if whole.startswith(name)):
                points = [point for file in files if tag in self._tags(file) for point in self._points(file, tag)]
                if points := sorted(points, key=lambda point: point[2]):
                    yield Log(folder, tag, [{"step": step, "score": score} for step, score, _ in points])

    def _rows(self, table: Entry, column: str) -> list[dict[str, Any]]:
        return self.memo.recall(f"column {column}", table, lambda entry: _table(entry, column))

    def _points(self, file: Entry, tag: str) -> list[list[Any]]:
        return self.memo.recall(f"tag {tag}", file, lambda entry: self._scalars(entry).get(tag, []))


def _table(entry: Entry, column: str | None = None) -> list[Any]:
    from ckptbuild.runs.scores import tables

    return tables.columns(entry) if column is None else tables.read(entry, column)


def _ends(values: Collection[Any]) -> tuple[Any, Any]:
    return min(values, default=None), max(values, default=None)


def normal(name: str) -> str:
    """A column's name without the differences of case and spacing."""
    return re.sub(r"\s+", "_", name.strip().lower())


def _event_folders(top: Entry) -> Iterator[tuple[Entry, str, list[Entry]]]:
    pending, looks = [(top.afresh(), "")], 0
    while pending and looks < _MOST_LOOKS:
        folder, name = pending.pop(0)
        every = [inner for inner in folder.names() if not inner.startswith(".")]
        if files := [(folder / inner).afresh() for inner in every if is_event_file(os.path.basename(inner))]:
            yield folder, name, files
        for inner in every if name.count("/") < _DEPTH else ():
            if not re.search(r"\.[A-Za-z]\w{0,10}$", inner) and (looks := looks + 1) and (folder / inner).is_folder():
                pending.append(((folder / inner).afresh(), f"{name}{inner}/"))


def around(folder: Entry) -> Entry:
    """The folder of a run, given that of its checkpoints."""
    return folder.parent if _CHECKPOINTS.fullmatch(folder.name) else folder


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.startswith(".") and not name.endswith(".profile-empty")
