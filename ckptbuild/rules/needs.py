"""The inputs that a target depends on as plain files, whatever they hold."""

from collections.abc import Sequence

from ckptbuild.engine.target import Context, Input
from ckptbuild.engine.workspace import CONTENT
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
    earlier = [context.outputs[target].path for target in rule.after if target in context.outputs]
    for name in dict.fromkeys(names):
        meaning = rule.names.get(name)
        if isinstance(meaning, Source):
            for member in rule.members(context, name, "listed"):
                found.append(files_at(context, member.entry.afresh(), step=member.step, checkpoint=True))
        elif meaning is not None:
            found += (_output_of(context, target) for target in meaning)
        else:
            entries = [e for e in globs.expand(rule.root, name) if e.exists() and not _is_skipped(context, e, earlier)]
            if not entries:
                typed = Entry.at(rule.root, name)
                raise Error(f"it needs {typed}, and there is no such file, source or target", "check the name")
            found += (files_at(context, entry, earlier) for entry in entries)
    return found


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
