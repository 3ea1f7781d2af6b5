"""Compares a record with those of its inputs that are here. What a clone lacks is no change."""

from collections.abc import Iterator

from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.target import Context
from ckptbuild.engine.workspace import CONTENT
from ckptbuild.errors import Error
from ckptbuild.formats.unusable import is_pointer
from ckptbuild.rules.base import Rule
from ckptbuild.rules.needs import files_at
from ckptbuild.runs.find import stamp_of
from ckptbuild.storage import digests, globs
from ckptbuild.storage.entries import Entry, is_url


def changes(rule: Rule, context: Context, record: Record) -> Iterator[str]:
    workspace = context.workspace
    earlier = [output.path for name in rule.after for output in workspace.targets[name].outputs]
    inputs = {row["path"]: row for row in record["inputs"]}  # a path that was saved again counts as it was last
    others = [row for row in (*record.get("needs", ()), *record.get("discovered", ())) if not _is_in(row, inputs)]
    # Scores outlive their checkpoints, and so does an output that was chosen by them.
    for row in others if rule.kind == "evaluation" or rule.rank(record) else [*inputs.values(), *others]:
        entry = workspace.entry(row["path"])
        if output := workspace.output_around(entry.path) if workspace.is_current(entry) else None:
            made = [one["digest"] for one in workspace.locked.get(output, ())]
            unchanged = "origin" not in row or row["origin"] in made
        elif not _is_here(entry) or any(path.startswith(f"{entry.path}/") for path in earlier):
            unchanged = True
        elif rule.writes_one_checkpoint and row["path"] in inputs:
            try:
                unchanged = rule.is_unchanged(context, record, row, entry)
            except Error:
                unchanged = False
        else:
            unchanged = row["digest"] == files_at(context, entry).digest or (
                entry.exists() and row["digest"] == context.memo.recall(CONTENT, entry, digests.of_entry)
            )
        if not unchanged:
            yield f"{row['path']} changed"
    recorded = inputs.keys() | {row["path"] for row in record.get("needs", ())}
    for pattern in (name for name in rule.options.needs if name not in rule.names and not is_url(name)):
        for entry in globs.expand(rule.root, pattern):
            if entry.label not in recorded and entry.exists() and not workspace.is_current(entry):
                yield f"new input {entry}"


def _is_in(row: Row, inputs: dict[str, Row]) -> bool:
    return row["path"] in inputs or row["path"].rpartition("/")[0] in inputs


def _is_here(entry: Entry) -> bool:
    """Git leaves a pointer for a file in LFS that it has not fetched."""
    if is_url(entry.path) or stamp_of(entry) is None:
        return False
    files = entry.files().values() if entry.is_folder() else [entry]
    return not any(map(is_pointer, files))
