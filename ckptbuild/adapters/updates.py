"""The tensors of a fold. Each computes a block from the same block of the base's weight."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ckptbuild.errors import Error
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import FLOAT64, DType
from ckptbuild.tensors.sums import NAN, Formula, Sum
from ckptbuild.tensors.tensor import BLOCK, Tensor, Unpacked

_LINE = 8  # float64 values in a cache line
_MOST_LEFT = 1 << 16  # values of the left factor that are widened at a time


class Origin(NamedTuple):
    """What a tensor needs to deal with a result that is not finite."""

    label: str
    name: str
    allow_nonfinite: bool

    def rounded(self, tensor: Tensor, dtype: DType) -> Tensor:
        allow = self.allow_nonfinite
        formula = Formula([self.label], [1.0], allow_nonfinite=allow, nan_free=[] if allow else [self.name])
        return tensor if tensor.dtype == dtype else _Rounded(self.name, [tensor], formula, dtype)


class _Rounded(Sum):
    __slots__ = ()
    refuses_nans = True


def unrounded(tensor: Tensor) -> Tensor:
    """A tensor of a fold, before it is rounded to the output's type. Any other is its own."""
    if isinstance(tensor, Updated):
        return Updated(tensor.origin, tensor.inputs[0], tensor.product, tensor.first, FLOAT64)
    return tensor.inputs[0] if isinstance(tensor, _Rounded) else tensor


class _Factor(NamedTuple):
    """A or B, as a stack of matrices of `size` by the rank. The steps count elements."""

    tensor: Tensor
    size: int
    step: int
    rank_step: int
    expert_step: int


class _Loaded(NamedTuple):
    left: bytearray
    right: Callable[[int], memoryview]  # of an expert, as float64, with a row for each step of the rank


