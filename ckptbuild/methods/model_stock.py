import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptbuild.errors import TooFew
from ckptbuild.methods.base import Method

if TYPE_CHECKING:
    from ckptbuild.tensors.dtypes import DType
    from ckptbuild.tensors.sums import Formula
    from ckptbuild.tensors.tensor import Tensor


class ModelStock(Method):
    """For each tensor, a point between the base and the inputs' mean: nearer the mean, the more the inputs agree."""

    needs_base = True
    compares_updates = True
    is_weighted_sum = False
    rereads = True

    @property
    def ordered(self) -> bool:
        return False

    def weights(self, count: int) -> list[float]:
        if count < 2:
            raise TooFew("model_stock takes at least 2 checkpoints beside the base", "add one to 'from'")
        return super().weights(count)

    def combine(self, name: str, tensors: Sequence[Tensor], dtype: DType, formula: Formula) -> Tensor:
        from dataclasses import replace

        from ckptbuild.tensors.merges import Angled, Cosines

        def weigh(cosines: Cosines) -> Formula:
            count, cosine = len(tensors) - 1, math.fsum(cosines.values()) / len(cosines)
            divisor = 1 + (count - 1) * cosine
            t = count * cosine / divisor if abs(divisor) >= 1e-6 else 0.0
            return replace(formula, weights=[1 - t, *[t / count] * count], divisor=1.0)

        return Angled(name, tensors, formula, dtype, weigh, from_base=True)
