"""Compares a record with those of its inputs that are here. What a clone lacks is no change, unless it has its like."""

import os
from collections.abc import Iterator
from contextlib import suppress

from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.target import Context
from ckptbuild.engine.workspace import CONTENT
from ckptbuild.errors import Error
from ckptbuild.formats.unusable import is_pointer
from ckptbuild.rules.base import Rule, listed
from ckptbuild.rules.needs import files_at
from ckptbuild.runs.find import stamp_of
from ckptbuild.runs.names import family
from ckptbuild.runs.save import Save
from ckptbuild.storage import digests, globs
from ckptbuild.storage.entries import Entry, is_url


def changes(rule: Rule, context: Context, record: Record) -> Iterator[str]:
    workspace = context.workspace
    earlier = [output.path for name in rule.after for output in workspace.targets[name].outputs]
    inputs = {row["path"]: row for row in record["inputs"]}  # a path that was saved again counts as it was last
    others = [row for row in (*record.get("needs", ()), *record.get("discovered", ())) if not _is_in(row, inputs)]
    # Scores outlive their checkpoints, and so does an output that was chosen by them.
    scored = rule.kind == "evaluation" or rule.rank(record)
    here, absent = set[object](), dict[str, object]()
    for row in (*(row for row in inputs.values() if row.get("base") or not scored), *others):
        entry, is_read = workspace.entry(row["path"]), rule.writes_one_checkpoint and row["path"] in inputs
        is_checkpoint = bool(is_read or row.get("checkpoint"))
        if output := workspace.output_around(entry.path) if workspace.is_current(entry) else None:
            made = [one["digest"] for one in workspace.locked.get(output, ())]
            if "origin" in row and row["origin"] not in made:
                yield f"{row['path']} changed"
        elif _is_here(entry) and (not is_checkpoint or _has_weights(context, entry)):
            here.add(_like(row, entry, is_checkpoint))
            covers_outputs = any(path.startswith(f"{entry.path}/") for path in earlier)  # which need not be here
            if not covers_outputs and not _is_unchanged(rule, context, record, row, is_read):
                yield f"{row['path']} changed"
        elif not (is_read and (rule.accumulates or rule.is_final)):  # those are meant to outlive their checkpoints
            absent[row["path"]] = _like(row, entry, is_checkpoint)
    yield from (
        f"{path} is gone" for path, like in absent.items() if like in here and _is_deleted(workspace.entry(path))
    )
    recorded = inputs.keys() | {row["path"] for row in record.get("needs", ())}
    given = (name for key, value in rule.options.given.items() if rule.fields[key].is_input for name in listed(value))
    for pattern in (name for name in given if name not in rule.names and not is_url(name)):
        for entry in globs.expand(rule.root, pattern):
            if entry.label not in recorded and entry.exists() and not workspace.is_current(entry):
                yield f"new input {entry}"
    judged = {row["digest"] for row in record["inputs"]}
    for name in rule.scored:  # a window may have gone before it could be scored
        made_now = workspace.lock.targets.get(name)
        if made_now and made_now["digest"] not in judged and not workspace.targets[name].is_final:
            yield f"no score for {name}"


def _is_unchanged(rule: Rule, context: Context, record: Record, row: Row, is_read: bool) -> bool:
    entry = context.workspace.entry(row["path"])
    if not is_read:
        return bool(
            row["digest"] == files_at(context, entry).digest
            or (entry.exists() and row["digest"] == context.memo.recall(CONTENT, entry, digests.of_entry))
        )
    try:
        return rule.is_unchanged(context, record, row, entry)
    except Error:
        return False


def _like(row: Row, entry: Entry, is_checkpoint: bool) -> object:
    """A clone has all of a folder's checkpoints, or of its files of one type, or else none of them."""
    kind = bool(row.get("base")) if is_checkpoint else os.path.splitext(entry.name)[1] or family(entry.name)
    return os.path.dirname(entry.path), kind


def _is_deleted(entry: Entry) -> bool:
    """What git ignores was never in a clone."""
    import subprocess

    if is_url(entry.path) or stamp_of(entry):
        return False
    with suppress(OSError):
        asked = ["git", "check-ignore", "--", entry.name, f"{entry.name}/"]
        return subprocess.run(asked, cwd=entry.parent.path, capture_output=True, check=False).returncode != 0
    return True


def _is_in(row: Row, inputs: dict[str, Row]) -> bool:
    """An adapter's config stands in a record for how its inputs are related, not for its bytes."""
    return row["path"].removesuffix("/adapter_config.json") in inputs


def _has_weights(context: Context, entry: Entry) -> bool:
    """Git may hold a checkpoint's config or index, and ignore the rest."""
    try:
        return Save(entry.afresh(), context.memo).fault() is None
    except Error:
        return False


def _is_here(entry: Entry) -> bool:
    """Git leaves a pointer for a file in LFS that it has not fetched."""
    if is_url(entry.path) or stamp_of(entry) is None:
        return False
    files = entry.files().values() if entry.is_folder() else [entry]
    return not any(map(is_pointer, files))
