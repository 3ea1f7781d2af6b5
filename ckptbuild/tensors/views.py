"""A tensor seen through an offset and strides, as PyTorch stores one."""

from functools import lru_cache
from itertools import pairwise

from ckptbuild import limits
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.tensor import BLOCK, Shape, Tensor, Unpacked

_LONGEST_ROW = BLOCK // 4  # the row in which a block ends is read twice


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = row_major(shape)
    return strides == expected or all(size < 2 or a == b for size, a, b in zip(shape, strides, expected, strict=True))


class View(Tensor):
    """Offset and strides count elements of `base`. A `tied` view shows a tensor that has a name of its own."""

    __slots__ = ("base", "contiguous", "gathered", "offset", "span", "strides", "tied")

    def __init__(self, base: Tensor, shape: Shape, offset: int, strides: Shape, *, tied: bool = False) -> None:
        super().__init__(base.dtype, shape, (base,))
        self.span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if self.count else 0
        if self.count and not 0 <= offset <= base.count - self.span:
            raise ValueError("a tensor reaches outside its storage")
        limits.check_expansion(self.nbytes, self.span * base.dtype.size)
        self.base = base
        self.offset = offset
        self.strides = strides
        self.tied = tied
        self.contiguous = is_contiguous(shape, strides)
        self.gathered: Unpacked[memoryview] = Unpacked(self.count)

    def settings(self) -> tuple[Shape, int, Shape]:
        return self.shape, self.offset, self.strides

    @property
    def seekable(self) -> bool:
        return self.contiguous and self.base.seekable

    def over(self, base: Tensor) -> View:
        """The same view of another tensor."""
        return View(base, self.shape, self.offset, self.strides, tied=self.tied)

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        if self.contiguous:
            return self.base.read(self.offset + start, self.offset + stop, scratch)
        if self._reads_by_rows():
            return self._read_rows(start, stop, scratch)
        # Any block may need elements from all over the base.
        whole = self.gathered.for_reading(stop - start, lambda: self._gather(scratch))
        return whole[start * self.dtype.size : stop * self.dtype.size]

    def _reads_by_rows(self) -> bool:
        """Whether its rows are short and only the inside of each is out of order, as with `channels_last`."""
        in_order = 0 < self.span == self.count == self.strides[0] * self.shape[0]
        return in_order and self.strides[0] <= _LONGEST_ROW and _is_cheap_to_reread(self.base)

    def _read_rows(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        size, row = self.dtype.size, self.strides[0]
        first, last = start - start % row, stop + -stop % row
        out = scratch.take((last - first) * size)
        mark = scratch.used
        stored = scratch.take(len(out))
        floor = scratch.used
        # The block is read by itself, since only a whole one counts towards the base's digest.
        for low, high in pairwise(dict.fromkeys((first, start, stop, last))):
            part = self.base.read(self.offset + low, self.offset + high, scratch)
            stored[(low - first) * size : (high - first) * size] = part
            scratch.used = floor
        self._reorder(stored, ((last - first) // row, *self.shape[1:]), out)
        scratch.used = mark
        return out[(start - first) * size : (stop - first) * size]

    def _gather(self, scratch: Scratch) -> memoryview:
        import numpy as np

        out = np.empty(self.nbytes, np.uint8).data
        self._reorder(View(self.base, (self.span,), self.offset, (1,)).load(scratch), self.shape, out)
        return out

    def _reorder(self, stored: memoryview | bytearray, shape: Shape, out: memoryview) -> None:
        import numpy as np

        size = self.dtype.size
        strides = [step * size if length > 1 else 0 for step, length in zip(self.strides, shape, strict=True)]
        element = f"u{size}" if size <= 8 else f"V{size}"
        np.copyto(np.ndarray(shape, element, out), np.ndarray(shape, element, stored, strides=strides))


def _is_cheap_to_reread(tensor: Tensor) -> bool:
    """Unlike one that is computed, compressed or remote."""
    file = getattr(tensor, "file", None)
    return not tensor.inputs and tensor.seekable and not (file and file.remote)
