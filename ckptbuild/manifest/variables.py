"""`${name}`, `${env.NAME}` and `$${` in values."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

from ckptbuild import limits
from ckptbuild.errors import suggest
from ckptbuild.manifest.document import Document, Path, as_text, scalar
from ckptbuild.rules.shell import Piece, Reference, Script

# One reference may hold others, as in ${average@${n}}.
_TOKEN = re.compile(r"\$\$\{|\$\{((?:[^{}]|\$\{[^{}]*\})*)\}|\$\{")


@lru_cache(maxsize=256)  # the targets of a matrix have the same texts
def _parts(text: str) -> list[str | Reference] | None:
    """None if a reference is not closed."""
    parts: list[str | Reference] = []
    end = 0
    for token in _TOKEN.finditer(text):
        if token[0] == "${":
            return None
        parts += text[end : token.start()], "${" if token[1] is None else Reference(token[1])
        end = token.end()
    return [part for part in (*parts, text[end:]) if part != ""]


class Variables:
    """Fills values in. A `masking` one leaves `${env.NAME}` as typed, which is how the lock holds it."""

    def __init__(self, document: Document, declared: Mapping[str, Any], *, masking: bool = False) -> None:
        self.document = document
        self.declared = declared
        self.masking = masking
        self.environment: dict[str, str] = {}  # the variables used since this was last cleared
        self._values: dict[str, tuple[Any, int, dict[str, str]]] = {}
        self._open: list[str] = []
        self._room = limits.EXPANDED_MANIFEST_BYTES

    def fill(self, value: Any, path: Path, local: Mapping[str, Any]) -> Any:
        """`local` holds a matrix's values."""
        if isinstance(value, dict):
            return {key: self.fill(inner, (*path, key), local) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.fill(inner, (*path, index), local) for index, inner in enumerate(value)]
        if not isinstance(value, str) or "${" not in value:
            return value
        parts = self._split(value, path, local)
        if len(parts) == 1 and isinstance(parts[0], Reference):
            return self._value(parts[0].name, path, local)
        return "".join([p if isinstance(p, str) else self._text(self._value(p.name, path, local), path) for p in parts])

    def script(self, text: str, path: Path, local: Mapping[str, Any], own: str, names: Collection[str] = ()) -> Script:
        """A command, which may also refer to its `own` path and to `names`."""
        pieces: list[Piece] = []
        for part in self._split(text, path, local):
            if isinstance(part, str) or (part.name not in local and (part.name == own or part.name in names)):
                pieces.append(part)
            else:
                value = self._value(part.name, path, local, ([own], names))
                pieces.append([self._text(word, path) for word in (value if isinstance(value, list) else [value])])
        return Script(pieces)

    def _split(self, text: str, path: Path, local: Mapping[str, Any]) -> list[str | Reference]:
        if (parts := _parts(text)) is None:
            raise self.document.error(path, "a '${' has no closing '}'", "write '$${' for the characters themselves")
        return [
            Reference(as_text(self.fill(part.name, path, local)))
            if type(part) is Reference and "$" in part.name
            else part
            for part in parts
        ]

    def _text(self, value: Any, path: Path) -> str:
        if value is None or isinstance(value, dict | list):
            raise self.document.error(path, "a variable that is a list, a mapping or empty cannot be part of a text")
        return as_text(value)

    def _value(self, name: str, path: Path, local: Mapping[str, Any], others: Iterable[Iterable[str]] = ()) -> Any:
        if name in local:
            self.spend(len(as_text(local[name])), path)
            return local[name]
        if name.startswith("env."):
            if (text := os.environ.get(name[4:])) is None:
                raise self.document.error(path, f"the environment variable {name[4:]} is not set", "set it")
            self.environment[name[4:]] = text
            return f"${{{name}}}" if self.masking else text if scalar(text) is None else scalar(text)
        if name not in self.declared:
            remedy = suggest(name, [*self.declared, *local, *chain(*others)])
            remedy += f" (write $${{{name}}} to leave it to the shell)" if others else ""
            raise self.document.error(path, f"unknown variable '{name}'", remedy)
        if name not in self._values:
            self._resolve(name)
        value, size, environment = self._values[name]
        self.environment |= environment
        self.spend(size, path)
        return value

    def spend(self, size: int, path: Path) -> None:
        self._room -= size
        if self._room < 0:
            most = limits.EXPANDED_MANIFEST_BYTES
            raise self.document.error(path, f"its variables and matrices expand past {most:,} bytes, the limit")

    def _resolve(self, name: str) -> None:
        if name in self._open or len(self._open) > limits.NESTING:
            raise self.document.error(("vars", name), f"a cycle of variables: {' -> '.join([*self._open, name][-6:])}")
        outer, self.environment = self.environment, {}
        self._open.append(name)
        value = self.fill(self.declared[name], ("vars", name), {})
        self._open.pop()
        self._values[name] = value, len(json.dumps(value)), self.environment
        self.environment = outer
