"""A metrics file, CSV or JSON Lines, as people and loggers save it."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator
from typing import Any, TypedDict

from ckptbuild.errors import BadFile, suggest
from ckptbuild.storage.entries import Entry

_KEYS = {
    "file": ("file", "filename", "file_name", "path", "checkpoint", "ckpt", "name", "model"),
    "step": (
        "step",
        "global_step",
        "steps",
        "_step",
        "iter",
        "iteration",
        "iterations",
        "update",
        "updates",
        "num_updates",
    ),
    "epoch": ("epoch", "epochs"),
}
_BLANKS = {"", "-", "--", "na", "n/a", "#n/a", "nan", "none", "null"}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,. '\u00a0\u202f])\d{3}(\1\d{3})*")
_Row = tuple[int, dict[str, Any]]


class Table(TypedDict):
    columns: list[str]
    rows: list[dict[str, Any]]  # the score and any of file, step and epoch, for each row that has a score


def read(entry: Entry, metric: str) -> Table:
    if not entry.is_file():
        raise BadFile(f"{entry}: no such metrics file; check 'metrics' on the source")
    try:
        text = entry.read().decode("utf-8-sig")
        rows = list(_json_rows(entry, text) if text.lstrip().startswith("{") else _csv_rows(entry, text))
    except UnicodeError as error:
        raise BadFile(f"{entry}: not UTF-8 text; save it again as UTF-8") from error
    except csv.Error as error:
        raise BadFile(f"{entry}: not CSV ({error}); check 'metrics' on the source") from error
    columns = list(dict.fromkeys(name for _, row in rows for name in row))
    keys = {kind: name for kind, names in _KEYS.items() if (name := next((n for n in names if n in columns), None))}
    wanted = _normal(metric)
    if rows and not keys:
        raise BadFile(f"{entry}: no column names the step, the epoch or the file; add one called step, epoch or file")
    if rows and wanted not in columns:
        raise BadFile(f"{entry}: it has no column '{metric}'; {suggest(wanted, columns)}")
    cells = [(line, row) for line, row in rows if str(row.get(wanted)).strip().lower() not in _BLANKS]
    # A mark is surely the decimal one if any score has it where thousands cannot be meant.
    decimal_comma = any(
        "," in str(row[wanted]) and not _GROUPED.fullmatch(str(row[wanted]).strip()) for _, row in cells
    )
    result = []
    for line, row in cells:
        place = f"{entry}:{line}"
        if math.isfinite(score := _score(row[wanted], place, decimal_comma)):
            present = {
                kind: str(row[name]).strip()
                for kind, name in keys.items()
                if str(row.get(name)).strip().lower() not in _BLANKS
            }
            result.append({"score": score} | {k: v if k == "file" else _count(v, place) for k, v in present.items()})
    return Table(columns=columns, rows=result)


def _normal(name: str) -> str:
    return re.sub(r"\s+", "_", name.strip().lower())


def _json_rows(entry: Entry, text: str) -> Iterator[_Row]:
    lines = text.splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, {_normal(name): value for name, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            if number < len(lines) or line.endswith("\n"):  # else the logger is still writing it
                raise BadFile(f"{entry}:{number}: not a JSON object; each line must hold one") from error


def _csv_rows(entry: Entry, text: str) -> Iterator[_Row]:
    """The header is the first line that, split at some separator, names a key column."""
    known = {name for names in _KEYS.values() for name in names}
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(lines[:50]):
        for separator in ",;\t|":
            header = [
                _normal(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            ]
            if sum(map(bool, header)) > 1 and known.intersection(header):
                reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
                for cells in reader:
                    number = start + 1 + reader.line_num
                    if any(cell.strip() for cell in cells[len(header) :]):
                        raise BadFile(
                            f"{entry}:{number}: more cells than the header has; quote a value that holds '{separator}'"
                        )
                    if any(cell.strip() for cell in cells) and [_normal(cell) for cell in cells] != header:
                        yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
                return
    if text.lstrip().startswith("["):
        raise BadFile(f"{entry}: a JSON array, and not JSON Lines; write one object on each line")
    if text.strip():
        raise BadFile(f"{entry}: no header names a step, epoch or file column; add one")


def _score(cell: Any, place: str, decimal_comma: bool) -> float:
    text = str(cell).strip().replace("\u2212", "-")
    if "," in text and "." not in text:
        if not decimal_comma:
            raise BadFile(f"{place}: in '{text}' the comma may mark decimals or thousands; write it with a point")
        text = text.replace(",", ".")
    try:
        return float(text.removesuffix("%")) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise BadFile(f"{place}: the score '{cell}' is not a number; correct it or leave the cell empty") from None


def _count(text: str, place: str) -> float | None:
    """A step or an epoch. None for a row such as 'total'."""
    if grouped := _GROUPED.fullmatch(text):
        if grouped[1] == "." and not grouped[2]:
            if text.endswith(".000"):
                raise BadFile(f"{place}: in '{text}' the point may mark decimals or thousands; write a plain number")
        else:
            text = text.replace(grouped[1], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None
