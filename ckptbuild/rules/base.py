"""What all rules share: their place in the graph, their recipe, and the checkpoints that a name stands for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from ckptbuild import environment
from ckptbuild.engine.lock import Record
from ckptbuild.engine.target import Build, Context, Target
from ckptbuild.formats import FORMATS
from ckptbuild.options import BadOption
from ckptbuild.rules import candidates
from ckptbuild.rules.options import TargetOptions, kinds
from ckptbuild.runs import series
from ckptbuild.runs.find import Finder
from ckptbuild.runs.member import Member
from ckptbuild.runs.select import Best
from ckptbuild.runs.source import Source
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry, is_url


class Declaration(NamedTuple):
    """A target as the manifest declares it, with its variables filled in and its names looked up."""

    name: str
    root: str
    options: dict[str, Any]
    recipe: dict[str, Any]  # the options and the sources used, with `${env.NAME}` left as typed
    environment: Mapping[str, str]  # the values of those variables
    names: Mapping[str, Source | list[str]]  # each name that it mentions: a source, or the targets that it stands for


def listed(value: str | Sequence[str] | Mapping[str, str] | None) -> list[str]:
    if isinstance(value, str):
        return [value]
    return list(value.values() if isinstance(value, Mapping) else value or ())


class Rule(Target):
    kind: ClassVar[str]
    version: ClassVar[int] = 1
    options: TargetOptions
    # Of every format, since a command may write any.
    opened_first = tuple(end for form in FORMATS for end in form.opened_first)
    indexes = tuple(end for form in FORMATS for end in form.indexes)

    def __init__(self, declaration: Declaration) -> None:
        self.name, self.root, given, self.recipe, self.variables, self.names = declaration
        self.options, self.fields = cast(TargetOptions, kinds()[self.kind].options(given)), kinds()[self.kind].fields
        self.choices: list[Best] = []  # of the targets that choose among its outputs or candidates
        self.rule = f"{self.kind}/{self.version}"
        self.after = list(dict.fromkeys(name for names in self.names.values() if type(names) is list for name in names))
        self.environment = self.source_location = ""
        if self.variables:
            self._digest_variables()
        if is_url(self.options.output):
            raise BadOption("output", "an output is written locally", "copy it to a bucket with 'publish'")
        self.publish = self.options.publish
        if self.publish and not self.publish.startswith(("s3://", "gs://", "az://")):
            raise BadOption(
                "publish",
                "it takes a URL that starts with s3://, gs:// or az://",
                "for any other place, write a command with 'cache: false'",
            )
        if self.options.files:
            self._check_files()
        self.check()
        stem = self.output("")
        self.outputs = (
            [stem] if self.options.output else [Entry(stem.path + s, stem.label + s) for s in self.suffixes()]
        )

    def check(self) -> None:
        """Raise `BadOption` for keys that do not go together."""

    def _digest_variables(self) -> None:
        """Where a source or the output lies is no part of the result, so those values are kept apart."""
        keys = self.options.given.keys() - {"output", "from", "base"}
        hidden = [(key, self.options.given[key]) for key in sorted(keys) if "${env." in str(self.recipe.get(key))]
        self.environment = digests.of_value(hidden) if hidden else ""
        used = environment.names(str([self.recipe.get(key) for key in ("sources", "from", "base")]))
        places = [Entry.at(self.root, value).label for name, value in sorted(self.variables.items()) if name in used]
        self.source_location = digests.of_value(places) if places else ""

    def _check_files(self) -> None:
        for name in listed(self.options.files):
            if is_url(name) or isinstance(self.names.get(name), Source):
                raise BadOption("files", f"'{name}' is neither a local path nor a target", "fetch it with a command")
        for name in self.options.files if isinstance(self.options.files, Mapping) else ():
            if {"", ".", ".."} & set(name.split("/")):
                raise BadOption("files", f"'{name}' is no name inside a folder", "write one such as docs/card.md")

    def completed(self, context: Context, plan: Build) -> Build:
        if not self.options.files:
            return plan
        from ckptbuild.rules.added_files import added

        return added(self, context, plan)

    def changes(self, context: Context, record: Record) -> list[str]:
        from ckptbuild.rules.in_clone import changes

        return list(changes(self, context, record))

    def suffixes(self) -> Sequence[str]:
        """Those that a default output may have."""
        return [""]

    def output(self, suffix: str) -> Entry:
        return Entry.at(self.root, self.options.output or f"build/{self.name}{suffix}")

    def check_choice(self, value: str) -> None:
        """Refuse the keys of another method or format, and ask for those that this one needs."""
        _, options, choice, _ = kinds()[self.kind]
        assert choice is not None
        choice.check(value, self.options.given, options.fields)

    def source_paths(self) -> Iterator[str]:
        return (path for source in self.names.values() if isinstance(source, Source) for path in source.paths)

    def paths(self) -> Iterator[str]:
        """Each path or pattern that the manifest gives it to read."""
        for source in self.names.values():
            if isinstance(source, Source):
                yield from (*source.paths, *(path for path in source.metrics if path not in self.names))
        for key, value in self.options.given.items():
            yield from (name for name in listed(value) if name not in self.names) if self.fields[key].is_input else ()

    def members(self, context: Context, name: str, use: series.Use) -> list[Member]:
        """The checkpoints of a source, or those that targets wrote."""

        def path_of(target: str) -> str:
            return environment.expand(context.outputs[target].label)  # type: ignore[no-any-return]

        meaning, workspace = self.names[name], context.workspace
        if isinstance(meaning, Source):
            logs = (
                [*map(path_of, made)] if type(made := self.names.get(log)) is list else [log] for log in meaning.metrics
            )
            source = meaning._replace(metrics=[path for paths in logs for path in paths])
            return series.members(Finder(self.root, context.memo, workspace.is_derived), source, use)
        return [member for target in meaning for member in candidates.output_of(context, self.name, target, use)]
