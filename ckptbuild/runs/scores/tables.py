"""A metrics file, CSV or JSON Lines, as people and loggers save it."""

import codecs
import csv
import json
import math
import re
from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

from ckptbuild import limits
from ckptbuild.errors import BadFile, suggest
from ckptbuild.runs.scores.logs import normal
from ckptbuild.storage.entries import Entry

_STEPS = "step global_step steps _step iter iteration iterations update updates num_updates"
_KEYS = {
    "file": ("file", "filename", "file_name", "path", "checkpoint", "ckpt", "name", "model"),
    "step": tuple(_STEPS.split()),
    "epoch": ("epoch", "epochs"),
}
_KEY_NAMES = {name for names in _KEYS.values() for name in names}
_BLANKS = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "none", "null"}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,. '\u00a0\u202f])\d{3}(\1\d{3})*")
_CUT_NUMBER = re.compile(r"[-+]?(\.|[\d.]+e[-+]?|n|i|in)?", re.IGNORECASE)  # also the start of nan or inf
_SPLIT = re.compile(r"train(ing)?|val(id(ation)?)?|eval(uation)?|dev|test", re.IGNORECASE)
_COMMENT, _NEWLINE = ("#", "//"), ("\n", "\r")
_SAMPLE = 50  # lines in which a column must say train or val, if it is to count


class _Line(NamedTuple):
    number: int
    cells: dict[str, Any]
    unterminated: bool = False

    def text(self, column: str) -> str:
        """Empty for any way to write that there is no value."""
        text = str(self.cells.get(column)).strip()
        return "" if text.lower() in _BLANKS else text


def columns(entry: Entry) -> list[str]:
    """The names as typed, in the file's order."""
    return list(dict.fromkeys(_load(entry)[0]))


def read(entry: Entry, column: str) -> list[dict[str, Any]]:
    """The rows that have a value in this column and name a file, a step or an epoch, in the file's order.

    A `score` that is not finite is None. A row is `unterminated` if no newline follows, so that digits may be added.
    """
    names, lines = _load(entry, column)
    if not lines:
        return []
    if not (keys := _keys(names)):
        raise BadFile(entry, "no column names the step, the epoch or the file", "add one called step, epoch or file")
    if column not in names:
        raise BadFile(entry, f"it has no column '{column}'", suggest(column, set(names)))
    if twice := next((name for name in (column, *keys.values()) if names.count(name) > 1), None):
        raise BadFile(entry, f"two columns are called '{twice}'", "rename one")
    if lines[-1].unterminated and _CUT_NUMBER.fullmatch(lines[-1].text(column)):
        lines.pop()
    scored = [(line, text) for line in lines if (text := line.text(column))]
    # A mark is surely the decimal one if any score has it where thousands cannot be meant.
    decimal_comma = any("," in text and not _GROUPED.fullmatch(text) for _, text in scored)
    rows: list[dict[str, Any]] = []
    for line, text in scored:
        place = f"{entry}:{line.number}"
        score = _score(text, place, decimal_comma)
        if row := _identity(line, keys, place):
            row["score"] = score if math.isfinite(score) else None
            end = list(line.cells)[-1] if line.unterminated else None  # the cell to which a logger may add digits
            clock = next((kind for kind in ("step", "epoch") if keys.get(kind, "") == end), "")
            if not (rows and row.get(clock, 0) < rows[-1].get(clock, 0)):
                rows.append(row | {"unterminated": True} if clock or end == column else row)
    return rows


def _keys(names: list[str]) -> dict[str, str]:
    """The columns that give the file, the step and the epoch."""
    typed = {normal(name): name for name in reversed(names)}
    found = {kind: [typed[name] for name in known if name in typed] for kind, known in _KEYS.items()}
    return {kind: choices[0] for kind, choices in found.items() if choices}


def _load(entry: Entry, column: str | None = None) -> tuple[list[str], list[_Line]]:
    if not entry.is_file():
        raise BadFile(entry, "no such metrics file", "check 'metrics' on the source")
    try:
        # An incremental decoder, because an unfinished line may end inside a character.
        decode = codecs.getincrementaldecoder("utf-8-sig")().decode
        lines = list(filter(None, map(decode, entry.read().splitlines(keepends=True))))
        starts = [line.lstrip()[0] for line in lines if _has_content(line)]
        if starts[:1] != ["{"] and (header := _csv_header(lines)):
            return _by_split(header.names, _needed(_csv_lines(entry, lines, header), column))
    except UnicodeError as error:
        raise BadFile(entry, "not UTF-8 text", "save it again as UTF-8") from error
    except csv.Error as error:
        raise BadFile(entry, f"not CSV ({error})", "check 'metrics' on the source") from error
    if starts[:1] == ["["]:
        raise BadFile(entry, "a JSON array, and not JSON Lines", "write one object on each line")
    if starts and "{" not in starts:
        raise BadFile(entry, "no header names a step, epoch or file column", "add one")
    names: dict[str, Any] = {}
    objects = _needed(_json_lines(entry, lines, names), column)
    return _by_split(list(names), objects)


def _needed(lines: Iterator[_Line], column: str | None) -> list[_Line]:
    """Most lines of a long log lack the score, and would only fill the memory. The first few and the last stay."""
    kept = list(islice(lines, _SAMPLE))
    all_count = _split_column(kept)
    for line in lines:
        if not (all_count or len(kept) == _SAMPLE or (column is not None and kept[-1].text(column))):
            kept.pop()
        kept.append(line)
    return kept


