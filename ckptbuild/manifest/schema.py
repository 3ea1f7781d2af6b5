"""The JSON schema, made from the options: for validation, for editors, and for the one-shot flags."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from ckptbuild.errors import suggest
from ckptbuild.manifest.document import Document, Path, as_text
from ckptbuild.options import Choice
from ckptbuild.rules.options import kinds

BAD_REGEX = (re.error, OverflowError, RecursionError)
TYPES = {
    **{"string": "text", "array": "a list", "object": "a mapping of keys", "null": "empty"},
    **{"integer": "a whole number", "number": "a number", "boolean": "true or false"},
}
_BOUNDS = {"minimum": "at least", "maximum": "at most", "exclusiveMinimum": "above"}


_NAME = {
    "description": "A name is letters, digits, '_', '-' and '.', and starts with a letter, a digit or '_'.",
    "type": "string",
    "pattern": r"^\w[\w.-]*$",
}


@cache
def keys(kind: str) -> dict[str, dict[str, Any]]:
    """The keys of a source or a kind of target, with their schemas."""
    _, options, choice, fields = kinds()[kind]
    result = {key: field.json_schema() for key, field in fields.items()}
    if choice:
        result[choice.key] = {"description": result[choice.key]["description"], "enum": list(choice.kinds)}
        for key in fields.keys() - options.fields.keys():
            result[key] |= _for_each_owner(choice, key)
    return result


def _for_each_owner(choice: Choice, key: str) -> dict[str, Any]:
    """What a key means for each choice that has it, and the values that any of them allows."""
    meanings: dict[str, list[str]] = {}
    values: list[str] = []
    for owner in choice.owners(key):
        own = next(kind.fields[key] for kind in choice.kinds[owner] if key in kind.fields).json_schema()
        meanings.setdefault(own["description"], []).append(owner)
        values += (value for value in own.get("enum", ()) if value not in values)
    sentences = []
    for text, owners in meanings.items():
        others = [value for value in choice.kinds if value not in owners]
        which = f"Not for {', '.join(others)}" if len(others) < len(owners) else f"For {', '.join(owners)}"
        sentences.append(f"{which}: {text[0].lower()}{text[1:]}" if others else text)
    return {"description": " ".join(sentences)} | ({"enum": values} if values else {})


def definition(kind: str) -> dict[str, Any]:
    options = kinds()[kind].options
    required = [key for key, field in options.fields.items() if field.required]
    own = {"type": "object", "properties": keys(kind), "required": required, "additionalProperties": False}
    bare = keys(kind)["path"] | {"type": ["string", "array", "object"]} if kind == "source" else {}  # only its path
    return own | bare | {"description": options.__doc__}


def whole() -> dict[str, Any]:
    def section(description: object, item: object) -> dict[str, Any]:
        names = {"$ref": "#/$defs/name"}
        return {
            "description": description,
            "type": ["object", "null"],
            "propertyNames": names,
            "additionalProperties": item,
        }

    sections = {
        kind.section: section(kind.options.__doc__, {"$ref": f"#/$defs/{name}"}) for name, kind in kinds().items()
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "ckptbuild manifest",
        "description": "Checkpoint sources, and what to build from them. Paths are relative to this file.",
        "type": "object",
        "properties": {
            "vars": section("Values to use anywhere as ${name}. --set name=value overrides one.", {}),
            **sections,
        },
        "patternProperties": {"^x-": {"description": "Ignored, so that it can hold anchors."}},
        "additionalProperties": False,
        "$defs": {"name": _NAME, "matrix": keys("command")["matrix"], **{name: definition(name) for name in kinds()}},
    }


def as_declared(value: Any, rule: dict[str, Any]) -> Any:
    """Plain JSON values, in which a number is its own text where only text will do: `from: 2024`."""
    if isinstance(value, str):
        return value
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
    outer = Draft202012Validator(schema := whole(), format_checker=checker)
    for path, kind, value in parts:
        validator = outer.evolve(schema=schema["$defs"][kind]) if kind else outer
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
        else TYPES["array" if isinstance(value, list) else "object"]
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
                TYPES[name] for name in ([limit] if isinstance(limit, str) else limit) if name != "null"
            )
            return (), f"{key} must be {wanted}, not {shown}"
        case "format":
            return (), f"{key} has {shown}, which is not a regex ({error.cause}); 'any text' is .* in one"
        case "minItems" | "minLength" | "minProperties":
            return (), f"{key} must not be empty"
        case "pattern":
            return (), f"{key} cannot be {shown}. {rule['description'].partition(' Default: ')[0]}"
    return (), f"{key} must be {_BOUNDS[error.validator]} {limit}, not {shown}"
