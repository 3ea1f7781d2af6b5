"""Blocks as NumPy arrays. The common paths never import this, which saves them NumPy's start-up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import BFLOAT16, DType, real


def bits(data: memoryview | bytearray, dtype: DType) -> NDArray[Any]:
    """The block in place, as unsigned integers."""
    return np.frombuffer(data, f"<u{real(dtype).size}")


def values(data: memoryview | bytearray, dtype: DType, scratch: Scratch | None = None) -> NDArray[Any]:
    """The block as numbers: bfloat16 as float32, and the types that NumPy lacks as their bits."""
    if dtype == BFLOAT16:
        wide = np.frombuffer(scratch.take(2 * len(data)), np.uint32) if scratch else None
        return np.asarray(np.left_shift(bits(data, dtype), 16, out=wide, dtype=np.uint32)).view(np.float32)
    if dtype.kind in ("quantised", "opaque") or dtype.name == "complex32":
        return np.frombuffer(data, f"<u{dtype.size}")
    return np.frombuffer(data, dtype.name)
