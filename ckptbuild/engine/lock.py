"""The lock file: what went into each output. It is sorted JSON, the same on every machine."""

import json
from typing import Any, NotRequired, TypedDict

from ckptbuild.errors import UsageError
from ckptbuild.storage import durable
from ckptbuild.storage.entries import Entry

VERSION = 1

Row = dict[str, Any]  # an input's path and digest, and perhaps its step, weight and score


class Record(TypedDict):
    rule: str
    recipe: dict[str, Any]
    output: str
    digest: str
    size: int
    summary: str
    inputs: list[Row]
    environment: NotRequired[str]
    needs: NotRequired[list[Row]]
    discovered: NotRequired[list[Row]]
    details: NotRequired[dict[str, Any]]


class Lock:
    def __init__(self, entry: Entry) -> None:
        self.path = entry.path
        self.targets: dict[str, Record] = {}
        self.former: dict[str, str] = {}  # outputs that no target has any more, with their digests
        self.dirty = False
        if not entry.exists():
            return
        try:
            with open(entry.path, "rb") as file:
                stored = json.load(file)
            if stored["version"] != VERSION:
                raise UsageError(f"{entry}: its format version is {stored['version']}; upgrade ckptbuild")
            self.targets, self.former = stored["targets"], dict(stored.get("former", {}))
            for record in self.targets.values():
                if lacking := Record.__required_keys__ - record.keys():
                    raise KeyError(min(lacking))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{entry}: not a valid lock file ({error}); if a merge left it so, take either side and build again"
            ) from error

    def set(self, name: str, record: Record | None) -> None:
        old = self.targets.get(name)
        if old == record:
            return
        self.dirty = True
        if old:
            self.former[old["output"]] = old["digest"]
            del self.targets[name]
        if record:
            self.former.pop(record["output"], None)
            self.targets[name] = record

    def save(self) -> None:
        if self.dirty:
            stored = {"version": VERSION, "targets": self.targets} | ({"former": self.former} if self.former else {})
            durable.write_text(self.path, json.dumps(stored, indent=1, sort_keys=True) + "\n")
            self.dirty = False
