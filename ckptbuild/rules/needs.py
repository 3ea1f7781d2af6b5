"""The inputs that a target depends on as plain files, whatever they hold."""

from collections.abc import Sequence

from ckptbuild.engine.target import Context, Input
from ckptbuild.engine.workspace import CONTENT
from ckptbuild.errors import Error
from ckptbuild.rules.base import Rule, listed
from ckptbuild.runs.member import Source
from ckptbuild.storage import digests, globs
from ckptbuild.storage.entries import Entry

_NEVER_NEEDED = ("__pycache__", ".git")


def needs_of(rule: Rule, context: Context, names: Sequence[str] = ()) -> list[Input]:
    """What `needs` names, and then the further names or paths given."""
    found: list[Input] = []
    for name in dict.fromkeys([*listed(rule.options.get("needs")), *names]):
        meaning = rule.names.get(name)
        if isinstance(meaning, Source):
            found += (files_at(context, m.entry.afresh()) for m in rule.members(context, name, ordered=False))
        elif meaning is not None:
            for target in meaning:
                entry = Entry.at(rule.root, context.outputs[target])
                found.append(Input(entry, context.memo.recall(CONTENT, entry, digests.of_entry), origin=target))
        else:
            entries = [e for e in globs.expand(rule.root, name) if e.exists() and not context.is_current(e)]
            if not entries:
                raise Error(f"it needs {name}, and there is no such file, source or target; check the name")
            found += (files_at(context, entry) for entry in entries)
    return found


def files_at(context: Context, entry: Entry) -> Input:
    """A file, or those of a folder or a prefix. Each is remembered by itself, and its name counts."""
    look = entry.afresh()
    if look.is_folder():
        files = look.files(lambda inner: inner.name in _NEVER_NEEDED or context.is_current(inner))
    else:
        names = [look.name] if look.exists() else [n for n in look.parent.names() if n.startswith(f"{look.name}.")]
        files = {name: look.parent / name for name in names}
    watched = {name: Entry(file.path, file.label, entry.seen) for name, file in files.items()}
    content = [(name, context.memo.recall(CONTENT, file, digests.of_entry)) for name, file in watched.items()]
    return Input(entry, digests.of_value(content))
