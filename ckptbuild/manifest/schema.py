"""The JSON schema, which declares every key once: for validation, for editors, and for the one-shot flags."""

import json
import os
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from ckptbuild.errors import suggest
from ckptbuild.manifest.document import Document, Path, as_text

BAD_REGEX = (re.error, OverflowError, RecursionError)
_TYPES = {
    **{"string": "text", "array": "a list", "object": "a mapping of keys", "null": "empty"},
    **{"integer": "a whole number", "number": "a number", "boolean": "true or false"},
}
_BOUNDS = {"minimum": "at least", "maximum": "at most", "exclusiveMinimum": "above"}


@cache
def load() -> dict[str, Any]:
    here, name = os.path.dirname(__file__), "ckptbuild.schema.json"
    packaged = os.path.join(here, name)  # a wheel has it here, and a checkout at its top
    with open(packaged if os.path.exists(packaged) else os.path.join(here, "..", "..", "schemas", name), "rb") as file:
        schema: dict[str, Any] = json.load(file)
    return schema


@cache
def keys(kind: str) -> dict[str, dict[str, Any]]:
    """The keys of a source, an average, an export or a command, with their schemas."""
    definitions = load()["$defs"]
    return {key: definitions[key] if "$ref" in rule else rule for key, rule in definitions[kind]["properties"].items()}


def as_declared(value: Any, rule: dict[str, Any]) -> Any:
    """Plain JSON values, in which a number is its own text where only text will do: `from: 2024`."""
    if isinstance(value, dict):
        rest = rule.get("additionalProperties") or {}
        return {key: as_declared(inner, rule.get("properties", {}).get(key, rest)) for key, inner in value.items()}
    if isinstance(value, list):
        return [as_declared(inner, rule.get("items", {})) for inner in value]
    if isinstance(value, int | float):
        types = rule.get("type", "")
        if "string" in types and "integer" not in types and "number" not in types:
            return as_text(value)
        if not isinstance(value, bool):
            return int(value) if isinstance(value, int) or ("integer" in types and value.is_integer()) else float(value)
    return value


def validate(document: Document, parts: Iterable[tuple[Path, str, Any]]) -> None:
    """Check each part, given as its path, its definition ('' for the whole manifest) and its value."""
    from jsonschema import Draft202012Validator, FormatChecker

    checker = FormatChecker(())
    checker.checks("regex", BAD_REGEX)(lambda value: not isinstance(value, str) or bool(re.compile(value)))
    whole = Draft202012Validator(load(), format_checker=checker)
    for path, kind, value in parts:
        validator = whole.evolve(schema=load()["$defs"][kind]) if kind else whole
        # An unknown key comes first: it is often the misspelling of one that is missing.
        for error in sorted(validator.iter_errors(value), key=lambda error: error.validator != "additionalProperties"):
            inner, message = _explain(error)
            raise document.error((*path, *error.absolute_path, *inner), message)


def _explain(error: Any) -> tuple[Path, str]:
    value, rule, limit = error.instance, error.schema, error.validator_value
    key = next((f"'{part}'" for part in reversed(error.absolute_path) if isinstance(part, str)), "it")
    shown = (
        "empty"
        if value is None
        else _TYPES["array" if isinstance(value, list) else "object"]
        if isinstance(value, list | dict)
        else f"'{as_text(getattr(value, 'typed', value))[:60]}'"
    )
    match error.validator:
        case "additionalProperties":
            unknown = next(name for name in value if name not in rule["properties"])
            if ":" in unknown:
                return (unknown,), f"unknown key '{unknown}'; put a space after the colon"
            return (unknown,), f"unknown key '{unknown}'; {suggest(unknown.lower(), rule['properties'])}"
        case "required":
            return (), f"{key} needs '{next(name for name in limit if name not in value)}'"
        case "enum":
            return (), f"{key} cannot be {shown}; {suggest(as_text(value).lower(), limit)}"
        case "type":
            wanted = " or ".join(
                _TYPES[name] for name in ([limit] if isinstance(limit, str) else limit) if name != "null"
            )
            return (), f"{key} must be {wanted}, not {shown}"
        case "format":
            return (), f"{key} has {shown}, which is not a regex ({error.cause}); 'any text' is .* in one"
        case "minItems" | "minLength" | "minProperties":
            return (), f"{key} must not be empty"
        case "pattern":
            return (), f"{key} cannot be {shown}. {re.sub(r' Default: .*', '', rule['description'])}"
    return (), f"{key} must be {_BOUNDS[error.validator]} {limit}, not {shown}"
