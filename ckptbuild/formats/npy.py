"""npy: a magic string, a version, the length of a header, the header as a Python dict, then one array.

A checkpoint is written as tensorpack wrote it: the array is a single object, a pickled dict of arrays. It is never
read, since that would run its code.
"""

import pickle

from ckptbuild import progress
from ckptbuild.errors import Error
from ckptbuild.options import Options
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.dtypes import DTYPES
from ckptbuild.tensors.layout import FileLayout, Layout, Part
from ckptbuild.tensors.sums import Casts
from ckptbuild.tensors.tensor import Shape, Tensor

MAGIC = b"\x93NUMPY"

_WIDER = {"bfloat16": "float32", "complex32": "complex64"}
# NumPy's code for each type that it has, less the byte order: "f4" for float32.
CODES = {
    dtype: f"{dtype.name[0]}{dtype.size}"
    for dtype in DTYPES.values()
    if dtype.kind not in ("quantised", "opaque") and dtype.name not in _WIDER
}


def header(descr: str, shape: Shape) -> bytes:
    """All that comes before an array's bytes."""
    text = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    text += b" " * (-(len(MAGIC) + 5 + len(text)) % 64) + b"\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text


def storable(name: str, tensor: Tensor, casts: Casts) -> Tensor:
    """The tensor in a type that NumPy has."""
    if wider := _WIDER.get(tensor.dtype.name):
        progress.notice(f"NumPy has no {tensor.dtype.name}, so those tensors are widened to {wider}")
        return casts.of(name, [tensor], DTYPES[wider])
    if tensor.dtype not in CODES:
        raise Error(f"NumPy cannot hold '{name}' ({tensor.dtype.name})", "leave it out with 'exclude'")
    return tensor


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    casts = Casts(checkpoint.label)
    entries: list[Part] = [pickle.EMPTY_DICT]
    for name, item in checkpoint.items.items():
        tensor = storable(name, item.tensor, casts)
        data: list[Part] = [pickle.BINBYTES8 + tensor.nbytes.to_bytes(8, "little"), tensor]
        entries += [_pickled(name), *_array(f"<{CODES[tensor.dtype]}", tensor.shape, data), pickle.SETITEM]
    whole = _array("|O", (), [pickle.EMPTY_LIST, *entries, pickle.APPEND])
    return [FileLayout("", [header("|O", ()), pickle.PROTO + b"\4", *whole, pickle.STOP])]


def _pickled(value: object) -> bytes:
    """The opcodes that push a plain value."""
    return pickle.dumps(value, 2)[2:-1]


def _call(function: str, *arguments: object) -> bytes:
    return pickle.GLOBAL + f"numpy\n{function}\n".encode() + _pickled(arguments) + pickle.REDUCE


def _array(descr: str, shape: Shape, data: list[Part]) -> list[Part]:
    """An empty array, then its state. NumPy's own pickles name a private module, which NumPy 2 renamed."""
    state = pickle.MARK + _pickled(1) + _pickled(shape) + _call("dtype", descr) + pickle.NEWFALSE
    return [_call("ndarray", 0) + state, *data, pickle.TUPLE + pickle.BUILD]
