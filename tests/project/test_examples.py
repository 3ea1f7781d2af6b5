"""Each example is trained and built, and its outputs go to the real consumer."""

import contextlib
import csv
import importlib.util
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch
from node import HAS_TFJS, NODE_PATH, load_in_node, predict_in_node
from safetensors.torch import load_file
from tensorflow_models import contents, mean, same

ROOT = Path(__file__).parents[2]


@pytest.fixture
def trained(project, monkeypatch):
    """Copy an example and run its `train.py`, in this process to spare an import. Gives the script's globals."""

    def train(name, before=None):
        made = shutil.ignore_patterns("runs", "build", ".ckptbuild", "ckptbuild.lock", "digits.npz", "__pycache__")
        shutil.copytree(ROOT / "examples" / name, project.root, ignore=made, dirs_exist_ok=True)
        monkeypatch.syspath_prepend(project.root)
        with contextlib.chdir(project.root):
            before and before()
            return runpy.run_path("train.py", run_name="__main__")

    yield train
    sys.modules.pop("model", None)


def build(project):
    targets = project.build()
    assert {target["state"] for target in targets.values()} == {"built"}
    assert set(project.states().values()) == {"fresh"}
    return targets


def restored(create_model, prefix):
    model = create_model()
    tf.train.Checkpoint(model=model).restore(str(prefix)).expect_partial()
    return model


def mean_weights(create_model, prefixes):
    return [mean(values) for values in zip(*(restored(create_model, p).get_weights() for p in prefixes), strict=True)]


def test_tf2_average(project, trained):
    script = trained("tf2-average")
    build(project)
    create, prefix = script["create_model"], tf.train.latest_checkpoint(project / "build/mean")
    wanted = mean_weights(create, [project / p for p in script["manager"].checkpoints])
    assert all(same(a, b) for a, b in zip(restored(create, prefix).get_weights(), wanted, strict=True))
    assert contents(prefix)["step/.ATTRIBUTES/VARIABLE_VALUE"] == 96


def test_torch_average(project, trained):
    model = trained("torch-average")["create_model"]()
    build(project)

    def load(name):
        return torch.load(project / name, weights_only=False)

    states = [load(f"runs/mlp_rings_{epoch}.pt")["model_state_dict"] for epoch in range(1, 13)]
    plain, exponential = load("build/mean.pt"), load("build/exponential.pt")
    assert (plain["epoch"], plain["args"].model) == (12, "mlp")
    assert not plain.get("optimizer_state_dict")
    model.load_state_dict(torch.load(project / "build/weights.pt"))
    assert same(model[0].weight.detach(), mean([state["0.weight"].numpy() for state in states[-4:]]))
    assert same(model[1].running_var, states[-1]["1.running_var"])
    average = states[0]["0.weight"]
    for state in states[1:]:
        average = 0.9 * average + 0.1 * state["0.weight"]
    torch.testing.assert_close(exponential["model_state_dict"]["0.weight"], average.half())
    assert len(project.build("--set", "n=99")["mean"]["inputs"]) == 12


def test_tfjs_weights(project, trained):
    trained("tfjs-weights")
    build(project)
    newest = contents(project / "runs/model.ckpt-60")
    full, decoder = load_in_node(project / "build/full"), load_in_node(project / "build/decoder")
    assert set(decoder) == {"decoder/kernel", "decoder/bias", "decoder/temperature"}
    assert set(full) == {*decoder, "encoder/kernel", "encoder/bias"}
    assert all(same(values, newest[name]) for name, values in full.items())
    for name, values in decoder.items():
        np.testing.assert_allclose(values, newest[name], atol=np.ptp(newest[name]) / 255 + 1e-6)


def test_tf1_slim(project, trained):
    build_graph = trained("tf1-slim")["build_graph"]
    build(project)
    newest = contents(project / "runs/model-60")
    with np.load(project / "build/params.npz") as params:
        assert set(params) == {"linear/W", "linear/b", "input/mean"}
        assert all(same(params[name], newest[name]) for name in params)
    assert set(np.load(project / "build/trainable.npy", allow_pickle=True).item()) == {"linear/W", "linear/b"}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, _, prediction = build_graph()
        tf.compat.v1.train.Saver().restore(session, tf.train.latest_checkpoint(project / "build/slim"))
        wanted = (np.eye(3) - newest["input/mean"]) @ newest["linear/W"] + newest["linear/b"]
        np.testing.assert_allclose(session.run(prediction, {x: np.eye(3)}), wanted, atol=1e-5)
    assert len(contents(project / "build/slim")) == 3


