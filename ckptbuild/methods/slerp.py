import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptbuild.errors import Error, TooFew
from ckptbuild.methods.varying import NUMBERS, Varying
from ckptbuild.options import option

if TYPE_CHECKING:
    from ckptbuild.tensors.dtypes import DType
    from ckptbuild.tensors.sums import Formula
    from ckptbuild.tensors.tensor import Tensor

_PARALLEL = 0.9995


class Slerp(Varying):
    """For each tensor, the point at `t` on the arc from the first of two inputs to the second."""

    is_weighted_sum = False
    rereads = True

    t: float = option("How far to go from the first input, 0, to the second, 1.", 0.5, **NUMBERS["t"])

    def weights(self, count: int) -> list[float]:
        if count != 2:
            raise (TooFew if count < 2 else Error)(f"slerp takes 2 checkpoints, not {count}", "change 'from'")
        return [1.0 - self.t, float(self.t)]

    def divisor(self, weights: Sequence[float]) -> float:
        return 1.0

    def combine(self, name: str, tensors: Sequence[Tensor], dtype: DType, formula: Formula) -> Tensor:
        from dataclasses import replace

        from ckptbuild.tensors.merges import Angled, Cosines

        def weigh(cosines: Cosines) -> Formula:
            if abs(cosines[0, 1]) > _PARALLEL:
                return formula
            angle = math.acos(cosines[0, 1])
            weights = [_rounded(math.sin(part * angle) / math.sin(angle)) for part in formula.weights]
            return replace(formula, weights=weights, subtotal=True)  # equal elements change too, unless not finite

        return Angled(name, tensors, formula, dtype, weigh, from_base=False)


def _rounded(number: float) -> float:
    """To float32, since hosts differ in the last bits of a sine."""
    return float(struct.unpack("f", struct.pack("f", number))[0])
