"""Why a target must be built again. No reasons means that it is fresh."""

import json
import os
from collections.abc import Sequence
from typing import Any

from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.target import Build, Input, Target
from ckptbuild.engine.workspace import CONTENT, Workspace
from ckptbuild.errors import listing
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.memo import Memo


def of_recipe(target: Target, record: Record | None) -> list[str]:
    if record is None:
        return ["never built"]
    if record["rule"] != target.rule:
        return ["built by another version of its rule"]
    old, new = record["recipe"], target.recipe
    keys = sorted({*old, *new}) if old != new else []
    if old.get("from") != new.get("from"):  # which says why the sources that it names are others
        keys = [key for key in keys if key != "sources"]
    reasons = [_difference(key, old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)]
    if not reasons and record.get("environment", "") != target.environment:
        return ["an environment variable changed"]
    return reasons


def _difference(key: str, old: Any, new: Any) -> str:
    before, after = (json.dumps(value, ensure_ascii=False) for value in (old, new))
    if old is None or new is None:
        return f"'{key}' was {'added' if old is None else 'removed'}"
    return f"'{key}' changed" + (f" from {before} to {after}" if len(before + after) < 50 else "")


def of_output(workspace: Workspace, record: Record, planned: Entry | None = None) -> list[str]:
    digest = workspace.content(path := (planned or workspace.entry(record["output"])).path)
    if digest == record["digest"]:
        return []
    if digest is None:
        return ["output is missing"]
    return ["output is from another build" if digest in workspace.wrote(path) else "output was edited"]


def of_inputs(workspace: Workspace, plan: Build, record: Record, *, decided: bool) -> list[str]:
    """Nothing is read once the target is `decided` to be stale, or seen to be from what is remembered."""
    others = beyond_content(workspace, plan, record)
    pairs = (plan.inputs, record["inputs"]), (plan.needs, record.get("needs", []))
    reasons = [text for inputs, rows in pairs for text in _compare(inputs, rows, workspace.memo, reading=False)]
    if not (reasons or others or decided or all(item.digest for item in (*plan.inputs, *plan.needs))):
        reasons = [text for inputs, rows in pairs for text in _compare(inputs, rows, workspace.memo, reading=True)]
    return list(dict.fromkeys([*reasons, *others]))


def beyond_content(workspace: Workspace, plan: Build, record: Record) -> list[str]:
    """What a cache key does not cover: the files and packages that an action used, and the names that a shell sees."""
    reasons = []
    for row in record.get("discovered", []):
        entry = workspace.entry(row["path"])
        if not entry.exists() or workspace.memo.recall(CONTENT, entry, digests.of_entry) != row["digest"]:
            reasons.append(f"{row['path']} changed")
    # A package that is absent tells nothing, so an output stays fresh on a machine that could not build it.
    used = record.get("details", {}).get("versions", plan.versions)
    reasons += (f"{name} is now {now}" for name, now in plan.versions.items() if used.get(name) != now)
    if plan.names_count:
        before = [row["path"] for row in (*record["inputs"], *record.get("needs", []))]
        if before != (now := [item.entry.label for item in (*plan.inputs, *plan.needs)]):
            reasons += _renamed(before, now)
        elif os.path.basename(record["output"]) != os.path.basename(plan.output.label):
            reasons.append("its output has another name")
    if record.get("shell", "") != plan.hidden:
        reasons.append("an environment variable changed")
    return reasons


def _compare(inputs: Sequence[Input], rows: Sequence[Row], memo: Memo, *, reading: bool) -> list[str]:
    """Only content and order decide. The paths serve to explain."""
    differing: list[Input] = []
    for item, row in zip(inputs, rows, strict=False):
        digest = item.measured(memo) if reading and not differing else item.known(memo)
        if digest and digest != row["digest"]:
            differing.append(item)
    if not differing and len(inputs) == len(rows):
        return []
    before, now = [row["path"] for row in rows], [item.entry.label for item in inputs]
    if before == now:
        return [f"{listing((item.origin or _short(item.entry.label) for item in differing), 3)} changed"]
    return _renamed(before, now)


def _renamed(before: list[str], now: list[str]) -> list[str]:
    for phrase, paths, others in (("new input", now, set(before)), ("no longer uses", before, set(now))):
        if odd := [_short(path) for path in paths if path not in others]:
            return [f"{phrase} {listing(odd, 3)}"]
    return ["its inputs are in another order" if len(before) == len(now) else "the number of its inputs changed"]


def _short(path: str) -> str:
    """The file's name, or the whole path where the name alone would not tell it from its peers."""
    name = path.rpartition("/")[2]
    return name if any(character.isdigit() for character in name) else path
