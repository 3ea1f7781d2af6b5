"""Inputs of different runs must share an origin. The models here are really trained."""

import copy
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from ckptbuild.storage.local import LocalFile
from ckptbuild.tensors import origins


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 128), nn.LayerNorm(128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), head())


def head():
    return nn.Linear(128, 128)


def trained(model, order, part=slice(None)):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(order)
    teacher = torch.randn(32, 128, generator=torch.Generator().manual_seed(0))
    adam = torch.optim.Adam(model[part].parameters(), 3e-3)
    for _ in range(60):
        inputs = torch.randn(32, 32, generator=generator)
        adam.zero_grad()
        nn.functional.cross_entropy(model(inputs), (inputs @ teacher).argmax(1)).backward()
        adam.step()
    return model


@pytest.fixture(scope="module")
def models():
    return {"first": trained(network(1), 1), "reordered": trained(network(1), 2), "other": trained(network(2), 1)}


def with_new_head(model, seed):
    torch.manual_seed(seed)
    return nn.Sequential(*copy.deepcopy(model)[:-1], head())


def transposed(state):
    return {name: tensor.t().contiguous().t() for name, tensor in state.items()}


WRITERS = {
    "safetensors": save_file,
    "pt": lambda state, path: torch.save({"model": state, "step": 5}, path),
    "pth": lambda state, path: torch.save(transposed(state), path),
    "npz": lambda state, path: np.savez_compressed(path, **{name: t.numpy() for name, t in state.items()}),
}


def save_keras(state, path):
    import keras

    model = keras.Sequential([keras.Input((32,)), *(keras.layers.Dense(128, use_bias=False) for _ in range(3))])
    model.set_weights([state[f"{layer}.weight"].numpy().T for layer in (0, 3, 5)])
    model.save(path)


def save_tensorflow(state, path):
    import tensorflow as tf

    variables = [tf.Variable(tensor.numpy()) for tensor in state.values()]
    tf.train.Checkpoint(model=variables).write(str(path))


def save_orbax(state, path):
    import orbax.checkpoint as ocp

    tree = {"params": {name.replace(".", "_"): tensor.numpy() for name, tensor in state.items()}}
    ocp.PyTreeCheckpointer().save(path, tree, force=True)


WRITERS |= {"keras": save_keras, "tf": save_tensorflow, "orbax": save_orbax}


def average(project, states, *keys, suffix="safetensors", code=0):
    paths = [project.path(f"{name}/final.{suffix}") for name in "abc"[: len(states)]]
    for state, path in zip(states, paths, strict=True):
        WRITERS[suffix](state if isinstance(state, dict) else state.state_dict(), path)
    return project.run("average", *paths, *keys, "-o", "soup.safetensors", code=code).err


@pytest.mark.parametrize("suffix", WRITERS)
def test_other_initial_weights_are_refused_and_another_data_order_is_not(project, models, suffix):
    first, reordered, other = models.values()
    refusal = average(project, [first, other, reordered], suffix=suffix, code=1)
    assert f"b/final.{suffix}: it is unrelated to" in refusal and "'unrelated: allow'" in refusal
    average(project, [first, other, reordered], "--unrelated", "allow", suffix=suffix)
    average(project, [first, reordered], suffix=suffix)


@pytest.mark.parametrize("part", [slice(None), slice(3, None), slice(-1, None)], ids=["all", "top", "head"])
def test_fine_tunes_of_one_base_with_new_heads_pass(project, models, part):
    average(project, [trained(with_new_head(models["first"], seed), seed, part) for seed in (5, 6)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_all_models_share_is_no_sign_of_one_origin(project, models, dtype):
    torch.manual_seed(0)
    shared = {f"frozen.{layer}.weight": torch.randn(128, 128) for layer in range(40)}
    shared["positions"] = torch.outer(torch.arange(256.0), 0.9 ** torch.arange(128.0)).sin()
    shared["mask"] = torch.full((200, 200), -torch.inf).triu(1)
    shared |= {f"zero.{layer}": torch.zeros(200, 200) for layer in range(5)}

    def state(name, dtype):
        norms = {f"norm.{layer}": 1 + torch.linspace(0, 1, 20000).view(1, -1, 1) * len(name) for layer in range(9)}
        return {key: tensor.to(dtype) for key, tensor in (models[name].state_dict() | shared | norms).items()}

    assert "unrelated" in average(project, [state("first", dtype), state("other", torch.float32)], code=1)
    average(project, [state("first", dtype), state("reordered", torch.float32)])


def test_too_few_values_prove_nothing(project):
    torch.manual_seed(0)
    average(project, [{"w": torch.randn(127, 129)} for _ in range(2)])
    assert "unrelated" in average(project, [{"w": torch.randn(128, 128)} for _ in range(2)], code=1)


def test_one_run_is_not_judged(project, models):
    for step, name in enumerate(("first", "other")):
        save_file(models[name].state_dict(), project.path(f"run/step-{step}.safetensors"))
    project.run("average", "run", "-o", "soup.safetensors")


def test_only_a_sample_is_read_before_a_refusal(project, monkeypatch):
    sizes, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *args: (sizes.append(len(args[1])), read_into(*args))[1])
    torch.manual_seed(0)
    states = [{f"{layer}.weight": torch.randn(400, 400) for layer in range(40)} for _ in range(2)]
    assert "unrelated" in average(project, states, code=1)
    assert 0 < sum(size for size in sizes if size > 10000) <= 2 * 16 * 4 * origins.SAMPLE


def test_configs_that_differ_in_more_than_versions_and_paths_are_a_notice(project):
    def said(change):
        config = {"model_type": "toy", "transformers_version": "4.0", "_name_or_path": "a", "rope": {"theta": 1e4}}
        for name, own in (("a", config), ("b", config | change)):
            save_file({"w": torch.ones(2)}, project.path(f"{name}/model.safetensors"))
            project.write(f"{name}/config.json", json.dumps(own))
        return project.run("average", "a", "b", "-o", "soup").err

    assert "differ" not in said({"transformers_version": "5.0", "_name_or_path": "b", "newer_key": None})
    assert "config.json differ in 'rope.theta'" in said({"rope": {"theta": 1e6}})
