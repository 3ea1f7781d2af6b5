"""What a kernel may rely on, on every back end, against NumPy."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from ckptbuild.tensors import kernels
from ckptbuild.tensors.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64
from ckptbuild.tensors.kernels.pytorch import TorchBackend
from ckptbuild.tensors.sums import short_mean, weighted_sum


def on_the_cpu(kernel, inputs, scalars, outs, *constants):
    variant = kernel, tuple(DTYPES[array.dtype.name] for array in inputs), constants
    blocks, results = ([array.view("u1").data for array in arrays] for arrays in (inputs, outs))
    return list(kernels.run(variant, blocks, scalars, results))


@pytest.fixture(params=["cpu", "torch on the CPU", "cuda"])
def run(request):
    """Fills one output, and returns whether an element met the kernel's condition."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")

    def call(kernel, inputs, scalars, out, *constants):
        if request.param == "cpu":
            return on_the_cpu(kernel, inputs, scalars, [out], *constants) == [1]
        backend = TorchBackend("cuda" if request.param == "cuda" else "cpu")
        variant = kernel, tuple(DTYPES[array.dtype.name] for array in inputs), constants
        return backend.run(variant, [array.view("u1") for array in inputs], [len(out)], [scalars], out.view("u1")) == {
            0
        }

    return call


def arithmetic(elements, scalars, which):
    (x, y), (a, b) = (element.to(FLOAT64) for element in elements), scalars
    return ((a * x - y * 0.1) / b, (a / x + y).to(FLOAT32), (x * y).to(FLOAT16))[which], x > 100.0


@pytest.mark.parametrize("count", [1, 15, 16, 17, 1000])
def test_each_operator_rounds_once(run, count):
    random = np.random.default_rng(count)
    inputs = [random.normal(size=count).astype(dtype) for dtype in ("f4", "f2")]
    x, y = (array.astype("f8") for array in inputs)
    results = (0.7 * x - y * 0.1) / 3, (0.7 / x + y).astype("f4"), (x * y).astype("f4").astype("f2")
    for which, expected in enumerate(results):
        assert not run(arithmetic, inputs, [0.7, 3.0], out := np.empty_like(expected), which)
        assert out.tobytes() == expected.tobytes()


def searches(elements, scalars):
    return [elements[0].equals(scalar) for scalar in scalars]


def test_a_condition_is_reduced_over_every_element_with_no_output():
    assert on_the_cpu(searches, [np.arange(35.0)], range(-1, 36), []) == [0, *[1] * 35, 0]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("place", [3, 18])
def test_the_weighted_sum_flags_what_is_special(run, dtype, place):
    def special(value, subtracts):
        first, last = np.ones((2, 20), dtype)
        last[place] = value
        return run(weighted_sum, [first, last], [2.0, -1.0, 1.0], first, DTYPES[last.dtype.name], subtracts)

    assert [special(value, True) for value in (np.nan, -np.inf, -0.0, 0.0, 2.0)] == [True, True, True, False, False]
    assert not special(-0.0, False)


@pytest.mark.parametrize("count", range(2, 9))
@pytest.mark.parametrize(("kind", "fraction"), [(BFLOAT16, 7), (FLOAT16, 10)])
def test_the_short_mean_has_the_bits_of_the_weighted_sum(kind, fraction, count):
    """In each row of 16, exponents lie within a gap near the limit of the shortcut, anywhere in their range."""
    random, rows, top = np.random.default_rng(count), 30_000, (1 << 15 - fraction) - 1
    gap, high = random.integers(0, 27 - fraction, (rows, 1)), random.integers(0, top + 1, (rows, 1))
    exponents = np.maximum(high - gap * (random.random((count, rows, 16)) < 0.3), 0)
    signs = (random.random(exponents.shape) < random.choice([0, 0.5], (rows, 1))).astype(int)
    inputs = (signs << 15 | exponents << fraction | random.integers(0, 1 << fraction, exponents.shape)).astype("u2")
    blocks, divides = [own.ravel().view("u1").data for own in inputs], count not in (2, 4, 8)
    for dtype in (kind, FLOAT32):
        quick, full = np.empty((2, rows * 16), f"u{dtype.size}")
        scalars = [1] * count + [count if divides else 1 / count]
        kernels.run((short_mean, (kind,) * count, (dtype, divides)), blocks, scalars, [quick.view("u1").data])
        variant = weighted_sum, (kind,) * count, (dtype, False)
        kernels.run(variant, blocks, [1] * count + [count], [full.view("u1").data])
        finite = (exponents < top).all(0).ravel()
        assert (quick == full)[finite].all()


def test_the_cpu_back_end_imports_no_numpy():
    code = "import sys, ckptbuild.tensors.sums, ckptbuild.tensors.kernels.llvm; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
