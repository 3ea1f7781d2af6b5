"""Half-precision tensors as float32, which holds each of their values exactly."""

from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ckptbuild.tensors.tensor import Tensor


def widened(tensor: Tensor) -> Tensor:
    """A tensor of any other type is its own."""
    return _Widened(FLOAT32, tensor.shape, (tensor,)) if tensor.dtype in (FLOAT16, BFLOAT16) else tensor


class _Widened(Tensor):
    __slots__ = ()

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        import numpy as np

        narrow, wide = self.inputs[0].read(start, stop, scratch), scratch.take((stop - start) * self.dtype.size)
        if self.inputs[0].dtype == BFLOAT16:
            np.left_shift(np.frombuffer(narrow, "<u2"), 16, out=np.frombuffer(wide, "<u4"), dtype="u4")
        else:
            np.frombuffer(wide, "<f4")[:] = np.frombuffer(narrow, "<f2")
        return wide
