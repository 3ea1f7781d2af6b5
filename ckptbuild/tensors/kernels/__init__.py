"""A kernel is a plain function of `Value`s, one for each element. The CPU runs it on a block, and a GPU on a batch."""

from functools import cache
from typing import TYPE_CHECKING

from ckptbuild.tensors.kernels.value import Blocks, Numbers, Variant

if TYPE_CHECKING:
    from ckptbuild.tensors.kernels.llvm import Kernel
    from ckptbuild.tensors.kernels.pytorch import TorchBackend


def run(variant: Variant, blocks: Blocks, scalars: Numbers, outs: Blocks) -> Numbers:
    """On the CPU. Returns the reductions. An output may be an input of its dtype."""
    return _compiled(variant, len(scalars), len(outs))(blocks, scalars, outs)


@cache
def _compiled(variant: Variant, scalars: int, outs: int) -> Kernel:
    from ckptbuild.tensors.kernels.llvm import compiled, compiling

    with compiling:  # of the threads that come at once, only the first compiles
        return compiled(variant, scalars, outs)


@cache
def gpu(device: str) -> TorchBackend | None:
    # `auto` is the CPU: reading is the limit, and no measured size repays starting CUDA (docs/scale.md).
    if device in ("cpu", "auto"):
        return None
    from ckptbuild.tensors.kernels.pytorch import TorchBackend

    return TorchBackend(device)
