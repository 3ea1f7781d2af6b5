"""Blocks as NumPy arrays. The common paths never import this, which saves them NumPy's start-up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptbuild.tensors.dtypes import BFLOAT16, DType, real


def bits(data: memoryview | bytearray, dtype: DType) -> NDArray[Any]:
    """The block in place, as unsigned integers."""
    return np.frombuffer(data, f"<u{real(dtype).size}")


def values(data: memoryview | bytearray, dtype: DType) -> NDArray[Any]:
    """The block as numbers: bfloat16 as float32, and the types that NumPy lacks as their bits."""
    if dtype == BFLOAT16:
        return (bits(data, dtype).astype(np.uint32) << 16).view(np.float32)
    if dtype.kind in ("quantised", "opaque") or dtype.name == "complex32":
        return np.frombuffer(data, f"<u{dtype.size}")
    return np.frombuffer(data, dtype.name)
