"""Tensors that are stored as boxes: slices of a partitioned variable, or the chunks of an array library."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptbuild.storage.base import File
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.sources import FileTensor
from ckptbuild.tensors.tensor import Shape, Tensor
from ckptbuild.tensors.views import row_major

type Box = tuple[slice, ...]


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that, in order, make up a run of row-major elements."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and (rows := (stop - start) // row):
            yield (slice(index, index + rows), *(slice(0, size) for size in shape[1:]))
            start += rows * row
        else:
            end = min(stop, (index + 1) * row)
            for inner in boxes(shape[1:], within, end - index * row):
                yield (slice(index, index + 1), *inner)
            start = end


def fill_boxes(tensor: Tensor, start: int, stop: int, out: memoryview, fill: Callable[[Box, Any], None]) -> memoryview:
    """Have `fill` write each box into its part of `out`, given as an array with a last axis of an element's bytes."""
    rest = np.frombuffer(out, np.uint8)
    for box in boxes(tensor.shape, start, stop):
        sizes = (*(side.stop - side.start for side in box), tensor.dtype.size)
        fill(box, rest[: math.prod(sizes)].reshape(sizes))
        rest = rest[math.prod(sizes) :]
    return out


class Piece(NamedTuple):
    corner: Shape
    tensor: Tensor


class Assembled(Tensor):
    """Pieces that tile a whole."""

    __slots__ = ("pieces",)

    def __init__(self, dtype: DType, shape: Shape, pieces: Sequence[Piece]) -> None:
        super().__init__(dtype, shape, [piece.tensor for piece in pieces])
        for corner, tensor in pieces:
            sides = zip(corner, tensor.shape, shape, strict=True)
            if tensor.dtype != dtype or not all(0 <= low <= whole - size for low, size, whole in sides):
                raise ValueError("a slice does not fit its tensor")
        if sum(piece.tensor.count for piece in pieces) != self.count:
            raise ValueError("a tensor's slices do not cover it")
        self.pieces = pieces

    def settings(self) -> object:
        return [piece.corner for piece in self.pieces]

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        out = scratch.take((stop - start) * self.dtype.size)
        np.frombuffer(out, np.uint8).fill(0)  # damaged slices may overlap and leave a gap
        mark = scratch.used

        def fill(box: Box, array: Any) -> None:
            for corner, tensor in self.pieces:
                lows = [max(side.start, low) for side, low in zip(box, corner, strict=True)]
                highs = [min(side.stop, low + size) for side, low, size in zip(box, corner, tensor.shape, strict=True)]
                sizes = [high - low for low, high in zip(lows, highs, strict=True)]
                if all(size > 0 for size in sizes):
                    # What a box shares with a piece is one run of the piece's own elements.
                    first = sum(
                        (a - b) * step for a, b, step in zip(lows, corner, row_major(tensor.shape), strict=True)
                    )
                    data = tensor.read(first, first + math.prod(sizes), scratch)
                    place = (slice(a - s.start, b - s.start) for a, b, s in zip(lows, highs, box, strict=True))
                    array[tuple(place)] = np.frombuffer(data, np.uint8).reshape(*sizes, -1)
                    scratch.used = mark

        return fill_boxes(self, start, stop, out, fill)


class Indexed(FileTensor):
    """An array that a library reads for us: `get(box)` gives that part, little-endian."""

    __slots__ = ("get",)

    def __init__(self, dtype: DType, shape: Shape, file: File, get: Callable[[Box], Any]) -> None:
        super().__init__(dtype, shape, file)
        self.get = get

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        def fill(box: Box, array: Any) -> None:
            array.reshape(-1)[:] = np.ascontiguousarray(self.get(box)).reshape(-1).view(np.uint8)

        return fill_boxes(self, start, stop, scratch.take((stop - start) * self.dtype.size), fill)
