"""YAML as plain values that mean what was typed, and the line of each."""

import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from ckptbuild import limits
from ckptbuild.errors import UsageError

type Path = tuple[str | int, ...]

_INTEGER = re.compile(r"[-+]?\d{1,30}(_\d+)*", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_WORDS = {"": None, "~": None} | {
    spelling: value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spelling in (word, word.title(), word.upper())
}
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Integer(int):
    """A number that remembers how it was typed, for when it is used as text."""

    text: str


class Real(float):
    text: str


def scalar(text: str) -> Any:
    """An unquoted value. Unlike in YAML 1.1, `1e-3` is a number, `010` is ten and `no` is text."""
    if text in _WORDS:
        return _WORDS[text]
    if not (whole := _INTEGER.fullmatch(text)) and (len(text) > 40 or not _NUMBER.fullmatch(text)):
        return text
    number: Integer | Real = Integer(text) if whole else Real(text)
    if not whole and math.isinf(number):
        return text
    number.text = text
    return number


def as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(getattr(value, "text", value))


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _weight(event: Any) -> int:
    """Long text counts as several values, or aliases could multiply it without bound."""
    return 1 + len(getattr(event, "value", "")) // 64


class Document:
    def __init__(self, label: str, text: str = "") -> None:
        self.label = label
        self.lines: dict[Path, int] = {}
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._nodes = 0
        self._text = text.splitlines()
        self.value: Any = None
        if pasted := re.search(r"^ *\u00a0|^ *[\w.-]+:\u00a0", text, re.MULTILINE):
            line = text.count("\n", 0, pasted.end()) + 1
            raise UsageError(
                f"{label}:{line}", "it has a no-break space, as text from a web page may", "type a plain one"
            )
        try:
            events = iter(yaml.parse(text, _LOADER))
            for count, start in enumerate(event for event in events if isinstance(event, yaml.DocumentStartEvent)):
                if count:
                    raise self._at(start, "a second YAML document starts here", "remove the '---'")
                self.value = self._node(next(events), events, ())
        except yaml.MarkedYAMLError as error:
            raise self._syntax(error) from error
        except yaml.YAMLError as error:
            raise UsageError(label, "it holds a control character, which YAML does not allow", "remove it") from error

    def error(self, path: Path, fact: str, remedy: str = "") -> UsageError:
        """A mistake at a value, or at the nearest one around it that has a line."""
        line = next((self.lines[path[:end]] for end in range(len(path), 0, -1) if path[:end] in self.lines), 1)
        owner = ".".join(map(str, path[:2]))
        return UsageError(f"{self.label}:{line}{': ' + owner if owner else ''}", fact, remedy)

    def _at(self, event: Any, fact: str, remedy: str = "") -> UsageError:
        return UsageError(f"{self.label}:{_line(event)}", fact, remedy)

    def _syntax(self, error: Any) -> UsageError:
        number = min(error.problem_mark.line, len(self._text) - 1)
        line, column = self._text[number], error.problem_mark.column
        if "\t" in line[: column + 1]:
            remedy = "indent with spaces, not tabs"
        elif "${" in line[max(0, column - 1) : column + 1]:
            remedy = "inside braces or brackets, quote a value that holds ${...}"
        elif "alias" in (error.context or ""):
            remedy = "quote a value that starts with *"
        elif "escape" in error.problem or "hexdecimal" in error.problem:
            remedy = "put a value that has backslashes in single quotes"
        else:
            remedy = "check the indentation and the brackets, and quote a value that holds ': '"
        return UsageError(f"{self.label}:{number + 1}", f"not valid YAML ({error.problem})", remedy)

    def _node(self, event: Any, events: Iterator[Any], path: Path) -> Any:
        before = self._nodes
        self._nodes += _weight(event)
        value: Any
        if len(path) > limits.NESTING:
            raise self._at(event, f"nested over {limits.NESTING} deep, which is the limit")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._at(event, f"there is no anchor '{event.anchor}'", "quote a value that starts with *")
            value, size = self._anchors[event.anchor]
            self._nodes += size
        elif event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._at(event, f"'{event.tag}' is a YAML tag", "quote a value that starts with !")
        elif isinstance(event, yaml.ScalarEvent):
            if "\0" in event.value:
                raise self._at(
                    event, "\\0 is a NUL character here", "put a value that has backslashes in single quotes"
                )
            if not event.style and event.value.startswith(("\u201c", "\u2018")):
                raise self._at(event, f"{event.value} has curly quotes", "type plain ones")
            value = event.value if event.style or event.tag else scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(inner := next(events), yaml.SequenceEndEvent):
                self.lines[*path, len(value)] = _line(inner)
                value.append(self._node(inner, events, (*path, len(value))))
        else:
            value = self._mapping(events, path)
        if self._nodes > limits.MANIFEST_NODES:
            raise self._at(event, f"with its aliases expanded it has over {limits.MANIFEST_NODES:,} values, the limit")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = value, self._nodes - before
        return value

    def _mapping(self, events: Iterator[Any], path: Path) -> dict[str, Any]:
        own: dict[str, Any] = {}
        while not isinstance(event := next(events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._at(event, "a key must be plain text", "quote a value that starts with {, [ or *")
            key = event.value
            self._nodes += _weight(event) - 1
            if key in own:
                raise self._at(event, f"the key '{key}' is repeated from line {self.lines[*path, key]}", "remove one")
            self.lines[*path, key] = _line(event)
            own[key] = self._node(next(events), events, (*path, key))
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise self.error((*path, "<<"), "'<<' takes a mapping, or a list of them")
            own |= {key: value for key, value in other.items() if key not in own}
        return own
