"""The rule for an average."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptbuild.engine.target import Build, Context, Input, Result
from ckptbuild.errors import Error
from ckptbuild.rules import weights
from ckptbuild.rules.base import BadOption
from ckptbuild.rules.needs import needs_of
from ckptbuild.rules.streaming import Streaming, format_by_suffix
from ckptbuild.runs.member import Member
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.rules.actions.averaging import Averaging

_OWNERS = {
    **{"decay": ["ema"], "debias": ["ema"], "curve": ["anneal"], "weights": ["weighted"], "normalize": ["weighted"]},
    **{"evaluate": ["greedy"], "mode": ["greedy"], "running": ["mean", "ema"]},
}
_FOREIGN = (".onnx", ".gguf", ".tflite", ".pb", ".msgpack")
_KERAS = (".weights.h5", ".h5", ".keras")


class Average(Streaming):
    kind = "average"

    @property
    def method(self) -> str:
        return str(self.options.get("method", "mean"))

    def check(self) -> None:
        self.only_for("method", self.method, _OWNERS)
        if self.method == "weighted":
            self.require("weights", "method weighted")
            given = self.options["weights"]
            if not all(abs(weight) < 1e300 for weight in given):
                raise BadOption("weights", "a weight is too large")
            if self.options.get("normalize", True) and abs(math.fsum(given)) <= 1e-6 * math.fsum(map(abs, given)):
                raise BadOption("weights", "they sum to about zero; to use them as they are, set 'normalize: false'")

    def suffixes(self) -> Sequence[str]:
        return ["", ".pt", ".safetensors", ".npz", *_KERAS]

    def destination(self, newest: Member) -> tuple[Entry, str]:
        """The output's path and its format."""
        facts = newest.save.facts(hold=True)
        output = self.output(facts.suffix)
        if "output" not in self.options:
            return output, facts.written_as
        if output.path.endswith(_KERAS) and facts.format != "keras":
            raise Error(f"only Keras files are averaged into a Keras file, and {newest.entry} is none; change 'output'")
        if output.path.endswith(_FOREIGN):
            raise Error(f"ckptbuild writes no {os.path.splitext(output.path)[1]} files; change 'output'")
        asked = format_by_suffix(output.path) or ("torch" if output.path.endswith(".ckpt") and facts.suffix else "")
        return output, asked or facts.written_as

    def reading(self, context: Context, member: Member, *, newest: bool) -> Input:
        return self.input(context, member, self.destination(member)[1], whole=newest)

    def plan(self, context: Context) -> Build:
        members = self.selection(context, ordered=self.method != "mean")
        output, written_as = self.destination(members[-1])
        given = weights.weights(self.options, len(members))
        divisor = weights.divisor(self.options, given)
        inputs = [
            self.input(context, member, written_as, whole=index == len(members) - 1, weight=weight / divisor)
            for index, (member, weight) in enumerate(zip(members, given, strict=True))
        ]
        needs = needs_of(self, context)
        # Adapters of one run and of several are combined differently, so there the paths count as well.
        if config := adapter_config(members[-1]):
            needs.append(Input(config, digests.of_value(of_one_run(members))))

        def action(staged: str) -> Result:
            self.run(context, members, self.work(context, members, written_as), staged)
            return Result()

        return Build(output, f"{self.recipe.get('method', 'mean')} of {self.describe(members)}", action, inputs, needs)

    def work(self, context: Context, members: Sequence[Member], written_as: str) -> "Averaging":
        from ckptbuild.rules.actions.averaging import Averaging

        options = {key: value for key, value in self.options.items() if key != "evaluate"}
        options["device"] = context.settings.device or options.get("device", "cpu")
        return Averaging(options, written_as, [self.keys(member) for member in members], of_one_run(members))


def adapter_config(member: Member) -> Entry | None:
    config = member.entry / "adapter_config.json"
    return config if member.save.facts().format == "huggingface" and config.exists() else None


def of_one_run(members: Sequence[Member]) -> bool:
    """Whether one trainer saved them, each at a step of its own."""
    runs, moments = {member.run.identity for member in members}, {member.save.entry.path for member in members}
    return len(moments) == 1 or (len(runs) == 1 and all(member.run.proven and not member.aside for member in members))
