"""The bytes of a fold are those of its formula in NumPy, however the work is divided."""

import json

import distributed
import numpy as np
import pytest
import torch
from object_store import contents
from safetensors.torch import load_file, save_file

import ckptbuild
from ckptbuild.adapters import kernel

SCALE = 0.7 / 5


def write(project, shape, dtype, factors=torch.float32, name="adapter", seed=0, transposed=False, dora=False):
    """Gives the exact fold, in float64."""
    weight = torch.randn(shape, generator=torch.manual_seed(0)).to(dtype)
    save_file({"layer.weight": weight}, project.path("base/model.safetensors"))
    project.write("base/config.json", "{}")
    outputs, inputs = shape[::-1] if transposed else shape
    torch.manual_seed(seed + 1)
    a, b = torch.randn(5, inputs, dtype=factors), torch.randn(outputs, 5, dtype=factors)
    parts = {"lora_A.weight": a, "lora_B.weight": b} | ({"lora_magnitude_vector": torch.rand(outputs)} if dora else {})
    save_file(
        {f"base_model.model.layer.{k}": v for k, v in parts.items()}, project.path(f"{name}/adapter_model.safetensors")
    )
    config = {"peft_type": "LORA", "r": 5, "lora_alpha": 0.7, "use_dora": dora}
    project.write(f"{name}/adapter_config.json", json.dumps(config))
    total = sum(np.outer(b[:, k].double().numpy(), a[k].double().numpy()) for k in range(5))
    exact = weight.double() + torch.from_numpy(SCALE * (total.T if transposed else total))
    if dora:
        axis = int(not transposed)
        exact *= parts["lora_magnitude_vector"].double().unsqueeze(axis) / exact.norm(dim=axis, keepdim=True)
    return exact


def folded(project):
    ckptbuild.export(project / "adapter", project / "out.safetensors", base=project / "base")
    return load_file(project / "out.safetensors")["layer.weight"]


@pytest.mark.parametrize("tile", [(4, 32), (4, 8)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "factors"),
    [
        ((701, 811), torch.bfloat16, torch.float32),
        ((3, 300_001), torch.float16, torch.bfloat16),
        ((90_001, 7), torch.float32, torch.float16),
        ((33, 65), torch.float64, torch.float32),
        ((33, 65), torch.float64, torch.float64),
        ((1, 2), torch.float32, torch.float32),
    ],
)
def test_a_fold_is_its_formula(project, monkeypatch, shape, dtype, factors, transposed, tile):
    monkeypatch.setattr(kernel, "_tile", lambda: tile)
    exact = write(project, shape, dtype, factors, transposed=transposed)
    assert torch.equal(folded(project), exact if dtype == torch.float64 else exact.float().to(dtype))


@pytest.mark.parametrize("transposed", [False, True])
def test_dora_over_several_blocks(project, transposed):
    exact = write(project, (701, 811), torch.float64, transposed=transposed, dora=True)
    torch.testing.assert_close(folded(project), exact, rtol=1e-13, atol=0)


def test_a_merge_rounds_only_once(project):
    one, two = (write(project, (701, 811), torch.bfloat16, name=f"a{seed}", seed=seed) for seed in (1, 2))
    project.run("average", "a1", "a2", "--base", "base", "-o", "mix")
    assert torch.equal(
        load_file(project / "mix/model.safetensors")["layer.weight"], ((one + two) / 2).float().bfloat16()
    )


def test_an_overflow_is_refused(project):
    write(project, (40, 50), torch.float16)
    project.write("adapter/adapter_config.json", json.dumps({"peft_type": "LORA", "r": 5, "lora_alpha": 1e6}))
    error = project.run("export", "adapter", "--base", "base", "-o", "out.safetensors", code=1).err
    assert "'layer.weight' holds a NaN or overflows float16" in error


@pytest.mark.slow
def test_a_cluster_gives_the_same_bytes(project):
    write(project, (701, 811), torch.bfloat16)
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    project.manifest("exports: {out: {from: adapter/, base: base/, format: safetensors, output: out}}")
    here, expected = project.build()["out"], contents(project / "out")
    project.run("clean")
    with distributed.LocalCluster(**options) as cluster:
        there = project.build("--scheduler", cluster.scheduler_address)["out"]
    assert there["state"] == "built" and there["notices"] == here["notices"] and contents(project / "out") == expected
