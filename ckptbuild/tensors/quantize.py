"""Stores float32 tensors in one or two bytes an element, and reads them back, with TF.js's arithmetic."""

import math
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import kernels
from ckptbuild.tensors.arrays import values
from ckptbuild.tensors.dtypes import FLOAT16, FLOAT32, DType
from ckptbuild.tensors.kernels.value import Value
from ckptbuild.tensors.pipeline import each_block
from ckptbuild.tensors.tensor import Tensor

# The smallest magnitudes that round to infinity.
_OVERFLOW = {FLOAT16: 65520.0, FLOAT32: 2.0**128 - 2.0**103}
_RUN = 1 << 16  # elements that stay in the second-level cache as float64


class Range(NamedTuple):
    low: float
    high: float

    def fits(self, dtype: DType) -> bool:
        """Whether every value is finite, and still so as `dtype`."""
        return abs(self.low) < _OVERFLOW[dtype] and abs(self.high) < _OVERFLOW[dtype]


def ranges(tensors: Iterable[Tensor]) -> dict[Tensor, Range]:
    """The least and greatest value of each tensor that has any, in one pass. A NaN makes both NaN."""
    distinct = [tensor for tensor in dict.fromkeys(tensors) if tensor.count]
    ends: list[list[Any]] = [[] for _ in distinct]

    def visit(index: int, start: int, data: memoryview) -> None:
        numbers = values(data, distinct[index].dtype)
        ends[index] += numbers.min(), numbers.max()

    each_block(distinct, visit)
    return {t: Range(np.min(found).item(), np.max(found).item()) for t, found in zip(distinct, ends, strict=True)}


class Affine(NamedTuple):
    """A stored integer stands for `integer * scale + min`."""

    min: float
    scale: float

    @classmethod
    def over(cls, span: Range, top: int) -> Affine:
        """Spread 0..top over a range, shifted by up to half a step so that zero is exact."""
        if span.low == span.high:
            return cls(span.low, 1.0)
        scale = (span.high - span.low) / top
        return cls(round(span.low / scale) * scale if span.low <= 0 <= span.high else span.low, scale)

    def decode(self, integers: NDArray[Any], out: NDArray[np.float64]) -> NDArray[np.float64]:
        np.copyto(out, integers)
        out *= self.scale
        out += self.min
        return out


class Worst:
    """The largest difference between a value and what TF.js decodes for it, among the blocks so far."""

    def __init__(self) -> None:
        self.error = 0.0
        self.name: str | None = None
        self.lock = threading.Lock()

    def see(self, name: str, differences: NDArray[Any]) -> None:
        error = float(max(abs(differences.max()), abs(differences.min())))
        with self.lock:
            # Ties go by name, so that the order of the threads does not show.
            if self.name is None or (-error, name) < (-self.error, self.name):
                self.error, self.name = error, name


def _halve(elements: list[Value], _: object) -> tuple[Value, Value]:
    """A kernel, since NumPy converts float16 several times slower. The difference is exact."""
    half = elements[0].to(FLOAT16)
    return half, elements[0] - half.to(FLOAT32)


class Halved(Tensor):
    """A float32 tensor as float16."""

    __slots__ = ("name", "worst")

    def __init__(self, name: str, tensor: Tensor, worst: Worst) -> None:
        super().__init__(FLOAT16, tensor.shape, (tensor,))
        self.name, self.worst = name, worst

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        data = self.inputs[0].read(start, stop, scratch)
        out, differences = scratch.take(len(data) // 2), scratch.take(len(data))
        kernels.run((_halve, (FLOAT32,), ()), [data], [], [out, differences])
        self.worst.see(self.name, values(differences, FLOAT32))
        return out


class Quantized(Tensor):
    """A float32 tensor as unsigned integers. The arithmetic is float64, as tensorflowjs's is under NumPy 2."""

    __slots__ = ("affine", "bound", "clips", "decoded", "name", "top", "worst")

    def __init__(self, name: str, tensor: Tensor, dtype: DType, span: Range, worst: Worst) -> None:
        super().__init__(dtype, tensor.shape, (tensor,))
        self.name, self.worst = name, worst
        self.top = 256**dtype.size - 1
        self.affine = low, scale = Affine.over(span, self.top)
        self.clips = round((span.low - low) / scale) < 0 or round((span.high - low) / scale) > self.top
        self.decoded = Range(low, self.top * scale + low)
        # No error exceeds half a step and the rounding to float32.
        self.bound = scale / 2 + (max(abs(span.low), abs(span.high)) + scale) * 2**-23 + 2**-149

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        numbers = values(self.inputs[0].read(start, stop, scratch), FLOAT32)
        out = scratch.take(len(numbers) * self.dtype.size)
        integers = values(out, self.dtype)
        room = np.frombuffer(scratch.take(8 * min(len(numbers), _RUN)), np.float64)
        for first in range(0, len(numbers), _RUN):
            run = numbers[first : first + _RUN]
            wide = room[: len(run)]
            np.copyto(wide, run)
            wide -= self.affine.min
            wide /= self.affine.scale
            np.rint(wide, out=wide)
            if self.clips:
                np.clip(wide, 0, self.top, out=wide)
            np.copyto(integers[first : first + _RUN], wide, casting="unsafe")
            if self.bound >= self.worst.error:
                self.worst.see(self.name, self.affine.decode(wide, wide).astype(np.float32) - run)
        return out


def quantize(name: str, tensor: Tensor, dtype: DType, span: Range, worst: Worst) -> Halved | Quantized | None:
    """A float32 tensor as `dtype`, or None where a value would not come back finite."""
    if dtype == FLOAT16:
        return Halved(name, tensor, worst) if span.fits(FLOAT16) else None
    if not math.isfinite(span.high - span.low):
        return None
    result = Quantized(name, tensor, dtype, span, worst)
    return result if result.decoded.fits(FLOAT32) else None


class Dequantized(Tensor):
    """Unsigned integers as the float32 or int32 values that they stand for."""

    __slots__ = ("affine",)

    def __init__(self, tensor: Tensor, dtype: DType, affine: Affine) -> None:
        super().__init__(dtype, tensor.shape, (tensor,))
        self.affine = affine

    def settings(self) -> object:
        return tuple(self.affine)

    @np.errstate(all="ignore")
    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        integers = values(self.inputs[0].read(start, stop, scratch), self.inputs[0].dtype)
        wide = self.affine.decode(integers, np.frombuffer(scratch.take(8 * len(integers)), np.float64))
        out = scratch.take(len(integers) * self.dtype.size)
        # JavaScript rounds halves upward.
        np.copyto(values(out, self.dtype), wide if self.dtype == FLOAT32 else np.floor(wide + 0.5), casting="unsafe")
        return out


class Converted(Tensor):
    """Numbers in another type that holds each of them exactly."""

    __slots__ = ()

    def __init__(self, tensor: Tensor, dtype: DType) -> None:
        super().__init__(dtype, tensor.shape, (tensor,))

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        numbers = values(self.inputs[0].read(start, stop, scratch), self.inputs[0].dtype)
        out = scratch.take(len(numbers) * self.dtype.size)
        np.copyto(values(out, self.dtype), numbers, casting="unsafe")
        return out
