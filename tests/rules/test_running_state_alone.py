"""With no checkpoint, output, lock or ledger left, a `.state` gives the model back byte for byte."""

import shutil

import numpy as np
import pytest
from faults import content

pytestmark = pytest.mark.filterwarnings("ignore")


def save_torch(project, step):
    import torch

    torch.manual_seed(step)
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 5))
    model[2].weight = model[0].weight
    adam = torch.optim.Adam(model.parameters())
    model(torch.arange(5)).square().sum().backward()
    adam.step()
    saved = {"model": model.state_dict(), "optimizer": adam.state_dict(), "step": step}
    torch.save(saved, project.path(f"run/step-{step}.pt"))


def save_folder(project, step):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(step)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    model.to(torch.bfloat16).save_pretrained(project / f"run/checkpoint-{step}", max_shard_size="1KB")


def save_tensorflow(project, step):
    import tensorflow as tf

    weights = tf.Variable(np.random.default_rng(step).random((3, 2), "float32"))
    tf.train.Checkpoint(w=weights, step=tf.Variable(step)).write(str(project.path(f"run/ckpt-{step}")))


def save_npz(project, step):
    np.savez(project.path(f"run/step-{step}.npz"), w=np.random.default_rng(step).random((3, 2)), seen=np.int64(step))


def save_keras(project, step, suffix=".keras"):
    import keras

    keras.utils.set_random_seed(step)
    model = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(2, name="head")], name="net")
    (model.save if suffix == ".keras" else model.save_weights)(project.path(f"run/step-{step}{suffix}"))


KINDS = {
    "torch": (save_torch, ".pt"),
    "huggingface": (save_folder, ""),
    "tensorflow": (save_tensorflow, ""),
    "npz": (save_npz, ".npz"),
    "keras": (save_keras, ".keras"),
    "keras weights": (lambda project, step: save_keras(project, step, ".weights.h5"), ".weights.h5"),
}


@pytest.mark.parametrize("method", ["mean", "ema"])
@pytest.mark.parametrize("kind", KINDS)
def test_by_a_build_and_by_an_export(project, kind, method):
    save, suffix = KINDS[kind]
    output = f"build/a{suffix}"
    project.manifest(f"sources: {{run: run}}\naverages: {{a: {{from: run, running: true, method: {method}}}}}")
    for step in (1, 2, 3):
        save(project, step)
        project.run()
        shutil.rmtree(project / "run")
    (project / output).rename(project / f"original{suffix}")
    (project / "ckptbuild.lock").unlink()
    shutil.rmtree(project / ".ckptbuild")

    project.run("export", f"{output}.state", "-o", "from_sum.safetensors")
    project.run("export", f"original{suffix}", "-o", "from_original.safetensors")
    assert content(project / "from_sum.safetensors") == content(project / "from_original.safetensors")

    assert [project.states()["a"] for _ in range(2)] == ["built", "fresh"]
    assert content(project / output) == content(project / f"original{suffix}")
