"""The manifest's keys as the flags of `average` and `export`, made from the schema."""

import argparse
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ckptbuild.errors import UsageError
from ckptbuild.manifest import load, schema
from ckptbuild.manifest.document import Document, scalar

_NOT_FLAGS = ("from", "output", "matrix", "sliding", "keep")


def _keys(kind: str) -> dict[str, dict[str, Any]]:
    own = {key: rule for key, rule in schema.keys(kind).items() if key not in _NOT_FLAGS}
    return own | {key: schema.keys("source")[key] for key in load.SOURCE_KEYS}


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _add(parser: argparse.ArgumentParser, kind: str) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="the file or folder to write")
    group = parser.add_argument_group("keys, as in a manifest")
    for key, rule in _keys(kind).items():
        dest, types = f"key_{key}", rule.get("type", "")
        options: dict[str, Any] = {"choices": rule["enum"]} if "enum" in rule else {"metavar": key.upper()}
        if types == "boolean":
            options = {"nargs": "?", "const": "true", "metavar": "false"}
            group.add_argument(f"--no-{key}", dest=dest, action="store_const", const="false", help=argparse.SUPPRESS)
        elif types == "object":
            fields = ",".join(f"{field}=.." for field in rule.get("properties", ["REGEX"]))
            options |= {"action": "append", "metavar": fields}
        elif "array" in types:
            options |= {"action": "append", "metavar": "A,B,.." if types == "array" else key.upper()}
        help = rule["description"].replace("%", "%%")
        group.add_argument(_flag(key), dest=dest, help=help, **options)


def average(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a run, a glob, or checkpoints from oldest to newest")
    _add(parser, "average")


def export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs=1, help="a checkpoint, or a run for its newest")
    _add(parser, "export")


def unambiguous(kind: str, argv: Sequence[str]) -> list[str]:
    """Keep argparse from taking -1e-3 or -1,2 for a flag, and a path after a switch for the switch's value."""
    types = {_flag(key): rule.get("type") for key, rule in _keys(kind).items()}
    words: list[str] = []
    for word, following in pairwise([*argv, ""]):
        if types.get(word) == "boolean" and not isinstance(scalar(following), bool):
            words.append(f"{word}=true")
        elif re.match(r"-\.?\d", word) and words and words[-1] in types:
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def keys_given(args: argparse.Namespace) -> dict[str, Any]:
    given = ((key, rule, getattr(args, f"key_{key}")) for key, rule in _keys(args.command).items())
    return {key: _value(key, rule, typed) for key, rule, typed in given if typed is not None}


def _value(key: str, rule: dict[str, Any], typed: Any) -> Any:
    if rule.get("type") == "array" or ("number" in rule.get("type", "") and "object" in rule["type"]):
        texts = [text.strip() for text in (typed if isinstance(typed, list) else [typed])]
        items = ",".join(text[1:-1] if text.startswith("[") and text.endswith("]") else text for text in texts)
        values = Document(f"--{key}", f"[{items}]").value  # numbers, or {layers: [..]} as in a manifest
        return values if rule["type"] == "array" or len(values) != 1 else values[0]
    if rule.get("type") != "object":
        return typed if isinstance(typed, list) or scalar(typed) is None else scalar(typed)
    value: dict[str, Any] = {}
    for text in typed:
        if text.startswith("{") and text.endswith("}"):  # as in a manifest
            value |= Document(f"--{key}", text).value
            continue
        for pair in text.split(",") if "properties" in rule else [text]:
            name, equals, inner = pair.rpartition("=")
            if not equals:
                form = ",".join(f"{field}=..." for field in rule.get("properties", ["REGEX"]))
                raise UsageError(f"--{key}: '{pair}' has no '='", f"write --{key} {form}")
            value[name] = scalar(inner) if "properties" in rule else inner
    return value
