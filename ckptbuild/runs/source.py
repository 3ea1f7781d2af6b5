"""A source as the manifest declares it, and the error that says how to declare it so that no guess is needed."""

import json
import shlex
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ckptbuild.environment import typed
from ckptbuild.errors import Error

MOST_SUGGESTIONS = 12


class Source(NamedTuple):
    paths: Sequence[str]
    key: Sequence[str] = ()
    step: str | None = None
    metrics: Sequence[str] = ()
    globbed: bool = False  # the list may be a shell's expansion, whose order is only alphabetical
    name: str = ""  # in the manifest; none for the paths of a single job


class Ambiguous(Error):
    """Two readings give different outputs. Each suggestion is a whole source that settles it."""

    def __init__(self, fact: str, remedy: str, source: Source, path: str, changes: Sequence[Mapping[str, Any]]) -> None:
        """A change's `path` takes the place of the one path that is in doubt."""
        self.changes = changes
        sources = (_declared(source, path, change) for change in changes[:MOST_SUGGESTIONS])
        lines = "".join(f"\n    {_line(source.name, keys)}" for keys in sources)
        super().__init__(f"{fact}; {remedy}{':' * bool(lines)}{lines}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Error, self.args


def _declared(source: Source, path: str, change: Mapping[str, Any]) -> dict[str, Any]:
    new = _listed(change.get("path", typed(path)))
    paths = [one for old in source.paths for one in (new if old == path else [typed(old)])]
    keys = {"key": list(map(typed, source.key)), "step": source.step, "metrics": list(map(typed, source.metrics))}
    keys = {"path": None, **keys, **change} | {"path": paths}
    return {key: _listed(value) for key, value in keys.items() if value}


def _listed(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value]


def _line(name: str, keys: Mapping[str, Any]) -> str:
    """As a manifest has it, or as the arguments of a single job."""
    if name:
        return f"{name}: {{{', '.join(f'{key}: {_yaml(value)}' for key, value in keys.items())}}}"
    words = ([one] if key == "path" else [f"--{key}", one] for key, values in keys.items() for one in values)
    return shlex.join(chain(*words))


def _yaml(values: Sequence[str]) -> str:
    texts = (value.replace("${", "$${").replace("$${env.", "${env.") for value in values)
    quoted = ", ".join(
        "'" + text.replace("'", "''") + "'" if text.isprintable() else json.dumps(text) for text in texts
    )
    return f"[{quoted}]" if values[1:] else quoted
