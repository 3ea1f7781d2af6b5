"""Weighted sums of tensors. An average is one, and so is a cast."""

import math
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import islice
from operator import add

from ckptbuild import progress
from ckptbuild.errors import Error, listing
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import kernels, nans
from ckptbuild.tensors.checkpoint import Item
from ckptbuild.tensors.dtypes import BFLOAT16, EXPONENT, FLOAT16, FLOAT32, FLOAT64, DType, real
from ckptbuild.tensors.kernels.value import Call, Value, Variant
from ckptbuild.tensors.tensor import Tensor
from ckptbuild.tensors.views import View

_VARIANCE = re.compile(r"running_var|moving_variance|batch_?normalization[^/]*/vars/3$")
_GROUP = 8  # inputs held at once. Further ones are added to a float64 subtotal, which changes no bit.
# Processors differ in the NaN that they make, so every computed one becomes this.
NAN = {FLOAT64: 0x7FF8 << 48, FLOAT32: 0x7FC0 << 16, FLOAT16: 0x7E00, BFLOAT16: 0x7FC0}


def weighted_sum(
    elements: list[Value],
    scalars: list[Value],
    dtype: DType,
    subtracts: bool,
    weighs: bool = True,
    divides: bool = True,
) -> tuple[Value, Value]:
    """The kernel. An element is special if its result is not finite, or if it is -0.0 in the last of a subtraction.

    Without `weighs` the weights are 1. Without `divides` the last scalar is the divisor's reciprocal, which is exact.
    """
    *weights, divisor = scalars
    terms = (weight * x.to(FLOAT64) if weighs else x.to(FLOAT64) for weight, x in zip(weights, elements, strict=True))
    total = reduce(add, terms)
    result, last = (total / divisor if divides else total * divisor).to(dtype), elements[-1]
    special = ~result.is_finite()
    return result, special | last.bits().equals(-1 << 8 * last.dtype.size - 1) if subtracts else special


def short_mean(elements: list[Value], scalars: list[Value], dtype: DType, divides: bool) -> tuple[Value, Value]:
    """`weighted_sum` of a few 16-bit floats with weights of 1, divided by their count, in half the time.

    Where their exponents are close, their sum is exact in float32 too. A quotient of float32 values is the same
    whether or not it passes through float64.
    """
    kind, carries = elements[0].dtype, (len(elements) - 1).bit_length()
    fraction = 7 if kind == BFLOAT16 else 10  # bits

    def quick() -> tuple[Value, Value]:
        sizes = [x.bits() & 0x7FFF for x in elements]
        largest, least = reduce(lambda x, y: x.where(x > y, y), sizes), reduce(lambda x, y: x.where(x < y, y), sizes)
        far_apart = largest - least > 23 - fraction - carries << fraction
        may_overflow = largest > EXPONENT[kind] - (carries << fraction) - 1
        total, divisor = reduce(add, (x.to(FLOAT32) for x in elements)), scalars[-1].to(FLOAT32)
        return (total / divisor if divides else total * divisor).to(dtype), far_apart | may_overflow

    result = elements[0].shortcut(
        dtype, quick, lambda: weighted_sum(elements, scalars, dtype, False, False, divides)[0]
    )
    return result, ~result.is_finite()


def _call(dtypes: Sequence[DType], weights: Sequence[float], divisor: float, dtype: DType) -> Call:
    """The cheapest form of the kernel for these numbers."""
    fraction, exponent = math.frexp(divisor)
    divides = fraction != 0.5 or abs(exponent) > 1000
    weighs, dtypes, dtype = any(weight != 1 for weight in weights), tuple(map(real, dtypes)), real(dtype)
    scalars = *weights, divisor if divides else 1 / divisor
    short = set(dtypes) in ({BFLOAT16}, {FLOAT16}) and dtype != FLOAT64 and 1 < len(dtypes) <= _GROUP
    if short and not weighs and divisor == len(dtypes):
        return (short_mean, dtypes, (dtype, divides)), scalars
    return (weighted_sum, dtypes, (dtype, min(weights) < 0, weighs, divides)), scalars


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

    @cached_property
    def calls(self) -> dict[tuple[DType, ...], list[Call]]:
        """One for each group of inputs, by the types of the result and the inputs."""
        return {}