class Product:
    """`scale * B @ A` for each expert, or its transpose. The factors are held only while their weights are read."""

    def __init__(self, a: Tensor, b: Tensor, rank: int, scale: float, *, transposed: bool) -> None:
        experts, inputs = a.shape[0] // rank, a.count // a.shape[0]
        first, second = _Factor(b, b.shape[0], rank * experts, experts, 1), _Factor(a, inputs, 1, inputs, rank * inputs)
        self.left, self.right = (second, first) if transposed else (first, second)
        self.rank, self.scale, self.exact = rank, scale, FLOAT64 not in (a.dtype, b.dtype)
        self.right_step = (-(-self.right.size // _LINE) | 1) * _LINE  # an odd count of lines spreads over the cache
        self.held: Unpacked[_Loaded] = Unpacked(experts * first.size * second.size)

    def load(self, scratch: Scratch) -> _Loaded:
        from ckptbuild.adapters import kernel

        factor, data, rank, step = self.right, self.right.tensor.load(scratch), self.rank, self.right_step

        @lru_cache(maxsize=4)
        def right(expert: int) -> memoryview:
            room = bytearray(8 * (rank * step + _LINE))
            out, dtype = memoryview(room)[-kernel.address(room) % (8 * _LINE) :], factor.tensor.dtype
            source = kernel.address(data) + expert * factor.expert_step * dtype.size
            kernel.gather(dtype)(source, rank, factor.size, factor.rank_step, factor.step, kernel.address(out), step)
            return out

        return _Loaded(self.left.tensor.load(scratch), right)


class Updated(Tensor):
    """A weight plus a product, from its element `first` on: experts that PEFT stacks may be stored one by one."""

    __slots__ = ("first", "origin", "product")
    refuses_nans = True

    def __init__(self, origin: Origin, weight: Tensor, product: Product, first: int, dtype: DType) -> None:
        super().__init__(dtype, weight.shape, (weight, product.left.tensor, product.right.tensor))
        self.origin, self.product, self.first = origin, product, first

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        from ckptbuild.adapters import kernel

        product, weight, out = self.product, self.inputs[0], scratch.take((stop - start) * self.dtype.size)
        mark = scratch.used
        if start % BLOCK == 0 and stop == min(start + BLOCK, self.count):
            loaded = product.held.for_reading(stop - start, lambda: product.load(scratch))
        else:  # a sample, which does not count towards letting the factors go
            loaded = product.load(scratch)
        data, left, width, rank = weight.read(start, stop, scratch), product.left, product.right.size, product.rank
        most = max(1, _MOST_LEFT // rank)
        widened, kind = scratch.take(8 * rank * most), left.tensor.dtype
        done, special = 0, False
        while done < stop - start:  # a part of a row, or whole rows of one expert
            line, column = divmod(self.first + start + done, width)
            expert, row = divmod(line, left.size)
            columns = min(width - column, stop - start - done)
            rows = min((stop - start - done) // width, left.size - row, most) if columns == width else 1
            source = kernel.address(loaded.left) + (expert * left.expert_step + row * left.step) * kind.size
            kernel.gather(kind)(source, rows, rank, left.step, left.rank_step, kernel.address(widened), rank)
            right = loaded.right(expert)
            special |= kernel.update(weight.dtype, self.dtype, columns, exact=product.exact)(
                *(kernel.address(data) + done * weight.dtype.size, kernel.address(out) + done * self.dtype.size),
                *(rows, columns, kernel.address(widened), rank),
                *(kernel.address(right) + 8 * column, product.right_step, product.scale),
            )
            done += rows * columns
        if special:
            _settle(self.origin, out, self.dtype, data, weight.dtype)
        scratch.used = mark
        return out


def _settle(origin: Origin, out: memoryview, dtype: DType, data: memoryview, own: DType) -> None:
    """Refuse a result that is not finite, but for an infinity of the base's. Processors differ in their NaNs."""
    import numpy as np

    from ckptbuild.tensors.arrays import bits, values

    result = values(out, dtype)
    if not origin.allow_nonfinite and (~np.isfinite(result) & (result != values(data, own))).any():
        raise Error(
            origin.label,
            f"with its update, '{origin.name}' holds a NaN or overflows {dtype.name}",
            "use a checkpoint from before it diverged, or choose a 'dtype' with more range",
        )
    bits(out, dtype)[np.isnan(result)] = NAN[dtype]


class Normalised(Tensor):
    """DoRA: each output unit of a float64 weight, scaled to the length that `magnitudes` gives it."""

    __slots__ = ("by_column", "gains", "lock", "origin")

    def __init__(self, origin: Origin, weight: Tensor, magnitudes: Tensor, *, by_column: bool) -> None:
        super().__init__(FLOAT64, weight.shape, (weight, magnitudes))
        self.origin, self.by_column, self.lock = origin, by_column, threading.Lock()
        self.gains: Any = None

    def _units(self, start: int, stop: int) -> Any:
        import numpy as np

        places, width = np.arange(start, stop), self.count // self.shape[0]
        return places % width if self.by_column else places // width

    def _gains(self, scratch: Scratch) -> Any:
        import numpy as np

        from ckptbuild.tensors.arrays import values

        weight, magnitudes = self.inputs
        squares = np.zeros(magnitudes.count)
        for index, block in enumerate(weight.blocks(scratch)):
            numbers = values(block, FLOAT64)
            units = self._units(index * BLOCK, index * BLOCK + len(numbers))
            squares += np.bincount(units, numbers * numbers, len(squares))  # which adds in order, on any host
        return values(magnitudes.load(scratch), magnitudes.dtype) / np.sqrt(squares)

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        import numpy as np

        with np.errstate(all="ignore"):
            with self.lock:
                self.gains = self._gains(scratch) if self.gains is None else self.gains
            out, data = scratch.take(8 * (stop - start)), self.inputs[0].read(start, stop, scratch)
            result = np.multiply(np.frombuffer(data), self.gains[self._units(start, stop)], out=np.frombuffer(out))
        if not np.isfinite(result).all():
            _settle(self.origin, out, FLOAT64, data, FLOAT64)
        return out


class WithRows(Tensor):
    """A table with some of its rows replaced by those of another, of the same type."""

    __slots__ = ("indices",)

    def __init__(self, table: Tensor, rows: Tensor, indices: Sequence[int]) -> None:
        super().__init__(table.dtype, table.shape, (table, rows))
        self.indices = indices

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        (table, rows), size, width = self.inputs, self.dtype.size, self.shape[1]
        out = scratch.take((stop - start) * size)
        out[:] = table.read(start, stop, scratch)
        mark = scratch.used
        for place, index in enumerate(self.indices):
            low, high, shift = max(start, index * width), min(stop, (index + 1) * width), (place - index) * width
            if low < high:
                out[(low - start) * size : (high - start) * size] = rows.read(low + shift, high + shift, scratch)
                scratch.used = mark
        return out


def surviving(changes: Sequence[tuple[Tensor, Tensor, Tensor]]) -> float:
    """How much of an update rounding leaves, by norm, in a fixed sample of weights: before, exact and rounded."""
    scratch, size, lost = Scratch(), 0.0, 0.0
    for tensors in changes:
        start = tensors[0].count // 2
        stop = min(tensors[0].count, start + 512)
        for before, exact, rounded in zip(*(_numbers(t, start, stop, scratch) for t in tensors), strict=True):
            if math.isfinite(exact - before):
                size += (exact - before) * (exact - before)
                lost += (exact - rounded) * (exact - rounded)
        scratch.used = 0
    return max(0.0, 1 - math.sqrt(lost / size)) if size else 1.0


def _numbers(tensor: Tensor, start: int, stop: int, scratch: Scratch) -> Sequence[float]:
    from ckptbuild.adapters import kernel

    data, out = tensor.read(start, stop, scratch), scratch.take(8 * (stop - start))
    kernel.gather(tensor.dtype)(kernel.address(data), 1, stop - start, 0, 1, kernel.address(out), 0)
    return out.cast("d")
