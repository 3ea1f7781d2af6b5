"""An average: the newest input, with its weights combined with those of the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckptbuild import formats
from ckptbuild.adapters import join, vocabulary
from ckptbuild.adapters.updates import unrounded
from ckptbuild.errors import Error
from ckptbuild.formats import configs
from ckptbuild.formats.configs import ADAPTER_CONFIG
from ckptbuild.formats.description import Flattening
from ckptbuild.methods import Method
from ckptbuild.rules.actions import optimizers, tailoring
from ckptbuild.rules.actions.exporting import Exporting, flat, notice_unmatched, with_keys, with_units
from ckptbuild.rules.actions.work import Work, contents
from ckptbuild.rules.options import AverageOptions
from ckptbuild.tensors import average, bases, names, nans, origins, placeholders, spools
from ckptbuild.tensors.checkpoint import Checkpoint, Need, Role
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.layout import Layout
from ckptbuild.tensors.sums import Formula
from ckptbuild.tensors.tensor import Tensor


@dataclass(frozen=True)
class Averaging(Work):
    options: AverageOptions
    one_run: bool = True

    @cached_property
    def method(self) -> Method:
        return self.options.chosen_method()

    @property
    def policy(self) -> average.Policy:
        return average.Policy(self.options.optimizer, self.options.copy, self.dtype, any(self.keys))

    def formula(self, checkpoints: Sequence[Checkpoint], given: Sequence[float], divisor: float) -> Formula:
        newest = checkpoints[-1]
        return Formula(
            [checkpoint.label for checkpoint in checkpoints],
            given,
            divisor,
            keeps=self.method.keeps_equal_values,
            allow_nonfinite=self.allows("nonfinite"),
            device=self.options.device,
            nan_free={name for name, key in names.matching_names(newest).items() if nans.is_checked(newest.items[key])},
        )

    def keyed(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """The inputs with their `key` applied. At least one must have it."""
        first = 0 if self.based else len(checkpoints) - 1
        checkpoints = [self._completed(one, whole=index == first) for index, one in enumerate(checkpoints)]
        formats.check_dtype(self.format, self.options)
        optimizers.check(checkpoints[first], self.options, self.format, kept=self._keeps_all(checkpoints[first]))
        result = [with_keys(checkpoint, keys) for checkpoint, keys in zip(checkpoints, self.keys, strict=False)]
        if all(new is old for new, old in zip(result, checkpoints, strict=True)):
            names.with_key(checkpoints[-1], self.keys[-1])
        return [with_units(checkpoint) for checkpoint in result]

    def check(self, inputs: Sequence[Checkpoint]) -> None:
        """Refuse inputs, as `keyed` gives them, that do not belong together. It reads only configs and a sample."""
        policy = self.policy
        for checkpoint in inputs:
            placeholders.refuse(
                checkpoint.label, (checkpoint.items[key] for key in policy.combined(checkpoint).values())
            )
        if policy.copy:
            notice_unmatched("copy", policy.copy, average.spellings(inputs[-1]))
        if not self.allows("unrelated"):
            configs.refuse_other_bases(inputs)
        configs.notice_differences(inputs)
        for part in formats.components(inputs[-1]):
            if not self.one_run and join.is_factored(part.checkpoint):
                raise Error(
                    inputs[-1].label,
                    f"'{part.place}' is an adapter, and those of different runs are joined, not averaged",
                    f"name their own folders, such as {part.checkpoint.label}",
                )
        if not self.one_run and len(inputs) > 1:
            self.check_origins(inputs)

    def check_origins(self, inputs: Sequence[Checkpoint]) -> None:
        origins.check(inputs, self.policy, allow=self.allows("unrelated"))

    def reads(self, checkpoint: Checkpoint, keys: Sequence[str], *, whole: bool) -> dict[str, Tensor]:
        checkpoint = with_units(with_keys(self._completed(checkpoint, whole=whole), keys))
        if whole:
            items = self.policy.carried(checkpoint).items if self._keeps_all(checkpoint) else checkpoint.weights()
            return contents(items, checkpoint.files)
        combined = {name: checkpoint.items[key] for name, key in sorted(self.policy.combined(checkpoint).items())}
        return contents(combined, {name: file for name, file in checkpoint.files.items() if name == ADAPTER_CONFIG})

    def _completed(self, checkpoint: Checkpoint, *, whole: bool) -> Checkpoint:
        if whole:
            optimizers.refuse_omitted(checkpoint, self.options)
        wanted = self.format.name == checkpoint.format and (whole or not self.based)
        return checkpoint.completed(Need(whole, optimizers.asked(self.options))) if wanted else checkpoint

    def _keeps_all(self, newest: Checkpoint) -> bool:
        own = formats.named(newest.format)
        return self.format == own or (self.format.name == own.flattened_as and "optimizer" in self.options.given)

    def lay_out(self, checkpoints: Sequence[Checkpoint]) -> Layout:
        if self.based:
            return self.finish(self.merged(*checkpoints))
        inputs = self.keyed(checkpoints)
        self.check(inputs)
        return self.finish(self.combined(inputs, self._usual_formula(inputs[-1], inputs)))

    def _usual_formula(self, template: Checkpoint, inputs: Sequence[Checkpoint]) -> Formula:
        """That of a tensor with no numbers of its own."""
        method = self.method.at([], 0.0)
        formula = self.formula([template], weights := method.weights(len(inputs)), method.divisor(weights))
        return replace(formula, labels=[checkpoint.label for checkpoint in inputs])

    def merged(self, base: Checkpoint, *given: Checkpoint) -> Checkpoint:
        """The base, with the inputs' combined weights in place of its own."""
        full = [self.on_base(base, checkpoint) for checkpoint in given]
        base, *inputs = self.keyed([vocabulary.untied_like(base, full), *full])
        policy, labels = self.policy, [checkpoint.label for checkpoint in (base, *given)]
        for checkpoint in (base, *inputs):
            placeholders.refuse(checkpoint.label, checkpoint.weights().values())
        notice_unmatched("copy", policy.copy, [*average.spellings(base), *average.spellings(inputs[-1])])
        template, terms = bases.match(base, inputs, policy)
        terms = {name: [*map(unrounded, tensors)] for name, tensors in terms.items()}
        self.check_match(bases.Match(template, terms), base, inputs)
        formula = self._usual_formula(template, given)
        if self.method.needs_base:
            return self._average(template, terms, replace(formula, labels=labels))
        return self._average(template, {name: tensors[1:] for name, tensors in terms.items()}, formula)

    def combined(self, inputs: Sequence[Checkpoint], formula: Formula) -> Checkpoint:
        return self._average(inputs[-1], average.terms(inputs, self.policy), formula)

    def _average(self, template: Checkpoint, terms: dict[str, list[Tensor]], formula: Formula) -> Checkpoint:
        methods = tailoring.methods(self.method, template, terms)

        def combine(name: str, tensors: Sequence[Tensor], dtype: DType, formula: Formula) -> Tensor:
            if (method := methods.get(name, self.method)) is not self.method:
                weights = method.weights(len(formula.weights))
                formula = replace(formula, weights=weights, divisor=method.divisor(weights))
            if method.rereads:
                return spools.around(tensors, lambda own: method.combine(name, own, dtype, formula))
            return method.combine(name, tensors, dtype, formula)

        return average.average(template, terms, formula, self.policy, combine)

    def finish(self, result: Checkpoint) -> Layout:
        """The layout of the average in the output's format."""
        if self.format.name == result.format:
            return formats.layout(result.format, result, self.options)
        if self.format.name != formats.named(result.format).flattened_as:
            keys = own if len(own := self.keys[0 if self.based else -1]) > 1 else []
            return Exporting(Flattening(nonfinite="allow"), self.format, [keys]).lay_out([result])  # checked already
        # Each state dict goes under its path in a flat file.
        several = len(names.groups(result)) > 1
        items = {
            k: i
            for k, i in result.items.items()
            if (i.role is Role.WEIGHT and (several or not i.loose))
            or (self._keeps_all(result) and i.role is Role.OPTIMIZER)
        }
        named = {key: item._replace(name=names.full_name(item)) if several else item for key, item in items.items()}
        return flat(result, named, self.format, Flattening())
