"""`files`: the user's own files, or other targets' outputs, in a folder output."""

import os
import shutil
from collections.abc import Iterator, Mapping

from ckptbuild.engine.target import Build, Context, Input, Result
from ckptbuild.errors import Error
from ckptbuild.progress import notice
from ckptbuild.rules.base import Rule, listed
from ckptbuild.rules.needs import NEVER_NEEDED, inputs_named
from ckptbuild.storage import digests, durable, globs
from ckptbuild.storage.entries import Entry


def added(rule: Rule, context: Context, plan: Build) -> Build:
    items: dict[str, Input] = {}
    for name, item in _named(rule, context):
        if items.setdefault(name, item).entry.path != item.entry.path:
            fact = f"'files' gives two files called {name}"
            raise Error(fact, "name each, as in 'files: {NAME: PATH}'")
    needs = [
        Input(item.entry, digests.of_value([name, item.digest]), origin=item.origin) if item.origin else item
        for name, item in items.items()
    ]

    def action(staged: str) -> Result:
        result = plan.action(staged)
        if not os.path.isdir(staged) or os.path.islink(staged):
            raise Error(f"'files' go into a folder, and {plan.output} is a file", "write a folder, or remove 'files'")
        for name, item in items.items():
            for place, file in _files(context, name, item).items():
                _copy(file, Entry(staged, plan.output.label), place)
        return result

    # A folder's digest leaves out its own name, and only for the match of a glob is that not in the recipe.
    matched = any(map(globs.is_pattern, listed(rule.options.files))) and any(i.entry.is_folder() for i in needs)
    return plan._replace(action=action, needs=[*plan.needs, *needs], names_count=plan.names_count or matched)


def _named(rule: Rule, context: Context) -> Iterator[tuple[str, Input]]:
    given = rule.options.files
    for name, source in given.items() if isinstance(given, Mapping) else (("", one) for one in listed(given)):
        yield from ((name or item.entry.name, item) for item in inputs_named(rule, context, [source]))


def _files(context: Context, name: str, item: Input) -> dict[str, Entry]:
    def is_skipped(entry: Entry) -> bool:
        return entry.name in NEVER_NEEDED or (not item.origin and context.workspace.is_current(entry))

    top = item.entry.afresh()
    return {name: top} if top.is_file() else {f"{name}/{key}": file for key, file in top.files(is_skipped).items()}


def _copy(file: Entry, folder: Entry, name: str) -> None:
    path, top = (folder / name).path, os.path.realpath(folder.path)
    if os.path.join(os.path.realpath(os.path.dirname(path)), "") != os.path.join(top, os.path.dirname(name), ""):
        raise Error(f"{name} would lie behind a link in {folder}", "give it another name in 'files'")
    if os.path.lexists(path):
        notice(f"{file} takes the place of its own {name}")
        durable.remove(path)  # it may be a link to an input
    os.makedirs(os.path.dirname(path), exist_ok=True)
    shutil.copyfile(file.path, path)
    os.chmod(path, os.stat(path).st_mode | os.stat(file.path).st_mode & 0o111)
