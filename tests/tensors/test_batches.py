"""A GPU is given many blocks at once. PyTorch's CPU device stands in for one."""

import threading

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from ckptbuild.tensors import batches, kernels
from ckptbuild.tensors.kernels.pytorch import TorchBackend

METHODS = {
    "mean": "from: run",
    "ema": "from: run, method: ema, decay: 0.9",
    "slerp": "from: [./run/step-1.safetensors, ./run/step-2.safetensors], method: slerp, t: 0.3",
    **{
        method: f"from: run, base: ./base.safetensors, method: {method}{keys}"
        for method, keys in [("task_arithmetic", ""), ("model_stock", ""), ("ties", ", density: 0.3")]
    },
    "dare_ties": "from: run, base: ./base.safetensors, method: dare_ties, density: 0.3",
}


class Counting(TorchBackend, TorchDispatchMode):
    """Counts PyTorch's calls in each batch."""

    def __init__(self):
        TorchBackend.__init__(self, "cpu")
        TorchDispatchMode.__init__(self)
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[-1] += 1
        return function(*args, **kwargs or {})

    def run(self, *args):
        self.calls.append(0)
        with self:
            return super().run(*args)


@pytest.fixture
def gpu(project, monkeypatch):
    torch.manual_seed(0)
    sizes = {"large": 700_001, "mask": 50, **{f"small{index}": 1000 + index for index in range(40)}}
    base = {name: torch.randn(size) for name, size in sizes.items()}
    for name in ("base", "run/step-1", "run/step-2", "run/step-3"):
        state = {key: (value + 0.05 * torch.randn_like(value)).bfloat16() for key, value in base.items()}
        state["mask"][::2] = -torch.inf
        save_file(state, project.path(f"{name}.safetensors"))
    backend = Counting()
    monkeypatch.setattr(kernels, "gpu", lambda device: backend if device == "cuda" else None)
    return backend


def built(project, keys):
    """Both targets read the same checkpoints, so they are built together."""
    project.manifest(f"sources: {{run: run}}\naverages: {{cpu: {{{keys}}}, gpu: {{{keys}, device: cuda}}}}")
    project.build()
    return [(project / f"build/{name}.safetensors").read_bytes() for name in ("cpu", "gpu")]


@pytest.mark.parametrize("elements", [300_000, batches.ELEMENTS])
@pytest.mark.parametrize("method", METHODS)
def test_batches_of_any_size_give_the_bytes_of_the_cpu(project, gpu, monkeypatch, method, elements):
    monkeypatch.setattr(batches, "ELEMENTS", elements)
    on_cpu, on_gpu = built(project, METHODS[method])
    assert on_cpu == on_gpu
    assert gpu.calls


@pytest.mark.parametrize(("method", "reads"), [("mean", 3), ("ema", 3), ("task_arithmetic", 4), ("ties", 12)])
def test_a_full_batch_takes_under_500_calls_for_each_gigabyte(project, gpu, method, reads):
    """TIES reads its four inputs three times."""
    built(project, METHODS[method])
    (calls,) = gpu.calls
    assert calls / (reads * 2 * batches.ELEMENTS / 1e9) < 500


def test_a_full_device_is_an_error_that_leaves_no_output_and_no_thread(project, gpu, monkeypatch):
    def dispatch(self, function, types, args=(), kwargs=None):
        if len(self.calls) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 128.00 MiB.")
        return function(*args, **kwargs or {})

    monkeypatch.setattr(Counting, "__torch_dispatch__", dispatch)
    monkeypatch.setattr(batches, "ELEMENTS", 100_000)
    project.manifest("sources: {run: run}\naverages: {a: {from: run, device: cuda}}")
    before = set(threading.enumerate())
    assert "CUDA out of memory; use 'device: cpu'" in project.failure()
    assert not (project / "build/a.safetensors").exists()
    assert not [thread for thread in set(threading.enumerate()) - before if "Pool" in thread.name]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("method", METHODS)
def test_many_batches_on_a_card_give_the_bytes_of_the_cpu(project, gpu, monkeypatch, method):
    monkeypatch.setattr(kernels, "gpu", lambda device: TorchBackend(device) if device == "cuda" else None)
    monkeypatch.setattr(batches, "ELEMENTS", 100_000)
    on_cpu, on_cuda = built(project, METHODS[method])
    assert on_cpu == on_cuda
