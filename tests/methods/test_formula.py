"""The bytes of an average, against the formula written out in PyTorch, on every back end."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from ckptbuild.storage import threads
from ckptbuild.tensors import kernels
from ckptbuild.tensors.kernels.pytorch import TorchBackend
from ckptbuild.tensors.tensor import BLOCK

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
METHODS = {
    "method: mean": [1.0] * 4,
    "method: ema, decay: 0.9": [0.9**3, 0.9**2, 0.9, 1.0],
    "method: ema, decay: 0.9, debias: false": [0.9**3, 0.9**2 * (1 - 0.9), 0.9 * (1 - 0.9), 1 - 0.9],
    "method: linear": [1.0, 2.0, 3.0, 4.0],
    "method: anneal": [(1 - math.sqrt(i / 4)) - (1 - math.sqrt((i + 1) / 4)) for i in range(4)],
    "method: anneal, curve: cosine": [
        (1 + math.cos(math.pi * i / 4)) / 2 - (1 + math.cos(math.pi * (i + 1) / 4)) / 2 for i in range(4)
    ],
    "method: weighted, weights: [0.7, -0.2, 1e-3, 3]": [0.7, -0.2, 1e-3, 3.0],
}
SHARING = ["method: ema, decay: 0.37", *(f"method: weighted, weights: [1e5, -1e5, {last}]" for last in (0.3, -0.3))]


@pytest.fixture(params=["kernel", "torch on the CPU", "cuda"])
def average(request, project, monkeypatch):
    """Averages state dicts on one back end, and returns what safetensors loads."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if request.param == "torch on the CPU":
        monkeypatch.setattr(kernels, "gpu", lambda device, run=TorchBackend("cpu"): run)  # noqa: B008
    device = "cuda" if request.param == "cuda" else "cpu"

    def run(states, keys="method: mean", *, fails=False):
        for step, state in enumerate(states):
            save_file(state, project.path(f"run/step-{step}.safetensors"))
        project.manifest(f"sources: {{run: run}}\naverages: {{a: {{from: run, device: {device}, {keys}}}}}")
        if fails:
            return project.failure()
        project.build()
        return load_file(project / "build/a.safetensors")

    return run


def formula(tensors, weights, dtype, *, normalize=True):
    total = weights[0] * tensors[0].double()
    for weight, tensor in zip(weights[1:], tensors[1:], strict=True):
        total = total + weight * tensor.double()
    total = total / torch.tensor(math.fsum(weights) if normalize else 1.0, dtype=torch.float64)
    return total if dtype == torch.float64 else total.float().to(dtype)


def same_bits(ours, expected):
    return ours.dtype == expected.dtype and torch.equal(*(t.flatten().view(torch.uint8) for t in (ours, expected)))


def random_states(count, dtype, sizes=(1, 7, 1001, 2 * BLOCK + 13)):
    """Values over many magnitudes, down to float16's subnormals."""
    torch.manual_seed(count)
    return [
        {f"w{size}": (torch.randn(size).double() * 10 ** (10 * torch.rand(size) - 8)).to(dtype) for size in sizes}
        for _ in range(count)
    ]


def check(result, states, weights, dtype, **options):
    assert result.keys() == states[-1].keys()
    for name, tensor in result.items():
        assert same_bits(tensor, formula([state[name] for state in states], weights, dtype, **options)), name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("keys", METHODS)
def test_each_method_gives_the_formula_bit_for_bit(average, keys, dtype):
    states = random_states(4, dtype)
    check(average(states, keys), states, METHODS[keys], dtype)


@pytest.mark.parametrize("count", [1, 8, 9, 17])
def test_the_number_of_inputs_changes_no_rounding(average, count):
    states = random_states(count, torch.float32, (5, BLOCK + 1))
    check(average(states, "method: linear"), states, [float(i + 1) for i in range(count)], torch.float32)


def test_one_thread_gives_the_same_bytes(average, monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 1)
    states = random_states(3, torch.bfloat16)
    check(average(states), states, [1.0] * 3, torch.bfloat16)


