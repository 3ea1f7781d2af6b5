"""A tensor is a description that can produce any run of its elements, in row-major order, any number of times."""

import math
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from ckptbuild import limits
from ckptbuild.storage import digests
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import DType

# Elements to a block. Blocks are also the leaves of a tensor's digest, so another size makes every record stale.
BLOCK = 1 << 18

type Shape = tuple[int, ...]

_SCALARS = {"float64": "d", "float32": "f", "float16": "e", "int64": "q", "int32": "i", "uint64": "Q", "uint32": "I"}


def as_shape(sizes: Sequence[int]) -> Shape:
    """A shape that a file gave. Raises ValueError, which `formats.read` reports as damage."""
    if len(sizes) > limits.DIMENSIONS:
        raise limits.Exceeded(limits.DIMENSIONS, "dimensions")
    for size in sizes:
        if type(size) is not int or not 0 <= size < 1 << 63:
            raise ValueError("a tensor has an impossible shape")
    return tuple(sizes)


class Tensor(ABC):
    """Names that hold the same object are tied."""

    __slots__ = ("count", "dtype", "inputs", "shape")
    refuses_nans = False  # whether it looks for them as it computes, so that a copy need not be scanned

    def __init__(self, dtype: DType, shape: Shape, inputs: Sequence[Tensor] = ()) -> None:
        self.dtype = dtype
        self.shape = shape
        self.count = math.prod(shape)
        self.inputs = inputs  # the tensors that this one is computed from

    @abstractmethod
    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        """The bytes of at most one block's worth of elements, valid until `scratch` is set back."""

    def settings(self) -> object:
        """What else than its inputs decides the values of a tensor that a reader derives."""
        return ""

    def fingerprint(self) -> str:
        """Text that changes when the content does. Every source below must have been read through."""
        inputs = ",".join([tensor.fingerprint() for tensor in self.inputs]) if self.inputs else ""
        return f"{self.dtype.name}{self.shape}{self.settings()}({inputs})"

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.size

    @property
    def seekable(self) -> bool:
        """Whether a few elements cost no more than their own bytes to read."""
        return all(tensor.seekable for tensor in self.inputs)

    def blocks(self, scratch: Scratch) -> Iterator[memoryview]:
        """Each block in turn, on this thread. One is valid until the next is taken."""
        mark = scratch.used
        for start in range(0, self.count, BLOCK):
            yield self.read(start, min(start + BLOCK, self.count), scratch)
            scratch.used = mark

    def load(self, scratch: Scratch | None = None) -> bytearray:
        """All of the bytes, in memory."""
        whole = bytearray()
        for block in self.blocks(scratch or Scratch()):
            whole += block
        return whole

    def number(self) -> int | float | None:
        """The value of a stored counter or score."""
        if self.count != 1 or self.dtype.name not in (*_SCALARS, "bfloat16"):
            return None
        data = self.load()
        code, data = ("f", bytearray(2) + data) if self.dtype.name == "bfloat16" else (_SCALARS[self.dtype.name], data)
        value: int | float = struct.unpack(f"<{code}", data)[0]
        return value


class Constant(Tensor):
    """Bytes that are already in memory."""

    __slots__ = ("data",)

    def __init__(self, dtype: DType, shape: Shape, data: bytes) -> None:
        super().__init__(dtype, shape)
        if len(data) != self.nbytes:
            raise ValueError("a tensor's size does not match its shape")
        self.data = data

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        block = scratch.take((stop - start) * self.dtype.size)
        block[:] = memoryview(self.data)[start * self.dtype.size : stop * self.dtype.size]
        return block

    def settings(self) -> object:
        return digests.of_bytes(self.data)


class Unpacked[T]:
    """What a tensor must unpack whole to give any block. It is kept until `count` elements have been read."""

    def __init__(self, count: int) -> None:
        self.count, self.unread, self.lock = count, 0, threading.Lock()

    def for_reading(self, count: int, unpack: Callable[[], T]) -> T:
        with self.lock:
            if self.unread <= 0:
                self.whole, self.unread = unpack(), self.count
            whole, self.unread = self.whole, self.unread - count
            if self.unread <= 0:
                del self.whole
        return whole
