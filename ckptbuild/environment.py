"""Keeps values from the environment out of all that is recorded or shown.

Text that was filled in from `${env.NAME}` remembers how it was typed. A path's label is made from that form, and the
labels of the files below it from the label, so records and messages never meet the value.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

_REFERENCE = re.compile(r"\$\{env\.([^{}]+)\}")
_SHORTEST = 4  # a shorter value is no secret, and would be found inside other words and numbers


class Filled(str):
    """Text with values from the environment in it."""

    typed: str


def paired(value: Any, typed: Any) -> Any:
    """A manifest's value, in which each text that differs from its typed form remembers that."""
    if isinstance(value, dict) and isinstance(typed, dict):
        return {key: paired(inner, typed[key]) for key, inner in value.items()}
    if isinstance(value, list) and isinstance(typed, list):
        return list(map(paired, value, typed, strict=False))
    if type(value) is not str or value == typed:
        return value
    filled = Filled(value)
    filled.typed = typed
    return filled


def typed(text: str) -> str:
    return text.typed if isinstance(text, Filled) else text


def names(typed: str) -> list[str]:
    return _REFERENCE.findall(typed) if "${" in typed else []


def expand(typed: Any, values: Mapping[str, str] = os.environ) -> Any:
    """A recorded path or recipe with its values filled in again. A variable that is not set stays as typed."""
    if isinstance(typed, dict):
        return {key: expand(inner, values) for key, inner in typed.items()}
    if isinstance(typed, list):
        return [expand(inner, values) for inner in typed]
    if not isinstance(typed, str) or "${" not in typed:
        return typed
    return paired(_REFERENCE.sub(lambda found: values.get(found[1], found[0]), typed), typed)


def masked(text: str, values: Mapping[str, str]) -> str:
    """The typed form of text that another program wrote, such as a command's log or a library's error."""
    forms: dict[str, str] = {}
    for name, value in sorted(values.items(), key=lambda pair: (-len(pair[1]), pair[0])):
        if len(value) >= _SHORTEST:
            forms.setdefault(re.escape(value), name)
        if len(bare := value.strip().rstrip("/")) >= _SHORTEST:
            forms.setdefault(re.escape(bare) + r"(?![\w.-])", name)
    if not forms:
        return text
    order = list(forms.values())
    pattern = "|".join([r"\$\{env\.[^{}]+\}", *(f"({form})" for form in forms)])
    return re.sub(pattern, lambda m: f"${{env.{order[m.lastindex - 1]}}}" if m.lastindex else m[0], text)
