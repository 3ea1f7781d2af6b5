"""What a kernel computes with. Each operator is one IEEE 754 or integer operation, so back ends give the same bits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ckptbuild.tensors.dtypes import DTYPES, EXPONENT, DType

INT32, BOOL = DTYPES["int32"], DTYPES["bool"]
LANES, ROWS = 16, 128  # they fix the order of a sum, and so its bits


def _binary(operation: str, dtype: DType | None = None) -> Callable[[Value, Value | float], Value]:
    return lambda left, right: left.apply(operation, dtype or left.dtype, right)


class Value:
    """An element of a block, or a scalar. Operands have the same dtype, and a plain number takes the other's."""

    def __init__(self, compute: Callable[..., Any], data: Any, dtype: DType) -> None:
        self.compute, self.data, self.dtype = compute, data, dtype  # the first two are the back end's

    def apply(self, operation: str, dtype: DType, *others: Value | float) -> Value:
        operands = (other.data if isinstance(other, Value) else other for other in others)
        return Value(self.compute, self.compute(operation, self.dtype, dtype, self.data, *operands), dtype)

    __add__, __sub__, __mul__, __truediv__ = _binary("add"), _binary("sub"), _binary("mul"), _binary("truediv")
    __and__, __or__, equals = _binary("and_"), _binary("or_"), _binary("eq", BOOL)
    __lt__, __le__, __gt__, __xor__ = _binary("lt", BOOL), _binary("le", BOOL), _binary("gt", BOOL), _binary("xor")

    def __invert__(self) -> Value:
        return self.apply("invert", self.dtype)

    def __rshift__(self, places: int) -> Value:
        """Zeros come in from the left."""
        return self.apply("rshift", self.dtype, places) & (1 << 8 * self.dtype.size - places) - 1 if places else self

    def where(self, condition: Value, otherwise: Value | float) -> Value:
        return self.apply("where", self.dtype, condition, otherwise)

    def shortcut(self, dtype: DType, quick: Callable[[], tuple[Value, Value]], full: Callable[[], Value]) -> Value:
        """What `full` gives. `quick` gives a value, and the condition under which that may be something else."""
        return Value(self.compute, self.compute("shortcut", dtype, dtype, quick, full), dtype)

    def position(self) -> Value:
        """The element's index in its block."""
        return self.apply("position", INT32)

    def is_finite(self) -> Value:
        return (self.bits() & EXPONENT[self.dtype]) < EXPONENT[self.dtype]

    def to(self, dtype: DType) -> Value:
        """As another floating type, ties to even. A 16-bit type is reached through float32, as in PyTorch.

        A scalar that is a whole number can also become an integer, whose arithmetic wraps around.
        """
        return self if dtype == self.dtype else self.apply("convert", dtype)

    def bits(self) -> Value:
        """The same bits, as a signed integer."""
        return self.apply("view", DTYPES[f"int{8 * self.dtype.size}"])


class Summed(NamedTuple):
    """The sum of a float64 value over the block, in an order that is the same on any processor.

    The block is cut into rows of `LANES`, and those into groups of `ROWS`. Each column is added up within each group,
    and then over the groups. The result is the sum of the columns' totals, and last of the elements that fill no row.
    """

    value: Value


class Counted(NamedTuple):
    """In place of an output's value. The output is a table of int64, in which each element adds one at its index."""

    place: Value
    condition: Value | None = None  # for an element to count


# A kernel, the dtypes of its input blocks, and its constants. `kernel(elements, float64 scalars, *constants)` returns a
# value for each output block, and then any to reduce over the block: a condition, to whether some element meets it,
# or a `Summed`. Kernels with a `Summed` or a `Counted` run only on the CPU.
type Variant = tuple[Callable[..., Sequence[Value | Summed | Counted]], tuple[DType, ...], tuple[object, ...]]
type Blocks = Sequence[memoryview]
type Numbers = Sequence[float]
type Call = tuple[Variant, Numbers]  # with its scalars
