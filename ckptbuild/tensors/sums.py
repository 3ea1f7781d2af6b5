"""Weighted sums of tensors. An average is one, and so is a cast."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from ckptbuild import progress
from ckptbuild.errors import listing
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import nans
from ckptbuild.tensors.checkpoint import Item
from ckptbuild.tensors.dtypes import FLOAT64, DType, real
from ckptbuild.tensors.tensor import Tensor
from ckptbuild.tensors.views import View

# (blocks, their types, weights, divisor, out, its type, scratch). `out` may be the first block. The result is False
# if an element is special: its result is not finite, or it is -0.0 in the last block and a weight is negative.
Fold = Callable[[Sequence[memoryview], tuple[DType, ...], Sequence[float], float, memoryview, DType, Scratch], bool]

VARIANCE = re.compile(r"running_var|moving_variance|batch_?normalization[^/]*/vars/3$")
_GROUP = 8  # inputs held at once. Further ones are added to a float64 subtotal, which changes no bit.


@cache
def fold_on(device: str) -> Fold:
    # `auto` is the CPU: reading is the limit, and no measured size repays starting CUDA (docs/scale.md).
    if device in ("cpu", "auto"):
        from ckptbuild.tensors.kernel import fold

        return fold
    from ckptbuild.tensors.gpu import TorchFold

    return TorchFold(device)


@dataclass(frozen=True)
class Formula:
    labels: Sequence[str]  # of the inputs, oldest first
    weights: Sequence[float]
    divisor: float = 1.0
    keeps: bool = True  # whether an element with the same bits in every input keeps them
    subtotal: bool = False  # a running sum is no average: of what its terms share, it keeps only NaNs and infinities
    allow_nonfinite: bool = False
    device: str = "cpu"
    nan_free: Container[str] = ()  # the names of the weights, where even a NaN that all inputs share is an error

    @cached_property
    def subtracts(self) -> bool:
        return min(self.weights) < 0


class Sum(Tensor):
    __slots__ = ("formula", "name")

    def __init__(self, name: str, inputs: Sequence[Tensor], formula: Formula, dtype: DType) -> None:
        super().__init__(dtype, inputs[-1].shape, inputs)
        self.name = name
        self.formula = formula

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        formula, dtype = self.formula, real(self.dtype)
        fold = fold_on(formula.device)
        out = scratch.take((stop - start) * self.dtype.size)
        mark = scratch.used
        subtotal = scratch.take(len(out) // dtype.size * 8) if len(self.inputs) > _GROUP else out
        floor = scratch.used
        for first in range(0, len(self.inputs), _GROUP):
            group = self.inputs[first : first + _GROUP]
            blocks = [tensor.read(start, stop, scratch) for tensor in group]
            dtypes = tuple([real(tensor.dtype) for tensor in group])
            weights = formula.weights[first : first + _GROUP]
            if first:
                blocks, dtypes, weights = [subtotal, *blocks], (FLOAT64, *dtypes), [1.0, *weights]
            if first + _GROUP < len(self.inputs):
                fold(blocks, dtypes, weights, 1.0, subtotal, FLOAT64, scratch)
            else:
                ordinary = fold(blocks, dtypes, weights, formula.divisor, out, dtype, scratch)
            scratch.used = floor
        scratch.used = mark
        if not ordinary or ((formula.subtracts or dtype == FLOAT64) and self._is_delicate()):
            from ckptbuild.tensors.special import settle

            settle(self, start, stop, out, scratch)
        return out

    def _is_delicate(self) -> bool:
        """Whether each block needs settling. Elsewhere, rounding gives equal inputs their bits back by itself."""
        formula, count = self.formula, len(self.inputs)
        if formula.subtracts and (count > _GROUP or formula.divisor < 0 or VARIANCE.search(self.name)):
            return True
        wide = FLOAT64 in (real(self.dtype), real(self.inputs[-1].dtype))
        return wide and formula.keeps and not formula.subtotal and count > 1


class Sums:
    """Makes the sums of one formula. Inputs that are tied alike give results that are tied."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.made: dict[tuple[object, ...], Tensor] = {}

    def of(self, name: str, inputs: Sequence[Tensor], dtype: DType) -> Tensor:
        key = (dtype, *inputs)
        if key not in self.made:
            views = [tensor for tensor in inputs if type(tensor) is View and tensor.tied]
            if len(views) == len(inputs) and len({(view.settings(), view.base.shape) for view in views}) == 1:
                self.made[key] = views[-1].over(self.of(name, [view.base for view in views], dtype))
            else:
                self.made[key] = Sum(name, inputs, self.formula, dtype)
        return self.made[key]


class Casts(Sums):
    """Rounds the floating tensors of one checkpoint. A finite value that overflows is an error."""

    def __init__(self, label: str, nan_free: Container[str] = ()) -> None:
        super().__init__(Formula([label], [1.0], nan_free=nan_free))

    def to(self, name: str, tensor: Tensor, dtype: DType) -> Tensor:
        return self.of(name, [tensor], dtype) if tensor.dtype.kind == "float" and tensor.dtype != dtype else tensor


def carry(label: str, items: Mapping[str, Item], dtype: DType | None, *, allow_nan: bool) -> dict[str, Item]:
    """Items that go from one checkpoint to an output, with the weights rounded to `dtype` and checked for NaNs."""
    if dtype and (scales := [item.name for item in items.values() if item.unit and item.tensor.dtype.floating]):
        progress.notice(f"the parts of quantised weights keep their type, in spite of 'dtype': {listing(scales, 3)}")
    checked = set() if allow_nan else {key for key, item in items.items() if nans.is_checked(item)}
    casts = Casts(label, {items[key].name for key in checked})
    tensors = {key: casts.to(item.name, item.tensor, item.dtype_under(dtype)) for key, item in items.items()}
    copied = {
        tensor: items[key].name for key, tensor in tensors.items() if key in checked and tensor is items[key].tensor
    }
    check = nans.NanCheck(label, copied)
    return {
        key: items[key]._replace(tensor=check.of(copied[tensor], tensor) if tensor in copied else tensor)
        for key, tensor in tensors.items()
    }
