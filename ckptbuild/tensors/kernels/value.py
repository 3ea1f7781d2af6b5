"""What a kernel computes with. Each operator is one IEEE 754 or integer operation, so back ends give the same bits."""

from collections.abc import Callable, Sequence
from typing import Any

from ckptbuild.tensors.dtypes import DTYPES, DType


def _binary(operation: str, dtype: DType | None = None) -> Callable[["Value", "Value | float"], "Value"]:
    return lambda left, right: left.apply(operation, dtype or left.dtype, right)


class Value:
    """An element of a block, or a scalar. Operands have the same dtype, and a plain number takes the other's."""

    def __init__(self, compute: Callable[..., Any], data: Any, dtype: DType) -> None:
        self.compute, self.data, self.dtype = compute, data, dtype  # the first two are the back end's

    def apply(self, operation: str, dtype: DType, *others: "Value | float") -> "Value":
        operands = (other.data if isinstance(other, Value) else other for other in others)
        return Value(self.compute, self.compute(operation, self.dtype, dtype, self.data, *operands), dtype)

    __add__, __sub__, __mul__, __truediv__ = _binary("add"), _binary("sub"), _binary("mul"), _binary("truediv")
    __and__, __or__, equals = _binary("and_"), _binary("or_"), _binary("eq", DTYPES["bool"])

    def to(self, dtype: DType) -> "Value":
        """As another floating type, ties to even. A 16-bit type is reached through float32, as in PyTorch."""
        return self if dtype == self.dtype else self.apply("convert", dtype)

    def bits(self) -> "Value":
        """The same bits, as a signed integer."""
        return self.apply("view", DTYPES[f"int{8 * self.dtype.size}"])


# A kernel, the dtypes of its input blocks, and its constants. `kernel(elements, float64 scalars, *constants)` returns a
# value for each output block, and then any to reduce over the block: a condition, to whether some element meets it.
Variant = tuple[Callable[..., Sequence[Value]], tuple[DType, ...], tuple[object, ...]]
Blocks = Sequence[memoryview]
Numbers = Sequence[float]
