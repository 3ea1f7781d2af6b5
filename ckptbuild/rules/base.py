"""What all rules share: their place in the graph, their recipe, and finding their inputs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ckptbuild.engine.target import Context, Input, Target
from ckptbuild.engine.workspace import CONTENT
from ckptbuild.errors import Error, UsageError
from ckptbuild.runs import order, select
from ckptbuild.runs.find import Finder
from ckptbuild.runs.member import Member, Source
from ckptbuild.storage import digests, globs
from ckptbuild.storage.entries import Entry, is_url, resolve

_NEVER_NEEDED = ("__pycache__", ".git")


class BadOption(UsageError):
    """A key that makes no sense as given. The manifest adds the place."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Declaration(NamedTuple):
    """A target as the manifest declares it, with its variables filled in and its names looked up."""

    name: str
    root: str
    options: dict[str, Any]
    recipe: dict[str, Any]  # the options and the sources used, with `${env.NAME}` left as typed
    environment: Mapping[str, str]  # the values of those variables
    names: Mapping[str, Source | list[str]]  # each name that it mentions: a source, or the targets that it stands for


def listed(value: str | Sequence[str] | None) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else list(value)


class Rule(Target):
    kind: ClassVar[str]
    version: ClassVar[int] = 1

    def __init__(self, declaration: Declaration) -> None:
        self.name, self.root, self.options, self.recipe, self.variables, self.names = declaration
        self.rule = f"{self.kind}/{self.version}"
        self.after = list(dict.fromkeys(name for names in self.names.values() if type(names) is list for name in names))
        # Where a source or the output lies is no part of the result, so only the other keys count here.
        hidden = {
            key: value
            for key, value in self.options.items()
            if self.variables and "${env." in str(self.recipe.get(key))
        }
        hidden.pop("output", None)
        self.environment = digests.of_value(sorted(hidden.items())) if hidden else ""
        if is_url(self.options.get("output", "")):
            raise BadOption("output", "an output is written locally; upload it with a command, or share it by --cache")
        self.check()
        suffixes = self.suffixes() if "output" not in self.options else [""]
        self.outputs = [self.output_path(suffix) for suffix in suffixes]

    def check(self) -> None:
        """Raise `BadOption` for keys that do not go together."""

    def suffixes(self) -> Sequence[str]:
        """Those that a default output may have."""
        return [""]

    def output_path(self, suffix: str) -> str:
        return resolve(self.root, self.options.get("output") or f"build/{self.name}{suffix}")

    def only_for(self, choice: str, value: str, owners: Mapping[str, Sequence[str]]) -> None:
        """Refuse keys that belong to another method or format."""
        for key, values in owners.items():
            if key in self.options and value not in values:
                raise BadOption(key, f"'{key}' is for {choice} {' or '.join(values)}, not {value}")

    def require(self, key: str, reason: str) -> None:
        if key not in self.options:
            raise BadOption("", f"{reason} needs '{key}'")

    def public(self, label: str) -> str:
        for name, value in sorted(self.variables.items(), key=lambda pair: -len(pair[1])):
            spellings = (value.rstrip("/"), Entry.at(self.root, value).label) if value.strip("/.") else ()
            if spelling := next((spelling for spelling in spellings if spelling in label), None):
                label = label.replace(spelling, f"${{env.{name}}}", 1)
        return label

    def private(self, recorded: str) -> str:
        if "${" not in recorded:
            return recorded
        for name, value in self.variables.items():
            recorded = recorded.replace(f"${{env.{name}}}", value.rstrip("/"))
        return Entry.at(self.root, recorded).label

    def paths(self) -> Iterator[str]:
        """Each path or pattern that the manifest gives it to read."""
        for source in self.names.values():
            if isinstance(source, Source):
                yield from (*source.paths, *listed(source.metrics))
        for key in ("needs", "gin", "meta"):
            yield from (name for name in listed(self.options.get(key)) if name not in self.names)

    def members(self, context: Context, name: str, *, ordered: bool) -> list[Member]:
        """The checkpoints of a source, or those that targets wrote."""
        meaning = self.names[name]
        if isinstance(meaning, Source):
            return order.members(Finder(self.root, meaning, context.memo, context.is_own), ordered=ordered)
        found = []
        for target in meaning:
            finder = Finder(self.root, Source([context.outputs[target]]), context.memo)
            for member in order.members(finder, ordered=ordered):
                member.origin = target
                found.append(member)
        return found

    def selection(self, context: Context, *, ordered: bool) -> list[Member]:
        ordered = ordered or "last" in self.options or "every" in self.options
        found = [m for name in listed(self.options["from"]) for m in self.members(context, name, ordered=ordered)]
        return select.select(self.root, found, self.options)

    def needs(self, context: Context, names: Sequence[str] = ()) -> list[Input]:
        """What `needs` names, and then the further names or paths given."""
        found: list[Input] = []
        for name in dict.fromkeys([*listed(self.options.get("needs")), *names]):
            meaning = self.names.get(name)
            if isinstance(meaning, Source):
                found += (self._files(context, m.entry.afresh()) for m in self.members(context, name, ordered=False))
            elif meaning is not None:
                for target in meaning:
                    entry = Entry.at(self.root, context.outputs[target])
                    found.append(Input(entry, context.memo.recall(CONTENT, entry, digests.of_entry), origin=target))
            else:
                entries = [
                    entry for entry in globs.expand(self.root, name) if entry.exists() and not context.is_own(entry)
                ]
                if not entries:
                    raise Error(f"it needs {name}, and there is no such file, source or target; check the name")
                found += (self._files(context, entry) for entry in entries)
        return found

    @staticmethod
    def _files(context: Context, entry: Entry) -> Input:
        """A file, or those of a folder or a prefix. Each is remembered by itself, and its name counts."""
        look = entry.afresh()
        if look.is_folder():
            files = look.files(lambda inner: inner.name in _NEVER_NEEDED or context.is_own(inner))
        else:
            names = [look.name] if look.exists() else [n for n in look.parent.names() if n.startswith(f"{look.name}.")]
            files = {name: look.parent / name for name in names}
        watched = {name: Entry(file.path, file.label, entry.seen) for name, file in files.items()}
        content = [(name, context.memo.recall(CONTENT, file, digests.of_entry)) for name, file in watched.items()]
        return Input(entry, digests.of_value(content))


def describe(members: Sequence[Member]) -> str:
    """Which checkpoints these are, in a few words."""
    first, last = members[0], members[-1]
    if len(members) == 1:
        return first.origin or os.path.basename(first.entry.label)
    if first.step is None or last.step is None or first.step >= last.step:
        return f"{len(members)} checkpoints"
    return f"{'epochs' if last.basis == 'epoch' else 'steps'} {first.step}..{last.step} ({len(members)})"
