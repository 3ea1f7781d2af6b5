"""A box out of a tensor, for a format that stores each rank's share by itself."""

from typing import Any

import numpy as np

from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.pieces import Assembled, Box, fill_boxes
from ckptbuild.tensors.sums import Sum
from ckptbuild.tensors.tensor import BLOCK, Shape, Tensor
from ckptbuild.tensors.views import row_major


class Cuts:
    def __init__(self) -> None:
        self.pieces: dict[Tensor, dict[tuple[Shape, Shape], Tensor]] = {}

    def of(self, tensor: Tensor, corner: Shape, shape: Shape) -> Tensor:
        """Where the inputs of a sum are stored in that very box, only those pieces are read, in their own order."""
        if type(tensor) is Sum:
            stored = [piece for term in tensor.inputs if (piece := self._stored(term, corner, shape))]
            if len(stored) == len(tensor.inputs) and shape != tensor.shape:
                return Sum(tensor.name, stored, tensor.formula, tensor.dtype)
        return self._stored(tensor, corner, shape) or _Cut(tensor, corner, shape)

    def _stored(self, tensor: Tensor, corner: Shape, shape: Shape) -> Tensor | None:
        if shape == tensor.shape or not isinstance(tensor, Assembled):
            return tensor if shape == tensor.shape else None
        if tensor not in self.pieces:
            self.pieces[tensor] = {(piece.corner, piece.tensor.shape): piece.tensor for piece in tensor.pieces}
        return self.pieces[tensor].get((corner, shape))


class _Cut(Tensor):
    __slots__ = ("corner",)

    def __init__(self, whole: Tensor, corner: Shape, shape: Shape) -> None:
        super().__init__(whole.dtype, shape, (whole,))
        self.corner = corner

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        steps, size = row_major(self.inputs[0].shape), self.dtype.size
        out = scratch.take((stop - start) * size)
        mark = scratch.used

        def gather(first: int, array: Any) -> None:
            span = 1 + sum((length - 1) * step for length, step in zip(array.shape, steps, strict=False))
            if span > BLOCK:  # more than a tensor gives at once
                axis = next(axis for axis, length in enumerate(array.shape) if length > 1)
                low, high = np.split(array, [half := array.shape[axis] // 2], axis)
                gather(first, low)
                return gather(first + half * steps[axis], high)
            data = self.inputs[0].read(first, first + span, scratch)
            array[...] = np.ndarray(array.shape, np.uint8, data, strides=[*(step * size for step in steps), 1])
            scratch.used = mark

        def fill(box: Box, array: Any) -> None:
            gather(
                sum((side.start + low) * step for side, low, step in zip(box, self.corner, steps, strict=True)), array
            )

        return fill_boxes(self, start, stop, out, fill)
