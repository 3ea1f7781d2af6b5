"""The tensors of merges. NaNs, infinities and negative variances are dealt with as in any sum."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from ckptbuild.errors import Error
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import surveys
from ckptbuild.tensors.dtypes import FLOAT64, DType, real
from ckptbuild.tensors.kernels.value import INT32, Call, Numbers, Value
from ckptbuild.tensors.sums import Formula, Sum
from ckptbuild.tensors.tensor import Tensor

type Cosines = Mapping[tuple[int, int], float]


class Thinning(Protocol):
    """Which elements of each difference from the base are kept."""

    @staticmethod
    def kernel(difference: Value, scalars: Sequence[Value]) -> Value:
        """The difference, with zero where it is dropped."""

    def scalars(self, first: int, scratch: Scratch) -> Sequence[Numbers]:
        """Those of each input, for the span that starts at this real number."""


class Largest:
    """Keeps those that are at least as large as the kth largest."""

    def __init__(self, tensors: Sequence[Tensor], densities: Sequence[float]) -> None:
        count = tensors[0].count * _halves(tensors[0].dtype)
        ranks = [max(1, math.floor(density * count)) for density in densities]
        self.thresholds = surveys.Thresholds(tensors, ranks)

    @staticmethod
    def kernel(difference: Value, scalars: Sequence[Value]) -> Value:
        return difference.where(scalars[0].to(INT32) <= surveys.magnitude(difference), 0.0)

    def scalars(self, first: int, scratch: Scratch) -> Sequence[Numbers]:
        return [[threshold] for threshold in self.thresholds.answer(scratch)]


class Drawn:
    """Keeps each by chance, divided by that chance. A draw is a hash of its index, so it needs no state."""

    def __init__(self, name: str, densities: Sequence[float], seed: int) -> None:
        self.name, self.densities, self.seed = name, densities, seed

    @staticmethod
    def kernel(difference: Value, scalars: Sequence[Value]) -> Value:
        density, (first, key, other_key, limit) = scalars[0], (scalar.to(INT32) for scalar in scalars[1:])
        draw = ((difference.position() + first) ^ key) * _signed(0x9E3779B1)
        draw = ((draw ^ (draw >> 16)) + other_key) * _signed(0x85EBCA6B)
        draw = (draw ^ (draw >> 13)) * _signed(0xC2B2AE35)
        return (difference / density).where(draw >> 1 <= limit, 0.0)

    def scalars(self, first: int, scratch: Scratch) -> Sequence[Numbers]:
        result = []
        for place, density in enumerate(self.densities):
            key = xxh3_64_intdigest(f"{self.seed} {place} {first >> 32} {self.name}".encode(errors="surrogatepass"))
            result.append([density, *map(_signed, (first, key, key >> 32)), math.ceil(density * 2**31) - 1])
        return result


def _signed(number: int) -> int:
    """Its lowest 32 bits, as an int32."""
    return (number + 2**31) % 2**32 - 2**31


def _halves(dtype: DType) -> int:
    return dtype.size // real(dtype).size


class Update(NamedTuple):
    """How differences from the base become one update of it."""

    weights: Sequence[float]
    scale: float
    normalize: bool
    elects: bool = False  # whether only the terms with the sign of their sum count
    thinning: Thinning | None = None


def _updated(
    elements: list[Value],
    scalars: list[Value],
    dtype: DType,
    normalize: bool,
    elects: bool,
    thin: Callable[[Value, Sequence[Value]], Value] | None,
) -> tuple[Value, Value]:
    """The kernel. Its scalars are the scale, the sum of the weights, the weights, and each input's for `thin`."""
    base, kept = elements[0].to(FLOAT64), surveys.differences(elements)
    scale, divisor, *rest = scalars
    weights, rest, plain = rest[: len(kept)], rest[len(kept) :], reduce(add, kept)
    if thin:
        each = len(rest) // len(kept)
        kept = [thin(one, rest[each * place : each * (place + 1)]) for place, one in enumerate(kept)]
    terms = [weight * one for weight, one in zip(weights, kept, strict=True)]
    total = reduce(add, terms)
    if elects:
        minus = total < 0.0
        agree = [(term < 0.0).where(minus, term > 0.0) for term in terms]
        total = reduce(add, (term.where(own, 0.0) for term, own in zip(terms, agree, strict=True)))
        if normalize:
            divisor = reduce(add, (weight.where(own, 0.0) for weight, own in zip(weights, agree, strict=True)))
            divisor = divisor.where(~divisor.equals(0.0), 1.0)
    update = scale * (total / divisor if normalize else total)
    if thin or elects:  # a NaN must show even where it was dropped
        update = update.where(plain.is_finite(), plain)
    result = base.where(update.equals(0.0), base + update).to(dtype)  # which keeps a -0.0
    return result, ~result.is_finite()


