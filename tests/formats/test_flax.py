"""Flax's msgpack files, which Flax itself writes and loads."""

import json

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import optax
import pytest
from flax import linen, serialization
from flax.training import train_state
from safetensors.numpy import load_file

from ckptbuild import limits
from ckptbuild.formats import flax


def save(project, name, tree):
    project.path(name).write_bytes(serialization.msgpack_serialize(tree, in_place=True))


def load(path):
    return serialization.msgpack_restore(path.read_bytes())


def mean(*arrays):
    return (sum(np.asarray(array, np.float64) for array in arrays) / len(arrays)).astype(arrays[-1].dtype)


def assert_equal(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, np.asarray(b), strict=True), actual, expected)


def refusal(project, name):
    return project.run("export", name, "-o", "refused.npz", code=1).err


@pytest.fixture(scope="module")
def states():
    model, data = linen.Dense(3), jnp.ones((2, 4))
    params = model.init(jax.random.key(0), data)["params"]
    found = [train_state.TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(0.1))]
    for _ in range(3):
        grads = jax.grad(lambda params: jnp.square(model.apply({"params": params}, data)).sum())(found[-1].params)
        found.append(found[-1].apply_gradients(grads=grads))
    return [state.replace(step=state.step + 7) for state in found[1:]]


@pytest.fixture
def run(project, states):
    for state in states:
        project.path(f"run/checkpoint_{state.step}").write_bytes(serialization.to_bytes(state))


def test_an_average_loads_into_the_train_state(project, states, run):
    project.manifest("averages: {mean: {from: ./run, last: 2, optimizer: keep}}")
    project.build()
    record = json.loads((project / "ckptbuild.lock").read_text())["targets"]["mean"]
    assert [row["step"] for row in record["inputs"]] == [9, 10]
    state = serialization.from_bytes(states[0], (project / "build/mean.msgpack").read_bytes())
    assert_equal(state.params, jax.tree.map(mean, states[1].params, states[2].params))
    assert_equal(state.opt_state, states[2].opt_state)
    assert state.step == 10


def test_the_optimizer_is_dropped_whole_and_is_no_part_of_an_export(project, states, run):
    project.run("average", "run", "--optimizer", "drop", "-o", "mean.msgpack")
    assert list(load(project / "mean.msgpack")) == ["step", "params"]
    project.run("export", "run", "-o", "last.safetensors")
    assert_equal(load_file(project / "last.safetensors"), {f"params.{k}": v for k, v in states[2].params.items()})


def test_a_learnt_scalar_is_averaged_in_each_copy_of_the_parameters(project):
    for step in (1, 2):
        params = {"head": {"kernel": np.full((2, 2), step, "f4")}, "scale": np.array(step, "f4")}
        save(project, f"run/checkpoint_{step}", {"params": params, "ema": params, "scale": np.array(step, "f4")})
    project.run("average", "run", "-o", "mean.msgpack")
    tree = load(project / "mean.msgpack")
    assert (tree["params"]["scale"], tree["ema"]["scale"], tree["scale"]) == (1.5, 1.5, 2)


def test_an_optimizers_hyperparams_do_not_hide_a_learnt_scalar(project):
    for step in (1, 2):
        model = {"kernel": np.full((2, 2), step, "f4"), "scale": np.array(step, "f4")}
        state = optax.inject_hyperparams(optax.adam)(step / 4).init(model)
        project.path(f"run/checkpoint_{step}").write_bytes(serialization.to_bytes({"model": model, "opt": state}))
    project.run("average", "run", "-o", "mean.msgpack")
    tree = load(project / "mean.msgpack")
    assert (tree["model"]["scale"], tree["opt"]["hyperparams"]["learning_rate"]) == (1.5, 0.5)


