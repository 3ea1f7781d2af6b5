"""A NaN in a weight fails the target, however the weight gets to the output."""

import math
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from ckptbuild.tensors import nans
from ckptbuild.tensors.tensor import BLOCK

TARGETS = [
    "averages: {a: {from: run, %s}}",
    "averages: {a: {from: run, last: 1, %s}}",
    "averages: {a: {from: run, running: true, %s}}",
    "averages: {a: {from: run, dtype: float16, %s}}",
    "averages: {a: {from: run, copy: bad, %s}}",
    "averages: {a: {from: run, copy: bad, dtype: bfloat16, %s}}",
    "exports: {a: {from: run, %s}}",
    "exports: {a: {from: run, dtype: bfloat16, %s}}",
]


def build(project, target, checkpoint, keys="", output="a.safetensors"):
    for step in (1, 2):
        torch.save(checkpoint, project.path(f"run/step-{step}.pt"))
    project.manifest("sources: {run: run}\n" + target % f"output: {output}, {keys}")


@pytest.mark.parametrize("target", TARGETS)
def test_a_nan_that_every_input_has_is_an_error(project, target):
    state = {"good": torch.ones(3), "bad": torch.tensor([1.0, math.nan])}
    build(project, target, state)
    assert "run/step-2.pt: 'bad' holds a NaN" in project.failure()
    assert not (project / "a.safetensors").exists()
    build(project, target, state, "nonfinite: allow")
    project.build()
    assert load_file(project / "a.safetensors")["bad"].isnan().tolist() == [False, True]


@pytest.mark.parametrize("target", TARGETS)
def test_a_mask_and_nans_outside_the_weights_pass(project, target):
    model = {"good": torch.ones(3), "bad": torch.tensor([-math.inf, math.inf, 0.0])}
    optimizer = {"state": {0: {"exp_avg": torch.full((3,), math.nan)}}, "param_groups": [{"params": [0]}]}
    checkpoint = {"model": model, "optimizer": optimizer, "best": torch.tensor(math.nan)}
    build(project, target, checkpoint, f"optimizer: {'average' if 'averages' in target else 'keep'}", "a.pt")
    project.build()
    result = torch.load(project / "a.pt")
    assert result.get("model", result)["bad"].tolist() == model["bad"].tolist()


@pytest.mark.parametrize("worth_compiling", [0, 1 << 26])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_copy_tells_the_nans_of_each_type_from_their_neighbours(project, monkeypatch, dtype, worth_compiling):
    monkeypatch.setattr(nans, "_WORTH_COMPILING", worth_compiling)
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    for infinity in (math.inf, -math.inf):
        for distance in (-1, 0, 1):
            weight = torch.zeros(BLOCK + 3, dtype=dtype)
            weight[-2] = infinity
            weight.view(integer)[-2] += distance
            build(project, "exports: {a: {from: run, %s}}", {"w": weight})
            project.build(code=int(weight.isnan().any()))


def test_checked_weights_stay_tied(project):
    weight = torch.arange(6.0).view(2, 3)
    build(project, "exports: {a: {from: run, %s}}", {"a": weight, "b": weight, "c": weight.T}, output="a.pt")
    project.build()
    assert zipfile.ZipFile(project / "a.pt").testzip() is None
    result = torch.load(project / "a.pt")
    assert len({tensor.data_ptr() for tensor in result.values()}) == 1
    assert torch.equal(result["c"], weight.T)


def test_a_nan_is_refused_before_a_framework_converts_it(project):
    import tensorflow as tf

    tf.train.Checkpoint(model=tf.train.Checkpoint(w=tf.Variable([math.nan]))).save(project / "run/ckpt")
    project.write("model.py", "def create(): ...")
    project.manifest("sources: {run: run}\nexports: {a: {from: run, format: saved_model, model: 'model.py:create'}}")
    assert "holds a NaN" in project.failure()
