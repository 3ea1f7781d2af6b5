"""Exports to ONNX, judged by onnxruntime."""

import json
import os
import runpy
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file

RESNET = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)

        def forward(self, x):
            return torch.relu(x + self.norm(self.conv(x)))

    def build():
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(4, 5)
        return nn.Sequential(nn.Conv2d(3, 4, 3), Block(), Block(), *head), (torch.zeros(1, 3, 8, 8),)
"""
LINEAR = """
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.Linear(32, 32, bias=False), torch.nn.Linear(32, 32, bias=False)
            self.b.weight = self.a.weight

        def forward(self, x):
            return {result}

    def build():
        return Net(), (torch.zeros(2, 32),)
"""
WEIGHT = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))


def predict(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return dict(zip((slot.name for slot in session.get_outputs()), session.run(None, feed), strict=True))


def declare(project, keys="", result="self.b(self.a(x))", weights=None):
    project.write("net.py", LINEAR.format(result=result))
    save_file(weights or {"a.weight": WEIGHT}, project / "in.safetensors")
    project.manifest(f"exports: {{net: {{from: ./in.safetensors, format: onnx, model: 'net.py:build'{keys}}}}}")


def test_the_average_of_a_resnet_runs_in_onnxruntime_and_an_edit_rebuilds_only_the_export(project):
    project.write("net.py", RESNET)
    torch.manual_seed(0)
    model, _ = runpy.run_path(project / "net.py")["build"]()
    optimizer, states = torch.optim.SGD(model.parameters(), 0.1), []
    for step in (1, 2, 3):
        model(torch.randn(4, 3, 8, 8)).square().mean().backward()
        optimizer.step()
        states.append({name: value.clone() for name, value in model.state_dict().items()})
        wrapped = {f"module.{name}": value for name, value in states[-1].items()}
        torch.save({"model": wrapped, "optimizer": optimizer.state_dict()}, project.path(f"run/step-{step}.pt"))
    project.manifest("""
        sources: {run: run}
        averages: {mean: {from: run}}
        exports: {net: {from: mean, format: onnx, model: 'net.py:build', dynamic_batch: true, opset: 19}}
    """)
    printed = project.run("build").out
    model.load_state_dict({name: sum(state[name] for state in states) / 3 for name in states[0]})
    images, path = torch.randn(7, 3, 8, 8), project / "build/net.onnx"
    np.testing.assert_allclose(predict(path, images)["output"], model.eval()(images).detach(), atol=1e-5)
    assert [opset.version for opset in onnx.load(path).opset_import] == [19]
    assert os.fsencode(project.root) not in (before := path.read_bytes())

    difference = project.build()["net"]["details"]["prediction_error"]
    assert 0 <= difference < 1e-5
    project.run("report", "-o", "report.html")
    for text in (printed, (project / "report.html").read_text()):
        assert f"largest difference {difference:.2g}" in text

    project.write("net.py", f"\n    # The same model.{RESNET}")
    assert project.states() == {"mean": "fresh", "net": "built"}
    assert path.read_bytes() == before

    lock = json.loads((project / "ckptbuild.lock").read_bytes())
    lock["targets"]["net"]["details"]["versions"]["torch"] = "2.0.0"
    (project / "ckptbuild.lock").write_text(json.dumps(lock))
    reasons = project.targets("status", code=None)["net"]["reasons"]
    assert reasons == [f"torch is now {torch.__version__.partition('+')[0]}"]


def test_external_data_is_published_with_its_model_and_a_mismatch_leaves_both_as_they_were(project):
    declare(project, ", output: served", "{'hidden': self.a(x), 'logits': self.b(self.a(x))}")
    project.build()
    before = {file.name: file.read_bytes() for file in (project / "served").iterdir()}
    assert sorted(before) == ["model.onnx", "model.onnx.data"] and WEIGHT.nbytes <= len(before["model.onnx.data"])
    moved, x = shutil.copytree(project / "served", project.root.parent / "moved"), torch.randn(2, 32)
    np.testing.assert_allclose(predict(moved / "model.onnx", x)["logits"], x @ WEIGHT.T @ WEIGHT.T, atol=1e-3)

    # The two agree on the example, which is all zeros.
    declare(project, ", output: served", "self.a(x) * (1.05 if torch.compiler.is_exporting() else 1)")
    files = set(project.root.rglob("*"))
    assert "does not match the module: in onnxruntime 'output' is off by 5.00%" in project.failure()
    assert {file.name: file.read_bytes() for file in (project / "served").iterdir()} == before
    assert not [file for file in set(project.root.rglob("*")) - files if ".ckptbuild" not in file.parts]


def test_a_missing_runtime_is_said(project):
    project.write("python", f'#!/bin/sh\nPYTHONPATH="{project.root}/hide" exec "{sys.executable}" "$@"\n')
    project.write("hide/sitecustomize.py", "import sys; sys.modules['onnxruntime'] = None")
    (project / "python").chmod(0o755)
    declare(project, ", python: ./python, rename: {'^net.': ''}", weights={"net.a.weight": WEIGHT})
    built = project.build()["net"]
    assert "prediction_error" not in built["details"]
    assert "not checked: this needs onnxruntime" in built["notices"][0]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"c.weight": WEIGHT}, "it lacks the model's 'a.weight' and 1 more, and the model has no place for 'c.weight'"),
        ({"a.weight": WEIGHT, "b.weight": -WEIGHT}, "'a.weight' has other values once it is loaded"),
        ({"a.weight": WEIGHT * torch.nan}, "NaN"),
    ],
)
def test_weights_are_loaded_strictly(project, weights, message):
    declare(project, weights=weights)
    assert message in project.failure()
    assert not (project / "build/net.onnx").exists()


def test_a_model_that_fixes_its_batch_size_gets_no_dynamic_batch(project):
    declare(project, ", dynamic_batch: true", "self.a(x).view(64)")
    assert "dynamic_batch: the model refuses a batch of 1: net.py:11: RuntimeError" in project.failure()


def test_the_default_output_of_a_large_model_is_a_folder(project):
    header = json.dumps({"w": {"dtype": "F16", "shape": [1 << 29], "data_offsets": [0, 1 << 30]}}).encode()
    declare(project)
    (project / "in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(project / "in.safetensors", 8 + len(header) + (1 << 30))
    assert project.targets("status", code=None)["net"]["output"] == "build/net"


def test_the_trainers_ema_is_what_runs(project):
    declare(project)
    trained = {"a.weight": (weight := WEIGHT + 0.1), "b.weight": weight}
    torch.save({"model": trained, "ema": {"decay": 0.9, "shadow_params": [WEIGHT]}}, project / "in.pt")
    project.manifest("exports: {net: {from: ./in.pt, format: onnx, model: 'net.py:build', ema_weights: true}}")
    project.build()
    (found,) = predict(project / "build/net.onnx", x := torch.ones(2, 32)).values()
    np.testing.assert_allclose(found, x @ WEIGHT.T @ WEIGHT.T, rtol=1e-4, atol=1e-3)