def test_every_kind_of_value_is_written_as_flax_writes_it(project):
    def tree(value):
        edges = [sign * 2**bits + by for bits in (5, 7, 8, 15, 16, 31, 32, 62) for sign in (1, -1) for by in (-1, 0)]
        types = (np.float16, jnp.bfloat16, np.float32, np.float64, np.complex64)
        return {
            "notes": {"text": "é" * 400, "long": "a" * 70, "bytes": b"\0" * 300, "empty": {}, 7: [None, True, False]},
            "numbers": [*edges, 2**64 - 1, 0.1, 1j, np.float32(0.5), np.int64(3)],
            "params": {str(size): np.full(size, value, kind) for kind in types for size in (0, 1, 70_000)}
            | {np.dtype(kind).name: np.full((2, 3), value, kind) for kind in types}
            | {"scalar": np.array(value, np.float32), "mask": np.ones(2, bool), "list": [np.full(1, value, "f2")]},
        }

    for step in (1, 3):
        save(project, f"run/step_{step}.msgpack", tree(step))
    project.run("average", "run", "-o", "mean.msgpack")
    assert (project / "mean.msgpack").read_bytes() == serialization.msgpack_serialize(tree(2), in_place=True)


@pytest.mark.parametrize("ours", [1000, 1 << 30])
def test_chunked_arrays(project, monkeypatch, ours):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 1000)
    monkeypatch.setattr(flax, "CHUNK_BYTES", ours)
    arrays = np.random.default_rng(0).random((2, 30, 31), np.float32) + 1
    for step, array in enumerate(arrays):
        save(project, f"run/checkpoint_{step}", {"table": array})
    project.run("average", "run", "-o", "mean.msgpack")
    assert_equal(load(project / "mean.msgpack"), {"table": mean(*arrays)})
    assert (b"chunked" in (project / "mean.msgpack").read_bytes()) == (ours == 1000)


def test_dtype(project, states, run):
    project.run("average", "run/checkpoint_8", "--dtype", "bfloat16", "-o", "half.msgpack")
    assert_equal(load(project / "half.msgpack")["params"], jax.tree.map(jnp.bfloat16, states[0].params))


def test_the_parts_of_a_step_are_averaged_apart(project):
    for step in (1, 3):
        for part, scale in (("generator", 1), ("critic", 10)):
            save(project, f"run/step_{step}/{part}.msgpack", {"kernel": np.full((2, 2), step * scale, "f4")})
    project.run("average", "run", "-o", "mean")
    assert [load(project / f"mean/{part}.msgpack")["kernel"][0, 0] for part in ("generator", "critic")] == [2, 20]


def test_only_flax_files_are_averaged_into_one(project):
    np.savez(project / "a.npz", w=np.ones(2))
    assert "only Flax files" in project.run("average", "a.npz", "-o", "mean.msgpack", code=1).err


@pytest.mark.parametrize("large", ["//GDAPlaceholder:w", "PLACEHOLDER://w", {"driver": "zarr", "kvstore": {}}])
def test_arrays_that_are_kept_elsewhere_are_refused(project, large):
    save(project, "checkpoint", {"bias": np.ones(2), "kernel": large})
    assert "'kernel' is kept in other files" in refusal(project, "checkpoint")


def test_one_shard_is_no_model(project):
    save(project, "flax_model-00001-of-00002.msgpack", {"bias": np.ones(2)})
    assert "one shard" in refusal(project, "flax_model-00001-of-00002.msgpack")


def test_damage(project):
    whole = serialization.to_bytes({"a": np.ones(20), "b": np.ones(20)})
    array = msgpack.unpackb(whole)["a"]
    deep = array
    for _ in range(limits.NESTING):
        deep = [deep]
    for data, fact in (
        (whole[:-1], "truncated"),
        (whole[: len(whole) // 2 + 1], "truncated"),
        (whole + b"\0", "after its end"),
        (whole.replace(b"\x91\x14", b"\x91\x13"), "does not match"),
        (whole.replace(b"\xa1b", b"\xa1a"), "repeated"),
        (msgpack.packb({"a.b": array, "a": {"b": array}}), "same dotted path"),
        (msgpack.packb({"a": array, "b": msgpack.ExtType(4, b"tuple")}), "number 4"),
        (msgpack.packb({"a": deep}), "past the limit"),
    ):
        (project / "model").write_bytes(data)
        assert fact in refusal(project, "model")
