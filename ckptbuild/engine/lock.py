"""The lock file: what went into each output. It is sorted JSON, the same on every machine."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NotRequired, TypedDict

from ckptbuild.errors import UsageError
from ckptbuild.storage import durable
from ckptbuild.storage.entries import Entry

VERSION = 1

type Row = dict[str, Any]  # an input's path and digest, and perhaps its step, weight and score


class Record(TypedDict):
    rule: str
    recipe: dict[str, Any]
    output: str
    digest: str
    size: int
    summary: str
    inputs: list[Row]
    environment: NotRequired[str]
    source_location: NotRequired[str]
    shell: NotRequired[str]
    outranks: NotRequired[str]  # the cache key of a later search that found nothing better
    published: NotRequired[str]  # a digest of the URL that has a copy of these bytes
    notices: NotRequired[list[str]]
    needs: NotRequired[list[Row]]
    discovered: NotRequired[list[Row]]
    details: NotRequired[dict[str, Any]]


_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("rule", "output", "path", "digest", "origin"), (str,)),
    **dict.fromkeys(("summary", "environment", "source_location"), (str,)),
    **dict.fromkeys(("inputs", "needs", "discovered", "notices"), (list,)),
    **dict.fromkeys(("step", "weight", "score"), (int, float, type(None))),
    **{"recipe": (dict,), "details": (dict,), "size": (int,)},
}


def check(fields: Mapping[str, Any], required: Iterable[str] = Record.__required_keys__) -> None:
    """Refuse a stored record, or a row of one, that ckptbuild would not have written."""
    for key in required:
        if key not in fields:
            raise ValueError(f"'{key}' is missing")
    for key, value in fields.items():
        if key not in _KINDS:
            continue
        kind = type(value)
        if (
            kind not in _KINDS[key]
            or (kind is int and abs(value) > sys.float_info.max)
            or (key in ("output", "path") and b"\0" in os.fsencode(value))
            or (key == "notices" and any(type(text) is not str for text in value))
        ):
            raise ValueError(f"'{key}' cannot be {value!r:.60}")
        if kind is list and key != "notices":
            for row in value:
                check(row, ("path", "digest"))


class Lock:
    def __init__(self, entry: Entry) -> None:
        self.path = entry.path
        self.targets: dict[str, Record] = {}
        self.former: dict[str, str] = {}  # outputs that no target has any more, with their digests
        self.retired: dict[str, Record] = {}  # their records, where those are known
        self.dirty = False
        if not entry.exists():
            return
        try:
            with open(entry.path, "rb") as file:
                stored = json.load(file)
            if stored["version"] != VERSION:
                raise UsageError(entry, f"its format version is {stored['version']}", "upgrade ckptbuild")
            self.targets, self.former = stored["targets"], dict(stored.get("former", {}))
            self.retired = dict(stored.get("retired", {}))
            for record in (*self.targets.values(), *self.retired.values()):
                if "whereabouts" in record:  # its name in release 0.1
                    record["source_location"] = record.pop("whereabouts")  # type: ignore[typeddict-item]
                check(record)
            for output, digest in self.former.items():
                check({"output": output, "digest": digest}, ())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(
                entry, f"not a valid lock file ({error})", "if a merge left it so, take either side and build again"
            ) from error

    def set(self, name: str, record: Record | None) -> None:
        old = self.targets.get(name)
        if old == record:
            return
        self.dirty = True
        if old:
            self.former[old["output"]], self.retired[old["output"]] = old["digest"], old
            del self.targets[name]
        if record:
            self.targets[name] = record
            self.former.pop(record["output"], None)
            self.retired.pop(record["output"], None)

    def forget(self, is_gone: Callable[[str], bool]) -> None:
        """Drop the former outputs that are gone, or that a target has taken over."""
        taken = {record["output"] for record in self.targets.values()}
        self.former = {out: digest for out, digest in self.former.items() if out not in taken and not is_gone(out)}
        self.retired = {output: record for output, record in self.retired.items() if output in self.former}

    def save(self) -> None:
        if self.dirty:
            past = {key: value for key, value in (("former", self.former), ("retired", self.retired)) if value}
            stored = {"version": VERSION, "targets": self.targets, **past}
            durable.write_text(self.path, json.dumps(stored, indent=1, sort_keys=True) + "\n")
            self.dirty = False
