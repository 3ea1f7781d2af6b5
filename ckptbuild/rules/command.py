"""The rule for a shell command."""

import os
from functools import partial

from ckptbuild import environment
from ckptbuild.engine import graph
from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.target import Build, Context, Input, Result
from ckptbuild.errors import Error
from ckptbuild.rules.base import Rule
from ckptbuild.rules.needs import files_at, needs_of
from ckptbuild.rules.options import CommandOptions
from ckptbuild.rules.shell import Reference, Script
from ckptbuild.runs.find import stamp_of
from ckptbuild.runs.source import Source
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry, relative, verify

# These describe the machine or the moment. Counting them would make the lock differ everywhere.
_MACHINE = {"HOME", "PATH", "PWD", "OLDPWD", "USER", "SHELL", "TMPDIR", "HOSTNAME", "SHLVL", "_"}
_MACHINE |= {"LD_LIBRARY_PATH", "PYTHONPATH"}


class Invocation:
    """A target's command at this moment, with all that it reads."""

    def __init__(self, rule: Rule, context: Context, key: str) -> None:
        from ckptbuild.rules.scripts import named_files  # slow to import, and most projects have no command

        self.rule, self.context, self.key, self.own = rule, context, key, rule.fields[key].script
        self.script: Script = rule.options.given[key]
        self.needs = needs_of(rule, context, [name for name in self.script.references if name != self.own])
        known, workspace = {item.entry.path for item in self.needs}, context.workspace
        named = [path for path in named_files(rule.root, self._with_outputs(), context.memo) if path not in known]
        entries = (workspace.found(path, rule.variables) for path in named)
        self.scripts = [
            context.memo.once(("script", entry.path, entry.label), partial(files_at, context, entry))
            for entry in entries
            if self._is_input(entry)
        ]

    def _with_outputs(self) -> Script:
        """The script with other targets' paths in it, since one of those may be a script that runs further files."""
        if not self.rule.after:
            return self.script
        pieces = list(self.script.pieces)
        for index, piece in enumerate(pieces):
            if isinstance(piece, Reference) and isinstance(targets := self.rule.names.get(piece.name), list):
                pieces[index] = [self.context.outputs[target].path for target in targets]
        return Script(pieces)

    def _is_input(self, script: Entry) -> bool:
        """One that another target writes must be made first. Its own output, or a later one, is no input."""
        name, workspace = self.rule.name, self.context.workspace
        if not workspace.is_current(script):
            return True
        path, targets = workspace.real(script.path) + os.sep, workspace.targets
        for other, target in targets.items():
            if any(path.startswith(workspace.real(output.path) + os.sep) for output in target.outputs):
                if other in self.rule.after or name in graph.ordered(targets, [other]):
                    return False
                if other in graph.ordered(targets, [name]):
                    return True
                raise Error(f"it runs {script}, which the target {other} writes", f"add '{other}' to its 'needs'")
        return False

    def hidden(self, *more: Entry) -> str:
        """A digest of what its shell sees and no record may hold: paths with values in them, and variables."""
        entries = (*(item.entry for item in self.needs), *more)
        paths = [self._argument(entry) for entry in entries if environment.names(entry.label)]
        read = [
            (name, os.environ[name]) for name in self.script.variables() if name in os.environ and name not in _MACHINE
        ]
        return digests.of_value([paths, read]) if paths or read else ""

    def _argument(self, entry: Entry) -> str:
        return Entry.at(self.rule.root, entry.spelled).label if environment.names(entry.label) else entry.label

    def run(self, path: str) -> str:
        """Run it with `path` as its own reference. Returns the end of what it printed."""
        from ckptbuild.rules import children

        rule, context = self.rule, self.context
        planned = {item.entry.path for item in self.needs}  # a checkpoint that has arrived since is not in the record

        def paths(name: str) -> list[str]:
            if name == self.own:
                return [relative(rule.root, path)]
            if isinstance(meaning := rule.names[name], Source):
                members = rule.members(context, name, "listed")
                return [self._argument(member.entry) for member in members if member.entry.path in planned]
            return [relative(rule.root, context.outputs[target].path) for target in meaning]

        return children.shell(context, self.script.render(paths))

    def verify(self) -> None:
        verify(item.entry for item in (*self.needs, *self.scripts))

    def forgive_links(self) -> None:
        """A hard link changes the ctime of an input and nothing else. Such an input is hashed again to make sure."""
        touched = [item for item in self.needs if _only_ctimes_changed(item)]
        again = (
            {item.entry.path: item for item in Invocation(self.rule, self.context, self.key).needs} if touched else {}
        )
        for item in touched:
            if (other := again.get(item.entry.path)) and other.digest == item.digest:
                item.entry.seen.update(other.entry.seen)


def _only_ctimes_changed(item: Input) -> bool:
    pairs = [(stamp, now) for path, stamp in item.entry.seen.items() if (now := Entry(path).stamp) != stamp]
    return bool(pairs) and all(old and now and old._replace(ctime=now.ctime) == now for old, now in pairs)


class Command(Rule):
    kind = "command"
    options: CommandOptions

    def check(self) -> None:
        self.in_cache = self.options.cache

    def plan(self, context: Context) -> Build:
        command, output = Invocation(self, context, "run"), self.outputs[0]

        def action(staged: str) -> Result:
            from ckptbuild.rules import staged_files

            command.run(staged)
            staged_files.prepare(staged, output.path)
            command.forgive_links()
            return Result()

        return Build(
            output, "command", action, command.needs, command.scripts, hidden=command.hidden(output), names_count=True
        )

    def is_unchanged(self, context: Context, record: Record, row: Row, entry: Entry) -> bool:
        """An edit to its code or data is meant to replace its output. A checkpoint that is saved again is not."""
        if stamp_of(entry) is None:
            return False
        if not row.keys() & {"step", "checkpoint"} and not context.workspace.output_around(entry.path):
            return True
        return row["digest"] in (files_at(context, entry, [entry.path]).digest, context.workspace.content(entry.path))