class Sum(Tensor):
    __slots__ = ("formula", "name")

    def __init__(self, name: str, inputs: Sequence[Tensor], formula: Formula, dtype: DType) -> None:
        super().__init__(dtype, inputs[-1].shape, inputs)
        self.name = name
        self.formula = formula

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        out, special = scratch.held.get((self, start, stop)) if scratch.held else None, False
        if out is None:
            special = self.compute(start, stop, out := scratch.take((stop - start) * self.dtype.size), scratch)
        if special or self.needs_fixup():
            self.fix_special_values(start, stop, out, scratch)
        return out

    def call(self, start: int, scratch: Scratch) -> Call:
        """What makes the elements from `start` on out of all the inputs at once."""
        return _call([term.dtype for term in self.inputs], self.formula.weights, self.formula.divisor, self.dtype)

    def compute(self, start: int, stop: int, out: memoryview, scratch: Scratch) -> bool:
        """Fill `out` on the CPU. Returns whether it has a special value."""
        types = self.dtype, *[term.dtype for term in self.inputs]
        *early, last = self.formula.calls.get(types) or self.formula.calls.setdefault(types, self._grouped())
        mark, held = scratch.used, []
        subtotal = [scratch.take(len(out) // real(self.dtype).size * 8)] if early else []
        floor = scratch.used
        for index, (variant, scalars) in enumerate((*early, last)):
            held += [term.read(start, stop, scratch) for term in self.inputs[index * _GROUP : (index + 1) * _GROUP]]
            (special,) = kernels.run(variant, held, scalars, subtotal if index < len(early) else (out,))
            scratch.used, held = floor, subtotal[:]
        scratch.used = mark
        return bool(special)

    def _grouped(self) -> list[Call]:
        calls, formula = [], self.formula
        for first in range(0, len(self.inputs), _GROUP):
            dtypes = [FLOAT64] * bool(first) + [term.dtype for term in self.inputs[first : first + _GROUP]]
            weights = [1.0] * bool(first) + list(formula.weights[first : first + _GROUP])
            end = (formula.divisor, self.dtype) if first + _GROUP >= len(self.inputs) else (1.0, FLOAT64)
            calls.append(_call(dtypes, weights, *end))
        return calls

    @property
    def is_variance(self) -> bool:
        return _VARIANCE.search(self.name) is not None

    def needs_fixup(self) -> bool:
        """Whether each block needs fixing. Elsewhere, rounding gives equal inputs their bits back by itself."""
        formula, count = self.formula, len(self.inputs)
        if not formula.subtracts and real(self.dtype) != FLOAT64:
            return False
        if formula.subtracts and (count > _GROUP or formula.divisor < 0 or self.is_variance):
            return True
        wide = FLOAT64 in (real(self.dtype), real(self.inputs[-1].dtype))
        return wide and formula.keeps and not formula.subtotal and count > 1

    def fix_special_values(self, start: int, stop: int, out: memoryview, scratch: Scratch) -> None:
        """The slow, rare part: values that all inputs share, NaNs, infinities and negative variances."""
        import numpy as np

        from ckptbuild.tensors.arrays import bits, values

        name, formula, dtype, kind = self.name, self.formula, real(self.dtype), real(self.inputs[-1].dtype)
        newest = self.inputs[-1].read(start, stop, scratch)
        with np.errstate(invalid="ignore"):  # as when a signalling NaN is widened
            reference, mark = values(newest, kind).astype(np.float64), scratch.used
            same = ~np.isfinite(reference) if formula.subtotal else np.full(len(reference), formula.keeps)
            culprit = np.full(len(reference), -1, np.int32)  # an input that is not finite there
            for index, term in enumerate(self.inputs):
                numbers = values(term.read(start, stop, scratch), real(term.dtype)).astype(np.float64)
                same &= numbers.view(np.uint64) == reference.view(np.uint64)
                culprit[~np.isfinite(numbers)] = index
                scratch.used = mark

        kept = newest
        if kind != dtype:
            kept = scratch.take(len(out))
            kernels.run((weighted_sum, (kind,), (dtype, False)), [newest], [1, 1], [kept])
            bits(kept, dtype)[np.isnan(values(kept, dtype))] = NAN[dtype]
        bits(out, dtype)[np.isnan(values(out, dtype))] = NAN[dtype]
        np.copyto(bits(out, dtype), bits(kept, dtype), where=same)

        result, label = values(out, dtype), formula.labels[-1]
        if not formula.allow_nonfinite:
            if len(spoilt := culprit[(culprit >= 0) & ~same]):
                raise Error(
                    formula.labels[spoilt[0]],
                    f"'{name}' holds a NaN or an infinity",
                    "leave that checkpoint out, or set 'nonfinite: allow'",
                )
            if name in formula.nan_free and np.isnan(result[culprit >= 0]).any():
                raise nans.nan_error(label, name)
            if (~np.isfinite(result) & (culprit < 0)).any():
                raise Error(label, f"'{name}' overflows {self.dtype.name}", "choose a 'dtype' with more range")
        if formula.subtracts and self.is_variance and (result < 0).any():
            raise Error(f"the weights make the variance '{name}' negative", "list it under 'copy' to take the newest")


def sum_in(tensor: Tensor) -> Sum | None:
    """The sum that a tensor is, or passes on block by block."""
    while not isinstance(tensor, Sum):
        if len(tensor.inputs) != 1 or tensor.inputs[0].count != tensor.count or isinstance(tensor, View):
            return None
        tensor = tensor.inputs[0]
    return tensor


def _several(elements: list[Value], scalars: list[Value], *parts: tuple[Variant, int]) -> list[Value]:
    """Kernels of the same inputs as one, so that what they have in common is done once."""
    left = iter(scalars)
    results = [kernel(elements, list(islice(left, count)), *constants) for (kernel, _, constants), count in parts]
    return [value for values in zip(*results, strict=True) for value in values if isinstance(value, Value)]


def compute_ahead(sums: Iterable[Sum], start: int, stop: int, scratch: Scratch) -> None:
    """Leave a block of each in `scratch.held`, where several have the same few inputs and no special value."""
    alike: dict[tuple[Tensor, ...], list[Sum]] = {}
    for tensor in dict.fromkeys(sums):
        if len(tensor.inputs) <= _GROUP:
            alike.setdefault(tuple(tensor.inputs), []).append(tensor)
    for inputs, every in alike.items():
        for group in (every[first : first + _GROUP] for first in range(0, len(every) - 1, _GROUP)):
            if scratch.used > Scratch.SIZE // 2:
                return
            calls = [tensor.call(start, scratch) for tensor in group]
            outs = [scratch.take((stop - start) * tensor.dtype.size) for tensor in group]
            variant = _several, calls[0][0][1], tuple((own, len(scalars)) for own, scalars in calls)
            blocks, scalars = [term.read(start, stop, scratch) for term in inputs], [n for _, own in calls for n in own]
            for tensor, out, special in zip(group, outs, kernels.run(variant, blocks, scalars, outs), strict=True):
                if not special:
                    scratch.held[tensor, start, stop] = out


type Combine = Callable[[str, Sequence[Tensor], DType, Formula], Tensor]


class Sums:
    """Makes the sums of one formula. Inputs that are tied alike give results that are tied."""

    def __init__(self, formula: Formula, combine: Combine | None = None) -> None:
        self.formula = formula
        self.combine = combine or (lambda name, inputs, dtype, formula: Sum(name, inputs, formula, dtype))
        self.made: dict[tuple[object, ...], Tensor] = {}

    def of(self, name: str, inputs: Sequence[Tensor], dtype: DType) -> Tensor:
        key = (dtype, *inputs)
        if key not in self.made:
            views = [tensor for tensor in inputs if type(tensor) is View and tensor.tied]
            if len(views) == len(inputs) and len({(view.settings(), view.base.shape) for view in views}) == 1:
                self.made[key] = views[-1].over(self.of(name, [view.base for view in views], dtype))
            else:
                self.made[key] = self.combine(name, inputs, dtype, self.formula)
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
        tensor: items[key].name
        for key, tensor in tensors.items()
        if key in checked and tensor is items[key].tensor and not tensor.refuses_nans
    }
    check = nans.NanCheck(label, copied)
    return {
        key: items[key]._replace(tensor=check.of(copied[tensor], tensor) if tensor in copied else tensor)
        for key, tensor in tensors.items()
    }
