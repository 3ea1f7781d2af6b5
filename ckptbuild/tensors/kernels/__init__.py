"""A kernel is a plain function of `Value`s, one for each element. A back end runs it over whole blocks."""

from collections.abc import Callable
from functools import cache

from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.kernels.value import Blocks, Numbers, Variant

# (variant, input blocks, scalars, output blocks, scratch) -> the reductions. An output may be an input of its dtype.
Backend = Callable[[Variant, Blocks, Numbers, Blocks, Scratch], Numbers]


@cache
def backend(device: str) -> Backend:
    # `auto` is the CPU: reading is the limit, and no measured size repays starting CUDA (docs/scale.md).
    if device in ("cpu", "auto"):
        from ckptbuild.tensors.kernels.llvm import run

        return run
    from ckptbuild.tensors.kernels.pytorch import TorchBackend

    return TorchBackend(device)
