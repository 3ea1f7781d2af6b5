"""Passes over whole tensors that must come before the first block of a result: dot products and exact thresholds.

A pass is made when its answer is first needed, by all the threads that need it. It holds one block of each tensor, so
it reads them again for each pass and for the result. It always runs on the CPU.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import Any

from ckptbuild import progress
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import kernels
from ckptbuild.tensors.dtypes import EXPONENT, FLOAT32, FLOAT64, DType, real
from ckptbuild.tensors.kernels.value import INT32, Blocks, Call, Counted, Numbers, Summed, Value
from ckptbuild.tensors.tensor import BLOCK, Tensor

type Span = tuple[int, int]
type Pairs = tuple[tuple[int, int], ...]

_HELD = 8  # whole blocks at once. With more tensors, a part of each block is taken at a time.


def spans(start: int, stop: int, tensors: int) -> list[Span]:
    step = BLOCK >> ((tensors - 1) // _HELD).bit_length()
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]


def dtypes_of(tensors: Sequence[Tensor]) -> tuple[DType, ...]:
    return tuple([real(tensor.dtype) for tensor in tensors])


def run_over(tensors: Sequence[Tensor], span: Span, call: Call, outs: Blocks, scratch: Scratch) -> Numbers:
    """Read a span of each tensor, and run a kernel on them."""
    mark = scratch.used
    found = kernels.run(call[0], [tensor.read(*span, scratch) for tensor in tensors], call[1], outs)
    scratch.used = mark
    return found


def differences(elements: Sequence[Value]) -> list[Value]:
    """Of the others from the first, which is the base."""
    base, *others = (element.to(FLOAT64) for element in elements)
    return [other - base for other in others]


class _Pass[T]:
    """Each thread that asks for the answer does `work` on the spans that are left, and the last one concludes."""

    def __init__(
        self, tensors: Sequence[Tensor], work: Callable[[Iterator[Span], Scratch], None], conclude: Callable[[], T]
    ) -> None:
        self.left = iter(spans(0, tensors[0].count, len(tensors)))
        self.work, self.conclude = work, conclude
        self.changed, self.working = threading.Condition(), 0
        self.found: list[T] = []
        self.failure: BaseException | None = None

    def _take(self) -> Span | None:
        progress.current().advance(0)  # which raises after an interrupt
        with self.changed:
            return None if self.failure else next(self.left, None)

    def answer(self, scratch: Scratch) -> T:
        if self.found:
            return self.found[0]
        with self.changed:
            self.working += 1
        try:
            self.work(iter(self._take, None), scratch)
        except BaseException as error:
            self.failure = self.failure or error
        with self.changed:
            self.working -= 1
            self.changed.notify_all()
            self.changed.wait_for(lambda: not self.working)
            if self.failure:
                raise self.failure
            self.found = self.found or [self.conclude()]
        return self.found[0]


def _products(elements: list[Value], _: object, pairs: Pairs, from_base: bool, finite: bool) -> list[Summed]:
    vectors = differences(elements) if from_base else [element.to(FLOAT64) for element in elements]
    if finite:
        usable = reduce(Value.__and__, [element.is_finite() for element in elements])
        vectors = [vector.where(usable, 0.0) for vector in vectors]
    return [Summed(vectors[first] * vectors[second]) for first, second in pairs]


class Products:
    """The dot product of each pair of tensors, or of their differences from the first.

    The places where one of them is not finite, as in a mask, are left out. Spans are added in their order.
    """

    def __init__(self, tensors: Sequence[Tensor], *, from_base: bool) -> None:
        count = len(tensors) - from_base
        self.tensors, self.from_base = tensors, from_base
        self.pairs = tuple((first, second) for first in range(count) for second in range(first, count))
        self.totals = [0.0] * len(self.pairs)
        self.waiting: dict[int, tuple[int, Numbers]] = {}  # by their starts, the spans that came before their turn
        self.reached, self.adding = 0, threading.Lock()
        self.answer = _Pass(tensors, self._work, lambda: dict(zip(self.pairs, self.totals, strict=True))).answer

    def _work(self, left: Iterator[Span], scratch: Scratch) -> None:
        for span in left:
            for finite in (False, True):
                variant = _products, dtypes_of(self.tensors), (self.pairs, self.from_base, finite)
                found = run_over(self.tensors, span, (variant, ()), (), scratch)
                if sum(found) * 0 == 0:
                    break
            with self.adding:
                self.waiting[span[0]] = span[1], found
                while self.reached in self.waiting:
                    self.reached, found = self.waiting.pop(self.reached)
                    self.totals = list(map(add, self.totals, found, strict=True))


def magnitude(difference: Value) -> Value:
    """The bits of its size as a float32, which are in the order of the sizes. A NaN counts as zero."""
    bits = difference.to(FLOAT32).bits() & 0x7FFFFFFF
    return bits.where(bits <= EXPONENT[FLOAT32], 0)


def _digits(elements: list[Value], scalars: list[Value], shift: int, width: int) -> list[Counted]:
    sizes = [magnitude(difference) >> shift for difference in differences(elements)]
    if shift + width == 31:
        return [Counted(size) for size in sizes]
    return [
        Counted(size & (1 << width) - 1, (size >> width).equals(known.to(INT32)))
        for size, known in zip(sizes, scalars, strict=True)
    ]


class Thresholds:
    """For each difference from the first tensor, the `magnitude` that has a given rank, counted from 1 for the largest.

    It is a radix selection: each pass counts the next digit, among the values that have the digits found so far.
    """

    def __init__(self, tensors: Sequence[Tensor], ranks: Sequence[int]) -> None:
        self.tensors, self.ranks = tensors, list(ranks)
        self.known = [0] * len(ranks)
        self.counts: Any = None
        self.adding = threading.Lock()
        # Wide digits save a pass, and take a table that is not worth clearing for a small tensor.
        wide = tensors[0].count > BLOCK // 2 and len(tensors) <= _HELD
        self.passes = [self._pass(*digit) for digit in (((15, 16), (0, 15)) if wide else ((20, 11), (10, 10), (0, 10)))]

    def answer(self, scratch: Scratch) -> list[int]:
        return [one.answer(scratch) for one in self.passes][-1]

    def _pass(self, shift: int, width: int) -> _Pass[list[int]]:
        import numpy as np

        def work(left: Iterator[Span], scratch: Scratch) -> None:
            counts, variant = None, (_digits, dtypes_of(self.tensors), (shift, width))
            for span in left:
                counts = np.zeros((len(self.ranks), 1 << width), np.int64) if counts is None else counts
                tables = [row.view(np.uint8).data for row in counts]
                run_over(self.tensors, span, (variant, self.known), tables, scratch)
            if counts is not None:
                with self.adding:
                    self.counts = counts if self.counts is None else np.add(counts, self.counts, out=counts)

        def conclude() -> list[int]:
            for index, row in enumerate(self.counts):
                at_least = row[::-1].cumsum()
                larger = int(at_least.searchsorted(self.ranks[index]))  # how many digits are larger than the one sought
                self.ranks[index] -= int(at_least[larger - 1]) if larger else 0
                self.known[index] = self.known[index] << width | len(row) - 1 - larger
            self.counts = None
            return list(self.known)

        return _Pass(self.tensors, work, conclude)