def _split_column(lines: list[_Line]) -> str:
    return next((name for line in lines[:_SAMPLE] for name in line.cells if _SPLIT.fullmatch(line.text(name))), "")


def _by_split(names: list[str], lines: list[_Line]) -> tuple[list[str], list[_Line]]:
    """Where a column says train or val, a score that both kinds of row have becomes `train/loss` and `val/loss`."""
    split = _split_column(lines)
    kinds: dict[str, dict[str, None]] = {name: {} for name in names if name != split and normal(name) not in _KEY_NAMES}
    for line in lines if split else ():
        for name in filter(line.text, kinds if line.text(split) else ()):
            kinds[name][line.text(split)] = None
    shared = {name: own for name, own in kinds.items() if len(own) > 1}
    for line in lines if shared else ():
        cells = {f"{line.text(split)}/{name}" if name in shared else name: cell for name, cell in line.cells.items()}
        line.cells.clear()
        line.cells.update(cells)
    return [new for name in names for new in ([f"{kind}/{name}" for kind in shared.get(name, ())] or [name])], lines


def _has_content(line: str) -> bool:
    return bool(text := line.lstrip()) and not text.startswith(_COMMENT)


def _json_lines(entry: Entry, lines: list[str], names: dict[str, Any]) -> Iterator[_Line]:
    """An object that closes is whole, with or without a newline. `names` gathers their keys."""
    for number, line in enumerate(lines, 1):
        try:
            if _has_content(line):
                names |= (cells := dict(_flat(json.loads(line))))
                yield _Line(number, cells)
        except limits.Exceeded as error:
            raise BadFile(f"{entry}:{number}", error, "shorten it") from error
        except (ValueError, AttributeError, RecursionError) as error:
            if line.endswith(_NEWLINE) or line.count("{") <= line.count("}"):  # else the logger is still writing it
                raise BadFile(f"{entry}:{number}", "not a JSON object", "each line must hold one") from error


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        limits.check_metric_name(name := prefix + key)
        if isinstance(value, dict):
            yield from _flat(value, f"{name}.")
        else:
            yield name, value


class _Header(NamedTuple):
    number: int
    separator: str
    names: list[str]  # of the columns that have one
    cells: list[str]


def _csv_header(lines: list[str]) -> _Header | None:
    """The first line that, split at some separator, names a key column."""
    for (number, line), separator in product(enumerate(lines[:50], 1), ",;\t|"):
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
        if len(names := [cell for cell in cells if cell]) > 1 and _KEY_NAMES.intersection(map(normal, names)):
            return _Header(number, separator, names, cells)
    return None


def _csv_lines(entry: Entry, lines: list[str], header: _Header) -> Iterator[_Line]:
    # Only a quote that is never closed takes in the empty line at the end.
    reader = csv.reader([*lines[header.number :], ""], delimiter=header.separator, skipinitialspace=True)
    width = fewest = len(header.cells)
    end = header.number
    for cells in reader:
        number, end = end + 1, header.number + reader.line_num
        cells = [cell.strip() for cell in cells]
        if not any(cells) or cells == header.cells or (cells[0].startswith(_COMMENT) and len(cells) != width):
            continue
        unterminated = not lines[number - 1].endswith(_NEWLINE)
        if unterminated and (len(cells) < fewest or end > len(lines)):
            return
        if end > len(lines):
            raise BadFile(f"{entry}:{number}", "a quote opens here and never closes", "close it or remove it")
        if any(cells[width:]):
            remedy = f"quote a value that holds '{header.separator}'"
            raise BadFile(f"{entry}:{number}", "more cells than the header has", remedy)
        if len(cells) > 1:
            fewest = min(fewest, len(cells))  # people leave out the empty cells at the end of a row
        yield _Line(number, dict(zip(header.cells, cells, strict=False)), unterminated)


def _score(cell: str, place: str, decimal_comma: bool) -> float:
    text = cell.replace("\u2212", "-")
    if "," in text and "." not in text:
        if not decimal_comma:
            raise BadFile(place, f"in '{text}' the comma may mark decimals or thousands", "write it with a point")
        text = text.replace(",", ".")
    try:
        return float(text.removesuffix("%")) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise BadFile(place, f"the score '{cell}' is not a number", "correct it or leave the cell empty") from None


def _identity(line: _Line, keys: dict[str, str], place: str) -> dict[str, Any]:
    """What a row says of its checkpoint. Nothing for a row such as 'total'."""
    texts = {kind: text for kind, name in keys.items() if (text := line.text(name))}
    values = {kind: text if kind == "file" else _count(text, place) for kind, text in texts.items()}
    found = {kind: value for kind, value in values.items() if value is not None}
    for kind, text in texts.items():
        if not found and text[0].isdigit():
            raise BadFile(place, f"the {kind} '{text}' is not a number", "write a plain number")
    return found


def _count(text: str, place: str) -> float | None:
    """A step or an epoch."""
    if (grouped := _GROUPED.fullmatch(text)) and (grouped[1] != "." or grouped[2]):
        text = text.replace(grouped[1], "")
    elif grouped and text.endswith(".000"):
        raise BadFile(place, f"in '{text}' the point may mark decimals or thousands", "write a plain number")
    try:
        count = float(text.replace(",", "."))
    except ValueError:
        return None
    return int(count) if count.is_integer() else count if math.isfinite(count) else None