@pytest.mark.skipif(
    not (importlib.util.find_spec("tensorflowjs") and HAS_TFJS),
    reason="needs Node; then run scripts/setup-tfjs",
)
def test_gin_saved_model(project, trained, monkeypatch):
    monkeypatch.setenv("NODE_PATH", NODE_PATH)
    create = trained("gin-saved-model")["create_model"]
    assert build(project)["web"]["details"]["prediction_error"] < 1e-4
    model = create()
    model.set_weights(mean_weights(create, [project / f"runs/demo/train/ckpt-{number}" for number in (3, 4, 5)]))
    points = np.random.default_rng(0).uniform(-1, 1, (5, 2)).astype("f")
    loaded = tf.saved_model.load(project / "build/saved")
    np.testing.assert_allclose(loaded.serve(points), model(points), atol=1e-6)
    np.testing.assert_allclose(predict_in_node(project / "build/web", points), model(points), atol=1e-5)

    project.write("configs/model.gin", (project / "configs/model.gin").read_text().replace("tanh", "relu"))
    states = {name: target["state"] for name, target in project.targets("status").items()}
    assert states == {"last3": "fresh", "saved": "stale", "web": "stale"}


def test_digits(project, trained, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    sleep, saved = time.sleep, {}

    def watch():
        runpy.run_path("data.py")
        watcher = stack.enter_context(project.spawn("watch", "-q"))
        stack.callback(watcher.terminate)

    def is_scored(step):
        lock = project / "ckptbuild.lock"
        return (
            lock.exists()
            and all(
                f'"{name}"' in lock.read_text()
                for name in [f"runs/step-{step}.safetensors", *[f"mean3@{step}"] * (step >= 300)]
            )
            and project.run("status", "--check", code=None).code == 0
        )

    def wait_for_the_scores(seconds):
        """In place of the trainer's pause, so that a slow machine loses no checkpoint."""
        step = 100 * (len(saved) + 1)
        saved[step] = load_file(project / f"runs/step-{step}.safetensors")
        deadline = time.monotonic() + 120
        while not (step < 300 or is_scored(step)):
            assert time.monotonic() < deadline
            sleep(0.1)

    with contextlib.ExitStack() as stack, monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda s: wait_for_the_scores(s) if s == 2 else sleep(s))
        trained("digits", watch)
    assert set(project.states().values()) == {"fresh"} and len(list(project.root.glob("runs/*"))) == 3
    rows = list(csv.DictReader((project / "build/val.csv").read_text().splitlines()))
    wanted = [f"runs/step-{step}.safetensors" for step in saved] + [f"mean3@{step}" for step in list(saved)[2:]]
    assert sorted(row["candidate"] for row in rows) == sorted(wanted) and len(saved) == 20
    best = min(rows, key=lambda row: float(row["loss"]))
    taken = [int(best["step"]) - back for back in ((200, 100, 0) if "@" in best["candidate"] else (0,))]
    for name, values in load_file(project / "build/ship.safetensors").items():
        assert same(values.numpy(), mean([saved[step][name].numpy() for step in taken]))
    command = [sys.executable, "evaluate.py", "build/ship.safetensors", "test"]
    assert json.loads(subprocess.check_output(command, cwd=project.root))["accuracy"] > 0.9


def test_merge(project, trained, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    trained("merge")
    scores = build(project)["val"]["scores"]
    best = min(scores, key=lambda row: row["loss"])

    def evaluated(path, split):
        return json.loads(subprocess.check_output([sys.executable, "evaluate.py", path, split], cwd=project.root))

    assert len(scores) == 9 and evaluated("build/ship.safetensors", "validation")["loss"] == best["loss"]
    assert {path.stem for path in project.root.glob("build/*.safetensors")} == {"ship", best["candidate"]}
    held_out = evaluated("build/ship.safetensors", "test")
    for task, other in (("mirrored", "inverted"), ("inverted", "mirrored")):
        assert held_out[task] > 0.8 and evaluated(f"runs/{other}.safetensors", "test")[task] < 0.5


def test_the_manifests_in_the_manual_are_valid(project):
    manifests = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/scripts.md").read_text(), re.DOTALL)
    assert manifests
    for text in manifests:
        project.manifest(text)
        assert "never built" in project.run("status", "--lock-only", "--json").out


def test_batchnorm_statistics_are_those_of_the_averaged_weights(project, trained, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    script = trained("batchnorm")
    build(project)
    model, averaged = script["create_model"](), torch.load(project / "build/swa.pt")
    model.load_state_dict(load_file(project / "build/weights.safetensors"))
    assert all(torch.equal(value, averaged[name]) for name, value in model.named_parameters())
    batches = model[0](script["data"]).detach().reshape(8, 32, -1)
    torch.testing.assert_close(model[1].running_mean, batches.mean((0, 1)))
    torch.testing.assert_close(model[1].running_var, batches.var(1).mean(0))
    assert not torch.allclose(model[1].running_var, averaged["1.running_var"], rtol=0.01)

    project.write("model.py", (project / "model.py").read_text() + "# edited\n")
    assert project.states() == {"swa": "fresh", "calibrated": "built", "weights": "fresh"}
