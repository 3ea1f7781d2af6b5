"""LoRA adapters of different runs, joined exactly, since the mean of their factors is not that of their updates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptbuild import progress
from ckptbuild.adapters import join, peft
from ckptbuild.errors import Error
from ckptbuild.rules.actions import optimizers
from ckptbuild.rules.actions.averaging import Averaging
from ckptbuild.tensors import average
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.sums import Formula


@dataclass(frozen=True)
class Joining(Averaging):
    def check_origins(self, inputs: Sequence[Checkpoint]) -> None:
        join.refuse_variants(inputs)

    def combined(self, inputs: Sequence[Checkpoint], formula: Formula) -> Checkpoint:
        if asked := optimizers.asked(self.options):
            fact = f"adapters of different runs are joined at a new rank, so 'optimizer: {asked}' cannot be honoured"
            raise Error(fact, "remove 'optimizer'")
        if not self.method.is_weighted_sum or self.method.patterns or self.method.by_layer:
            raise Error("adapters of different runs are merged this way only once folded", "set 'base: auto'")
        policy = replace(self.policy, copy=[*self.policy.copy, peft.FACTOR.pattern + "$"])
        joined = join.join(inputs, average.average(inputs[-1], average.terms(inputs, policy), formula, policy), formula)
        if self.format.name != joined.format:
            raise Error("adapters from different runs are joined under a new config", "give 'output' a folder's name")
        progress.notice("these adapters are from different runs, so they are joined exactly, at the sum of their ranks")
        return joined
