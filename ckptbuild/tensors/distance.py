"""How far tensors are from each other, measured block by block."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import pipeline
from ckptbuild.tensors.arrays import values
from ckptbuild.tensors.dtypes import DType, real
from ckptbuild.tensors.tensor import Tensor

type _Array = NDArray[Any]
_WIDEST = 1e100  # a float64 within this factor of 1 can be squared and summed


class Distance(NamedTuple):
    """No field is ever NaN. A NaN or an infinity is at 0 from its like, and infinitely far from anything else."""

    l2: float
    norm: float  # of the second tensor's finite elements
    largest: float  # difference of one element
    differing: int  # elements


def measurable(first: Tensor, second: Tensor) -> bool:
    """Whether both are plain numbers of one shape. Of any other pair only `differing` is known, and the rest is 0."""
    return first.shape == second.shape and not {first.dtype.kind, second.dtype.kind} & {"quantised", "opaque"}


def distances(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Distance]:
    """The distance of each pair. Stored checksums are checked on the way."""
    compared = {
        (first, second): _Compared(first, second)
        for first, second in pairs
        if measurable(first, second) or (first.shape, first.dtype) == (second.shape, second.dtype)
    }
    pipeline.each_block(list(compared.values()), lambda index, start, data: None)
    pipeline.read_through(compared.values())  # a view reads only a part of what its checksum covers
    return [
        total(compared[pair].parts) if pair in compared else Distance(0.0, 0.0, 0.0, max(t.count for t in pair))
        for pair in pairs
    ]


def total(parts: Sequence[Distance]) -> Distance:
    """The distance of a whole from those of its parts, in whatever order they come."""
    return Distance(
        math.hypot(*sorted(part.l2 for part in parts)),
        math.hypot(*sorted(part.norm for part in parts)),
        max((part.largest for part in parts), default=0.0),
        sum(part.differing for part in parts),
    )


class _Compared(Tensor):
    """Reads as the second tensor, and notes each block's distance from the first."""

    __slots__ = ("parts",)

    def __init__(self, first: Tensor, second: Tensor) -> None:
        super().__init__(second.dtype, second.shape, (first, second))
        self.parts: list[Distance] = []

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        blocks = [tensor.read(start, stop, scratch) for tensor in self.inputs]
        first, second = (_numbers(block, t.dtype, scratch) for block, t in zip(blocks, self.inputs, strict=True))
        with np.errstate(all="ignore"):
            if measurable(*self.inputs):
                self.parts.append(_quickly(first, second, scratch) or _carefully(first, second))
            else:
                self.parts.append(Distance(0.0, 0.0, 0.0, int(np.count_nonzero(first != second))))
        return blocks[1]


def _numbers(block: memoryview, dtype: DType, scratch: Scratch) -> _Array:
    numbers = values(block, real(dtype), scratch)
    return numbers.astype(np.float64).view(np.complex128) if dtype.kind == "complex" else numbers


def _length(numbers: _Array) -> float:
    # Not `dot`: BLAS has threads of its own, and its sum depends on how many.
    return math.sqrt(np.einsum("i,i", numbers, numbers))


def _quickly(first: _Array, second: _Array, scratch: Scratch) -> Distance | None:
    """For finite floats that are narrower than float64, whose squares can neither overflow nor vanish."""
    if not all(numbers.dtype in (np.float16, np.float32) for numbers in (first, second)):
        return None
    gaps, wide = (np.frombuffer(scratch.take(8 * len(first))) for _ in range(2))
    wide[:] = second
    gaps[:] = first
    gaps -= wide
    if not math.isfinite(l2 := _length(gaps)):
        return None
    largest = max(abs(float(gaps.max())), abs(float(gaps.min())))
    return Distance(l2, _length(wide), largest, int(np.count_nonzero(gaps != 0)))


def _carefully(first: _Array, second: _Array) -> Distance:
    wide = np.result_type(first, second, np.float64)
    if first.dtype == second.dtype and first.dtype.kind in "iu":  # float64 cannot tell large integers apart
        gaps = (np.maximum(first, second) - np.minimum(first, second)).view(f"u{first.itemsize}").astype(wide)
    else:
        gaps = np.abs(np.subtract(first, second, dtype=wide))
        gaps[np.isnan(gaps)] = np.inf
        gaps[(first == second) | (np.isnan(first) & np.isnan(second))] = 0
    sizes = np.abs(second[np.isfinite(second)].astype(wide))
    return Distance(_scaled_length(gaps), _scaled_length(sizes), float(gaps.max()), int(np.count_nonzero(gaps)))


def _scaled_length(sizes: _Array) -> float:
    largest = float(sizes.max(initial=0))
    if 1 / _WIDEST < largest < _WIDEST:
        return _length(sizes)
    return largest * _length(sizes / largest) if 0 < largest < math.inf else largest
