"""Strided tensors against NumPy."""

import tracemalloc

import numpy as np
import pytest

from ckptbuild.storage.base import File
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.dtypes import DTYPES
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import BLOCK
from ckptbuild.tensors.views import View


class Counted(File):
    def __init__(self, array, remote):
        super().__init__("input", array.nbytes)
        self.data, self.remote, self.count = memoryview(array.tobytes()), remote, 0

    def read_into(self, buffer, offset):
        self.count += len(buffer)
        buffer[:] = self.data[offset : offset + len(buffer)]


def permuted(shape, axes, dtype="float32", offset=0, remote=False):
    flat = np.random.default_rng(0).integers(0, 250, offset + np.prod(shape)).astype(dtype)
    array = flat[offset:].reshape(shape).transpose(axes)
    base = Stored(DTYPES[dtype], flat.shape, Counted(flat, remote), 0)
    return View(base, array.shape, offset, tuple(step // array.itemsize for step in array.strides)), array


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
@pytest.mark.parametrize("offset", [0, 5])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((211, 3, 3, 301), (0, 3, 1, 2)),
        ((64, 4, 4, 512), (0, 3, 1, 2)),
        ((1, 3, 3, 7), (0, 3, 1, 2)),
        ((3, 300, 400), (0, 2, 1)),
        ((700, 900), (1, 0)),
    ],
)
def test_any_run_of_elements_is_in_row_major_order(shape, axes, offset, dtype):
    view, array = permuted(shape, axes, dtype, offset)
    assert view.load() == array.tobytes()
    for start in np.random.default_rng(1).integers(0, view.count, 5).tolist():
        stop = min(view.count, start + (1, 1000, BLOCK)[start % 3])
        assert view.read(start, stop, Scratch()) == array.reshape(-1)[start:stop].tobytes()


@pytest.mark.parametrize("remote", [False, True])
def test_one_pass_over_channels_last_gives_the_digest_of_its_storage(remote):
    view, _ = permuted((512, 3, 3, 301), (0, 3, 1, 2), remote=remote)
    view.load()
    assert view.base.digest
    assert view.base.file.count <= view.nbytes * (1 if remote else 1.02)


def test_channels_last_is_not_held_whole():
    view, _ = permuted((512, 3, 3, 301), (0, 3, 1, 2))
    scratch = Scratch()
    tracemalloc.start()
    try:
        assert sum(map(len, view.blocks(scratch))) == view.nbytes
        assert tracemalloc.get_traced_memory()[1] < view.nbytes / 10
    finally:
        tracemalloc.stop()