class Updated(Sum):
    """The base, which is the first input, plus an update."""

    __slots__ = ("update",)

    def __init__(self, name: str, inputs: Sequence[Tensor], formula: Formula, dtype: DType, update: Update) -> None:
        super().__init__(name, inputs, replace(formula, weights=[-1.0, *update.weights], keeps=True), dtype)
        self.update = update

    def call(self, start: int, scratch: Scratch) -> Call:
        weights, scale, normalize, elects, thinning = self.update
        constants = real(self.dtype), normalize, elects, thinning.kernel if thinning else None
        more = thinning.scalars(start * _halves(self.dtype), scratch) if thinning else []
        scalars = [scale, math.fsum(weights), *weights, *(number for own in more for number in own)]
        return (_updated, surveys.dtypes_of(self.inputs), constants), scalars

    def compute(self, start: int, stop: int, out: memoryview, scratch: Scratch) -> bool:
        size, special = self.dtype.size, 0.0
        for first, last in surveys.spans(start, stop, len(self.inputs)):
            part = out[(first - start) * size : (last - start) * size]
            special += surveys.run_over(self.inputs, (first, last), self.call(first, scratch), [part], scratch)[0]
        return bool(special)

    def needs_fixup(self) -> bool:
        return self.is_variance


class Angled(Sum):
    """A weighted sum whose formula follows from the cosines between its inputs, or between their differences."""

    __slots__ = ("products", "weigh", "weighed")

    def __init__(
        self,
        name: str,
        inputs: Sequence[Tensor],
        formula: Formula,
        dtype: DType,
        weigh: Callable[[Cosines], Formula],
        *,
        from_base: bool,
    ) -> None:
        super().__init__(name, inputs, formula, dtype)
        self.products, self.weigh, self.weighed = surveys.Products(inputs, from_base=from_base), weigh, False

    def call(self, start: int, scratch: Scratch) -> Call:
        self._find_formula(scratch)
        return super().call(start, scratch)

    def compute(self, start: int, stop: int, out: memoryview, scratch: Scratch) -> bool:
        self._find_formula(scratch)
        return super().compute(start, stop, out, scratch)

    def _find_formula(self, scratch: Scratch) -> None:
        if not self.weighed:
            self.formula = self.weigh(self._cosines(scratch))
            self.weighed = True

    def _cosines(self, scratch: Scratch) -> Cosines:
        """A vector of zeros has the cosine 0 with any other."""
        dots = self.products.answer(scratch)
        if not all(map(math.isfinite, dots.values())):
            fact = f"'{self.name}' is too large for its angles to be measured"
            raise Error(self.formula.labels[-1], fact, "list it under 'copy'")
        lengths = {(i, j): math.sqrt(dots[i, i]) * math.sqrt(dots[j, j]) for i, j in dots if i != j}
        return {pair: max(-1.0, min(1.0, dots[pair] / both)) if both else 0.0 for pair, both in lengths.items()}
