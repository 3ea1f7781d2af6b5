"""The rule for an export."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckptbuild import formats
from ckptbuild.engine.target import Build, Context, Input, Result
from ckptbuild.errors import Error
from ckptbuild.rules.base import BadOption, listed
from ckptbuild.rules.needs import files_at, needs_of
from ckptbuild.rules.streaming import Streaming, format_by_suffix
from ckptbuild.runs.member import Member
from ckptbuild.storage.entries import Entry, is_url

if TYPE_CHECKING:
    from ckptbuild.rules.actions.exporting import Exporting

CONVERTED = ("saved_model", "tfjs_model")
_SHOWN = ("quantize", "dtype")
_STREAMED = ["safetensors", "torch", "npz", "npy", "tf_checkpoint", "tfjs"]
_OWNERS = {
    **dict.fromkeys(("key", "include", "exclude", "rename", "unwrap", "dtype", "optimizer"), _STREAMED),
    **dict.fromkeys(("variables", "meta", "graph"), _STREAMED),
    **dict.fromkeys(("model", "gin", "bindings", "root"), ("saved_model",)),
    **{"shard_size": ["safetensors", "tfjs", "tfjs_model"], "quantize": ["tfjs", "tfjs_model"]},
    **{"compress": ["npz"], "prefix": ["tf_checkpoint"]},
}


def size_in_bytes(size: int | str) -> int:
    """From a number, or text such as 500MB or 4 MiB."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(size).upper())
    if not found:
        raise ValueError(f"'{size}' is not a size such as 500MB")
    return max(1, round(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ")))


class Export(Streaming):
    kind = "export"

    def check(self) -> None:
        options, output = self.options, self.options.get("output", "")
        self.format: str = options.get("format") or format_by_suffix(output)
        if not self.format:
            raise BadOption("", "an export needs 'format', or an 'output' whose suffix names one")
        if format_by_suffix(output) not in ("", self.format):
            raise BadOption("output", f"its suffix is not that of the format {self.format}; change one of them")
        self.only_for("format", self.format, _OWNERS)
        if self.format == "saved_model":
            self.require("model", "format saved_model")
        if "meta" in options and "graph" in options:
            raise BadOption("graph", "'meta' and 'graph' both say where the variables are listed; keep one")
        if "python" in options and "graph" not in options and self.format not in CONVERTED:
            raise BadOption("python", f"the format {self.format} is written by ckptbuild itself; remove 'python'")
        for name in listed(options["from"]):
            if "best" not in options and isinstance(sweep := self.names.get(name), list) and len(sweep) > 1:
                remedy = f"name one, as in 'from: {sweep[-1]}', or give the export a matrix of its own"
                raise BadOption("from", f"'{name}' stands for {len(sweep)} targets, and an export takes one; {remedy}")
        self.written_as = self.format
        if self.format == "safetensors" and (not format_by_suffix(output) if output else "shard_size" in options):
            self.written_as = "huggingface"
        elif self.format == "safetensors" and "shard_size" in options:
            raise BadOption("shard_size", "shards need a folder; take the suffix off 'output'")

    def suffixes(self) -> Sequence[str]:
        return [next((suffix for suffix, name in formats.SUFFIXES.items() if name == self.written_as), "")]

    def settings(self) -> dict[str, Any]:
        """The options, as writers take them."""
        options = self.options
        return options | ({"shard_size": size_in_bytes(options["shard_size"])} if "shard_size" in options else {})

    def reading(self, context: Context, member: Member, *, newest: bool) -> Input:
        return self.input(context, member, self.written_as, whole=True, weight=1.0)

    def plan(self, context: Context) -> Build:
        members = self.selection(context, ordered="best" not in self.options, newest=True)
        if len(members) > 1 and self.options.keys() & {"best", "last"}:
            raise Error(f"an export takes one checkpoint, and the selection has {len(members)}; average them first")
        member = members[-1]
        item = self.reading(context, member, newest=True)
        summary = ", ".join(filter(None, [self.recipe.get("format", self.format), *map(self.recipe.get, _SHOWN)]))
        summary += "" if member.origin else f" of {self.describe([member])}"

        def action(staged: str) -> Result:
            if self.format in CONVERTED:
                self.work(context, [member], self.written_as).check_weights(member.save.open())
                item.measured(context.memo)  # which also checks the stored checksums
                return Result(discovered=self._convert(context, member, staged))
            variables, discovered = self._variables(context, member, staged)
            self.run(context, [member], self.work(context, [member], self.written_as, variables), staged)
            return Result(discovered=discovered)

        needs = needs_of(self, context, listed(self.options.get("gin")))
        if meta := self._meta(context, member):  # it may lie in an average, which `needs` passes over
            needs.append(files_at(context, meta))
        return Build(self.outputs[0], summary, action, [item], needs)

    def work(
        self, context: Context, members: Sequence[Member], written_as: str, variables: list[str] | None = None
    ) -> "Exporting":
        from ckptbuild.rules.actions.exporting import Converting, Exporting

        kind = Converting if written_as in CONVERTED else Exporting
        return kind(self.settings(), written_as, [self.keys(member) for member in members], variables)

    def _named(self, context: Context, key: str) -> list[Entry]:
        """The files that a key gives, each by its path or by the target that writes it."""
        found: list[Entry] = []
        for name in listed(self.options.get(key)):
            targets = self.names.get(name)
            found += (
                (context.outputs[t].afresh() for t in targets)
                if isinstance(targets, list)
                else [Entry.at(self.root, name)]
            )
        return found

    def _meta(self, context: Context, member: Member) -> Entry | None:
        """The file that lists a TF1 checkpoint's variables, where they are asked for."""
        if "graph" in self.options or not self.options.keys() & {"variables", "meta"}:
            return None
        entry = next(iter(self._named(context, "meta")), member.entry.plus(".meta").afresh())
        if not entry.is_file():
            raise Error(f"{entry}: no such file; say where the variables are listed with 'meta' or 'graph'")
        return entry

    def _variables(self, context: Context, member: Member, staged: str) -> tuple[list[str] | None, list[str]]:
        """The names of the variables to keep, and the files that were read to find them."""
        meta, discovered = self._meta(context, member), []
        if "graph" in self.options:
            from ckptbuild.rules import children

            meta = Entry(f"{staged}.meta", self.options["graph"])
            discovered = children.framework(context, "meta_graph", self.settings(), output=meta.path)
        if meta is None:
            return None, []
        from ckptbuild.formats.tensorflow.meta import variable_names

        return variable_names(meta, self.options.get("variables", "model")), discovered

    def _convert(self, context: Context, member: Member, staged: str) -> list[str]:
        from ckptbuild.rules import children

        wanted, called = (
            ("tf_checkpoint", "TensorFlow checkpoint")
            if self.format == "saved_model"
            else ("saved_model", "SavedModel")
        )
        if member.save.facts().format != wanted or is_url(member.entry.path):
            raise Error(
                f"the format {self.format} is made from a local {called}, which {member.entry} is not; change 'from'"
            )
        request = {"input": member.entry.path, "label": member.entry.label, "output": staged}
        options = self.settings() | {"gin": [file.spelled for file in self._named(context, "gin")]}
        options["bindings"] = listed(options.get("bindings"))
        return children.framework(context, self.format, options, **request)
