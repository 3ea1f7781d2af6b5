"""A tensor as a header describes it, before it is tied to a file."""

from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.tensor import Shape, Tensor


class Blank(Tensor):
    """The files of one run often have the same header. It is parsed once, and `Checkpoint.filled` replaces these."""

    __slots__ = ("key",)

    def __init__(self, key: str, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self.key = key

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        raise AssertionError(f"'{self.key}' belongs to no file")
