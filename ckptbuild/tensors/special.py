"""The slow, rare part of a sum: values that all inputs share, NaNs, infinities and negative variances."""

import numpy as np

from ckptbuild.errors import Error
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.arrays import bits, values
from ckptbuild.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, real
from ckptbuild.tensors.nans import nan_error
from ckptbuild.tensors.sums import VARIANCE, Sum, fold_on

# Processors differ in the NaN that they make, so every computed one becomes this.
_NAN = {FLOAT64: 0x7FF8 << 48, FLOAT32: 0x7FC0 << 16, FLOAT16: 0x7E00, BFLOAT16: 0x7FC0}


@np.errstate(all="ignore")
def settle(tensor: Sum, start: int, stop: int, out: memoryview, scratch: Scratch) -> None:
    """Correct a block that the kernel has filled, or refuse it."""
    formula, dtype, kind = tensor.formula, real(tensor.dtype), real(tensor.inputs[-1].dtype)
    newest = tensor.inputs[-1].read(start, stop, scratch)
    reference = values(newest, kind).astype(np.float64).view(np.uint64)
    same = ~np.isfinite(reference.view(np.float64)) if formula.subtotal else np.full(len(reference), formula.keeps)
    culprit = np.full(len(reference), -1, np.int32)  # an input that is not finite there
    mark = scratch.used
    for index, term in enumerate(tensor.inputs):
        numbers = values(term.read(start, stop, scratch), real(term.dtype)).astype(np.float64)
        same &= numbers.view(np.uint64) == reference
        culprit[~np.isfinite(numbers)] = index
        scratch.used = mark

    kept = newest
    if kind != dtype:
        kept = scratch.take(len(out))
        fold_on(formula.device)([newest], (kind,), [1.0], 1.0, kept, dtype, scratch)
        bits(kept, dtype)[np.isnan(values(kept, dtype))] = _NAN[dtype]
    bits(out, dtype)[np.isnan(values(out, dtype))] = _NAN[dtype]
    np.copyto(bits(out, dtype), bits(kept, dtype), where=same)

    result = values(out, dtype)
    if not formula.allow_nonfinite:
        if len(spoilt := culprit[(culprit >= 0) & ~same]):
            raise Error(
                f"{formula.labels[spoilt[0]]}: '{tensor.name}' holds a NaN or an infinity; "
                "leave that checkpoint out, or set 'nonfinite: allow'"
            )
        if tensor.name in formula.nan_free and np.isnan(result[culprit >= 0]).any():
            raise nan_error(formula.labels[-1], tensor.name)
        if (~np.isfinite(result) & (culprit < 0)).any():
            raise Error(
                f"{formula.labels[-1]}: '{tensor.name}' overflows {tensor.dtype.name}; choose a 'dtype' with more range"
            )
    if formula.subtracts and VARIANCE.search(tensor.name) and (result < 0).any():
        raise Error(f"the weights make the variance '{tensor.name}' negative; list it under 'copy' to take the newest")