def test_task_arithmetic_is_not_divided(average):
    states = random_states(3, torch.float32)
    result = average(states, "method: weighted, weights: [1, 0.5, -0.5], normalize: false")
    check(result, states, [1.0, 0.5, -0.5], torch.float32, normalize=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtype_rounds_once_from_float64(average, dtype):
    states = random_states(3, torch.float32)
    check(average(states, f"dtype: {str(dtype).removeprefix('torch.')}"), states, [1.0] * 3, dtype)


def test_mixed_types_are_combined_in_float64_and_take_the_newest_type(average):
    states = [random_states(1, torch.float16)[0], random_states(2, torch.bfloat16)[0]]
    check(average(states), states, [1.0, 1.0], torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_ties_go_to_even_for_every_pair_of_neighbours(average, dtype):
    top = torch.tensor(torch.finfo(dtype).max, dtype=dtype).view(torch.int16).item()
    low = torch.arange(top, dtype=torch.int16)
    states = [{"w": torch.cat([bits.view(dtype), -bits.view(dtype)])} for bits in (low, low + 1)]
    check(average(states), states, [1.0, 1.0], dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("keys", SHARING)
def test_what_all_inputs_share_keeps_its_bits(average, keys, dtype):
    shared = random_states(1, dtype)[0] | {"mask": torch.tensor([-math.inf, -0.0, 0.0, math.nan], dtype=dtype)}
    shared["zeros"] = torch.tensor([-0.0, 0.0], dtype=dtype)
    result = average([shared] * 3, f"{keys}, nonfinite: allow")
    assert all(same_bits(result[name], tensor) for name, tensor in shared.items())


def test_integers_come_from_the_newest(average):
    states = [{"w": torch.ones(2), "position_ids": torch.arange(77), "seen": torch.tensor(i)} for i in (3, 8)]
    result = average(states, "method: weighted, weights: [0.7, 0.3]")
    assert same_bits(result["position_ids"], torch.arange(77))
    assert same_bits(result["seen"], torch.tensor(8))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nonfinite_value_names_its_file_and_tensor(average, bad):
    states = random_states(3, torch.float32, (BLOCK + 9,))
    states[1][f"w{BLOCK + 9}"][-1] = bad
    assert f"run/step-1.safetensors: 'w{BLOCK + 9}' holds a NaN or an infinity" in average(states, fails=True)
    result = average(states, "nonfinite: allow")[f"w{BLOCK + 9}"]
    assert same_bits(result[-1], torch.tensor(bad))
    assert result[:-1].isfinite().all()


def test_a_cast_that_overflows_is_refused(average):
    assert "'w' overflows float16" in average([{"w": torch.tensor([7e4])}] * 2, "dtype: float16", fails=True)


def test_a_variance_may_not_turn_negative(average):
    states = [{"bn.running_var": torch.tensor([value]), "w": torch.ones(1)} for value in (3.0, 1.0)]
    keys = "method: weighted, weights: [-1, 2]"
    assert "'bn.running_var' negative" in average(states, keys, fails=True)
    assert average(states, f"{keys}, copy: [running_]")["bn.running_var"].item() == 1.0


def test_quantised_weights_must_be_equal(average):
    states = [{"q": torch.tensor([value]).to(torch.float8_e4m3fn), "w": torch.ones(1)} for value in (1.0, 1.0, 2.0)]
    assert average(states[:2])["q"].float().item() == 1.0
    assert "'q' is quantised" in average(states, fails=True)


def test_a_missing_device_is_an_error_and_no_part_of_the_recipe(project):
    save_file({"w": torch.ones(2)}, project / "one.safetensors")
    project.manifest("sources: {run: one.safetensors}\naverages: {a: {from: run}}")
    assert "device 'cuda:99': PyTorch sees" in project.failure("--device", "cuda:99")
    assert project.states("--device", "auto") == {"a": "built"}
    assert project.states("--device", "cuda:99") == {"a": "fresh"}


def test_a_missing_device_fails_no_other_target_that_reads_the_same_inputs(project):
    save_file({"w": torch.ones(2)}, project / "one.safetensors")
    targets = "a: {from: run}, b: {from: run, device: 'cuda:99'}, c: {from: run, dtype: float16}"
    project.manifest(f"sources: {{run: one.safetensors}}\naverages: {{{targets}}}")
    assert "device 'cuda:99': PyTorch sees" in project.failure("-k")
    assert project.states("a", "c") == {"a": "fresh", "c": "fresh"}
