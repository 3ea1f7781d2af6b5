"""The rule for an export."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckptbuild import formats, progress
from ckptbuild.engine.target import Build, Context, Input, Result
from ckptbuild.errors import Error
from ckptbuild.formats.description import Converter, Flattening, Format, Sharding
from ckptbuild.options import BadOption, Options
from ckptbuild.rules import bases, interpreters
from ckptbuild.rules.base import listed
from ckptbuild.rules.needs import files_at, needs_of
from ckptbuild.rules.options import ExportOptions
from ckptbuild.rules.streaming import Streaming
from ckptbuild.runs.member import Member
from ckptbuild.storage.entries import Entry, is_url

if TYPE_CHECKING:
    from ckptbuild.rules.actions.exporting import Exporting

_SHOWN = ("quantize", "dtype")


class Export(Streaming):
    kind = "export"
    options: ExportOptions

    def check(self) -> None:
        options, by_suffix = self.options, formats.asked_by(self.options.output)
        if not (asked := formats.named(options.format) if options.format else by_suffix):
            raise BadOption("", "an export needs 'format', or an 'output' whose suffix names one")
        if by_suffix not in (None, asked):
            raise BadOption("output", f"its suffix is not that of the format {asked.name}", "change one of them")
        self.check_choice(asked.name)
        self.format = self.asked = asked
        self.flattening, sharded = options.view(Flattening), options.view(Sharding).shard_size
        if self.flattening.meta and self.flattening.graph:
            raise BadOption("graph", "'meta' and 'graph' both say where the variables are listed", "keep one")
        if self.flattening.python and not self.flattening.graph and not asked.converter:
            raise BadOption("python", f"the format {asked.name} is written by ckptbuild itself", "remove 'python'")
        if options.base and asked.converter and asked.converter.called:
            raise BadOption("base", f"the format {asked.name} is converted from one checkpoint", "remove 'base'")
        for name in options.from_:
            if not options.best and isinstance(sweep := self.names.get(name), list) and len(sweep) > 1:
                remedy = f"name one, as in 'from: {sweep[-1]}', choose by 'best', or give the export a matrix"
                raise BadOption("from", f"'{name}' stands for {len(sweep)} targets, and an export takes one", remedy)
        if asked.as_folder and (not by_suffix if options.output else sharded):
            self.format = formats.named(asked.as_folder)
        elif asked.as_folder and sharded:
            raise BadOption("shard_size", "shards need a folder", "take the suffix off 'output'")

    def suffixes(self) -> Sequence[str]:
        as_folder = self.format.converter and self.format.converter.most_in_a_file
        return [*self.format.suffixes[:1], *([""] if as_folder or not self.format.suffixes else [])]

    def _output(self, member: Member) -> Entry:
        """The default is a folder where the weights may not fit in one file."""
        if not (self.format.converter and self.outputs[1:]):
            return self.outputs[0]
        member.save.facts()
        values = member.save.recall("values", lambda held: sum(item.tensor.count for item in held.weights().values()))
        return self.outputs[values > self.format.converter.most_in_a_file]

    def reading(self, context: Context, member: Member, *, newest: bool) -> Input:
        return self.input(context, member, self.format, whole=True, weight=1.0)

    def plan(self, context: Context) -> Build:
        members = self.selection(context, ordered=not self.options.best, newest=True)
        if len(members) > 1:
            raise Error(f"an export takes one checkpoint, and the selection has {len(members)}", "average them first")
        member, converter = members[-1], self.format.converter
        base = bases.find(self, context, members)
        every, item = [*base, member], self.reading(context, member, newest=True)
        inputs = [*(self.input(context, one, self.format, whole=True, base=True) for one in base), item]
        summary = ", ".join(filter(None, [self.recipe.get("format", self.asked.name), *map(self.recipe.get, _SHOWN)]))
        summary += "" if member.origin and not self.options.best else f" of {self.describe([member])}"

        def action(staged: str) -> Result:
            if self.flattening.ema_weights and member.origin:
                from ckptbuild.rules.averaged_ema import check_averaged

                unnamed = converter and member.save.facts().format in converter.also_from
                check_averaged(context, member, self.keys(member), in_optimizer=bool(unnamed))
            if converter and not converter.called:
                exported = os.path.join(f"{staged}.input", "model")  # in staging, so it goes whatever happens
                os.mkdir(os.path.dirname(exported))
                self.run(context, every, self.work(context, every, self.format), exported)
                return self._convert(context, converter, Entry(exported, member.entry.label), staged)
            if converter:
                self.work(context, [member], self.format).check_weights(member.save.open())
                item.measured(context.memo)  # which also checks the stored checksums
                self._check_source(converter, member)
                return self._convert(context, converter, member.entry, staged, **self._contents(converter, member))
            variables, found = self._variables(context, every[0], staged)
            details = self.run(context, every, self.work(context, every, self.format, variables), staged)
            return Result({**found.details, **details}, discovered=found.discovered)

        files = self._input_keys() if converter else []
        needs = needs_of(self, context, [name for key in files for name in listed(self.options.given.get(key))])
        if meta := self._meta(context, every[0]):  # it may lie in an average, which `needs` passes over
            needs.append(files_at(context, meta))
        versions = interpreters.versions(self.root, self.options, converter.packages) if converter else {}
        return Build(self._output(every[0]), summary, action, inputs, needs, streams=not converter, versions=versions)

    def work(
        self, context: Context, members: Sequence[Member], form: Format, variables: list[str] | None = None
    ) -> Exporting:
        from ckptbuild.rules.actions.exporting import Converting, Exporting

        if form.converter and not form.converter.called:
            form = formats.named(form.converter.made_from)
        kind = Converting if form.converter else Exporting
        return kind(self.flattening, form, [self.keys(member) for member in members], variables)

    def _input_keys(self) -> list[str]:
        return [key for kind in self.asked.export for key, field in kind.fields.items() if field.is_input]

    def _named(self, context: Context, key: str) -> list[Entry]:
        """The files that a key gives, each by its path or by the target that writes it."""
        found: list[Entry] = []
        for name in listed(self.options.given.get(key)):
            targets = self.names.get(name)
            found += (
                (context.outputs[t].afresh() for t in targets)
                if isinstance(targets, list)
                else [Entry.at(self.root, name)]
            )
        return found

    def _meta(self, context: Context, member: Member) -> Entry | None:
        """The file that lists a TF1 checkpoint's variables, where they are asked for."""
        if self.flattening.graph or not (self.flattening.variables or self.flattening.meta):
            return None
        entry = next(iter(self._named(context, "meta")), member.entry.plus(".meta").afresh())
        if not entry.is_file():
            raise Error(entry, "no such file", "say where the variables are listed with 'meta' or 'graph'")
        return entry

    def _variables(self, context: Context, member: Member, staged: str) -> tuple[list[str] | None, Result]:
        """The names of the variables to keep, and what it took to find them."""
        meta, result = self._meta(context, member), Result()
        if self.flattening.graph:
            from ckptbuild.rules import children

            meta = Entry(f"{staged}.meta", self.flattening.graph)
            result = children.framework(context, "meta_graph", self.options, output=meta.path)
        return formats.variable_names(meta, self.flattening.variables or "model") if meta else None, result

    def _check_source(self, converter: Converter, member: Member) -> None:
        if member.save.facts().format not in (converter.made_from, *converter.also_from) or is_url(member.entry.path):
            raise Error(
                f"the format {self.format.name} is made from a local {converter.called}, which {member.entry} is not",
                "change 'from'",
            )

    def _contents(self, converter: Converter, member: Member) -> dict[str, Any]:
        """What a script that reads several formats is told of its input."""
        from ckptbuild.formats import ema

        if not converter.also_from:
            return {}
        checkpoint, copies = member.save.open(), dict[str, str]()
        if self.flattening.ema_weights and checkpoint.format == converter.made_from:
            _, copies, notices = ema.take(checkpoint)
            for text in notices:
                progress.notice(text)
        shapes = [item.tensor.shape for item in checkpoint.weights().values()]
        return {"format": checkpoint.format, "shapes": shapes, "copies": copies}

    def _convert(self, context: Context, converter: Converter, source: Entry, staged: str, **more: Any) -> Result:
        from ckptbuild.rules import children

        typed = {
            key: getattr(self.options.view(kind), f.attribute)
            for kind in self.format.export
            for key, f in kind.fields.items()
        }
        paths = {key: [file.spelled for file in self._named(context, key)] for key in self._input_keys()}
        request = {"input": source.path, "label": source.label, "output": staged, "target": self.name}
        return children.framework(context, converter.script, Options(typed | paths), **request, **more)
