from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from ckptbuild.methods.varying import NUMBERS, Weighing, one_each
from ckptbuild.options import option

if TYPE_CHECKING:
    from ckptbuild.tensors.dtypes import DType
    from ckptbuild.tensors.merges import Thinning
    from ckptbuild.tensors.sums import Formula
    from ckptbuild.tensors.tensor import Tensor


class TaskArithmetic(Weighing):
    """The base plus `scale` times the weighted sum of the inputs' differences from it."""

    needs_base = True
    is_weighted_sum = False
    normalizes_by_default = False
    elects: ClassVar[bool] = False

    scale: float = option("What the merged difference from the base is multiplied by.", 1, **NUMBERS["scale"])

    @property
    def ordered(self) -> bool:
        lists = (keys.get(key) for keys in (self.given, *self.tensors.values()) for key in NUMBERS)
        return any(isinstance(value, list) for value in lists)

    def plain_shares(self, count: int) -> list[float]:
        return [self.scale * share for share in super().plain_shares(count)]

    def thinning(self, name: str, tensors: Sequence[Tensor]) -> Thinning | None:
        return None

    def combine(self, name: str, tensors: Sequence[Tensor], dtype: DType, formula: Formula) -> Tensor:
        from ckptbuild.tensors.merges import Update, Updated

        thinning = self.thinning(name, tensors)
        update = Update(formula.weights, self.scale, self.normalizes, self.elects, thinning)
        return Updated(name, tensors, formula, dtype, update)


class Thinned(TaskArithmetic):
    """Task arithmetic on a part of each difference."""

    density: float | list[float] = option(
        "The share of each difference that is kept: one number, or one for each input.",
        required=True,
        **NUMBERS["density"],
    )

    def densities(self, count: int) -> list[float]:
        return one_each(self.density if isinstance(self.density, list) else [self.density] * count, "densities", count)

    def weights(self, count: int) -> list[float]:
        self.densities(count)
        return super().weights(count)
