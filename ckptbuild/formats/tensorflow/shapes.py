"""The types, shapes and slices that both generations of the format describe a tensor with."""

import math
from collections.abc import Sequence
from functools import lru_cache

from ckptbuild import limits
from ckptbuild.errors import BadFile
from ckptbuild.formats.tensorflow import opaque, wire
from ckptbuild.tensors.dtypes import DTYPES, DType
from ckptbuild.tensors.tensor import Shape, Tensor, as_shape

# By TensorFlow's number for each. A dash is one that has no counterpart here.
_NAMES = """- float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 bfloat16 qint16
    quint16 uint16 complex128 float16 - variant uint32 uint64 float8_e5m2 float8_e4m3fn float8_e4m3fnuz -
    float8_e5m2fnuz"""
_TYPES = {code: DTYPES[name] for code, name in enumerate(_NAMES.split()) if name != "-"}
CODES = {dtype: code for code, dtype in _TYPES.items()}

WHOLE = -1
type Slice = list[tuple[int, int]]  # along each axis, a start and a length or WHOLE


def dtype_of(code: int, label: str, name: str) -> DType:
    if code not in _TYPES:
        raise BadFile(label, f"'{name}' has TensorFlow's type {code}, which ckptbuild does not read", "")
    return _TYPES[code]


@lru_cache(maxsize=4096)
def shape_of(data: bytes) -> Shape:
    return as_shape([wire.record(axis).get(1, 0) for axis in wire.repeated(data, 2)])


@lru_cache(maxsize=4096)
def packed_shape(shape: Shape) -> bytes:
    return wire.message(*((2, wire.message((1, size))) for size in shape))


def slice_of(data: bytes) -> Slice:
    return [(side.get(1, 0), side.get(2, WHOLE)) for side in map(wire.record, wire.repeated(data, 1))]


def sizes_of(part: Slice, shape: Shape) -> Shape:
    return as_shape([whole if size == WHOLE else size for (_, size), whole in zip(part, shape, strict=True)])


def assemble(dtype: DType, shape: Shape, parts: Sequence[tuple[Slice, Tensor]]) -> Tensor:
    """The whole of a tensor that was saved in slices."""
    only = parts[0][1] if len(parts) == 1 else None
    if only and only.dtype == dtype and (only.extent if isinstance(only, opaque.Opaque) else only.shape) == shape:
        return only
    if dtype.kind == "opaque":
        return _assemble_strings(shape, parts)
    from ckptbuild.tensors.pieces import Assembled, Piece

    return Assembled(dtype, shape, [Piece(tuple(start for start, _ in part), tensor) for part, tensor in parts])


def _assemble_strings(shape: Shape, parts: Sequence[tuple[Slice, Tensor]]) -> Tensor:
    import numpy as np

    limits.check(sum(tensor.nbytes for _, tensor in parts), limits.HEADER_BYTES, "bytes in a sliced tensor of strings")
    strings = [opaque.strings_of(tensor) for _, tensor in parts]
    if sum(map(len, strings)) != math.prod(shape):
        raise ValueError("a tensor's slices do not cover it")
    whole = np.empty(shape, object)
    for (part, _), held in zip(parts, strings, strict=True):
        sizes = sizes_of(part, shape)
        box = tuple(slice(start, start + size) for (start, _), size in zip(part, sizes, strict=True))
        whole[box] = np.array(held, object).reshape(sizes)
    return opaque.of_strings(list(whole.flat), shape)
