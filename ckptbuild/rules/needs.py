"""The inputs that a target depends on as plain files, whatever they hold."""

from collections.abc import Sequence
from functools import partial

from ckptbuild.engine.target import Context, Input
from ckptbuild.engine.workspace import CONTENT
from ckptbuild.environment import typed
from ckptbuild.errors import Error
from ckptbuild.rules.base import Rule
from ckptbuild.runs.source import Source
from ckptbuild.storage import digests, globs, trees
from ckptbuild.storage.entries import Entry

NEVER_NEEDED = ("__pycache__", ".git")


def needs_of(rule: Rule, context: Context, names: Sequence[str] = ()) -> list[Input]:
    """What `needs` names, and then the further names or paths given."""
    return inputs_named(rule, context, [*rule.options.needs, *names])


def inputs_named(rule: Rule, context: Context, names: Sequence[str]) -> list[Input]:
    found: list[Input] = []
    earlier = tuple([context.outputs[target].path for target in rule.after if target in context.outputs])
    for name in dict.fromkeys(names):
        key = "needs", name, typed(name), None if name in rule.names else earlier
        found += context.memo.once(key, partial(_named, rule, context, name, earlier))
    return found


def _named(rule: Rule, context: Context, name: str, earlier: Sequence[str]) -> list[Input]:
    if isinstance(meaning := rule.names.get(name), Source):
        members = rule.members(context, name, "listed")
        return [files_at(context, member.entry.afresh(), step=member.step, checkpoint=True) for member in members]
    if meaning is not None:
        return [_output_of(context, target) for target in meaning]
    entries = [e for e in globs.expand(rule.root, name) if e.exists() and not _is_skipped(context, e, earlier)]
    if not entries:
        fact = f"it needs {Entry.at(rule.root, name)}, and there is no such file, source or target"
        raise Error(fact, "check the name")
    return [files_at(context, entry, earlier) for entry in entries]


def _output_of(context: Context, target: str) -> Input:
    entry = context.outputs[target].afresh()
    if context.workspace.targets[target].transient and not entry.exists():
        return Input(entry, context.workspace.lock.targets[target]["digest"], origin=target)
    if entry.is_folder():
        entry.files()  # so that a change to any of them is seen
    digest = context.workspace.content(entry.path)
    if digest is None or digest.startswith(trees.LINKED):
        digest = context.memo.recall(CONTENT, entry, digests.of_entry)
    return Input(entry, digest, origin=target)


def _is_skipped(context: Context, entry: Entry, earlier: Sequence[str]) -> bool:
    """What ckptbuild writes is no input, except for the outputs of the targets that this one comes after."""
    return context.workspace.is_current(entry) and not any(f"{entry.path}/".startswith(f"{path}/") for path in earlier)


def files_at(context: Context, entry: Entry, earlier: Sequence[str] = (), **notes: object) -> Input:
    """A file, or those of a folder or a prefix. Each is remembered by itself, and its name counts."""
    look = entry.afresh()
    if look.is_folder():
        files = look.files(lambda inner: inner.name in NEVER_NEEDED or _is_skipped(context, inner, earlier))
    else:
        names = [look.name] if look.exists() else [n for n in look.parent.names() if n.startswith(f"{look.name}.")]
        files = {name: look.parent / name for name in names}
    watched = {name: Entry(file.path, file.label, entry.seen) for name, file in files.items()}
    content = [(name, context.memo.recall(CONTENT, file, digests.of_entry)) for name, file in watched.items()]
    item = Input(entry, digests.of_value(content))
    item.notes |= notes
    return item
