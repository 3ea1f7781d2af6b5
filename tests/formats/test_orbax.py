"""An Orbax run's average is that of what Orbax restores, as a checkpoint that it restores or as a safetensors file."""

import json
import shutil
from compression import zstd

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from flax.traverse_util import flatten_dict
from safetensors.flax import load_file
from tiny import contents

from ckptbuild.formats.orbax import writer

LOSSES = {10: 0.4, 20: 0.1, 30: 0.2, 40: 0.3}


def bits(tensors):
    return {name: (array.dtype, array.shape, np.asarray(array).tobytes()) for name, array in tensors.items()}


def mean(trees):
    """The formula of an average, under dotted names."""

    def combine(*terms):
        total = sum(np.asarray(term).astype("float64") for term in terms)
        return (total / len(terms)).astype("float32").astype(terms[-1].dtype)

    return flatten_dict(jax.tree.map(combine, *trees), sep=".")


def restored(project, *steps):
    return [{"params": ocp.StandardCheckpointer().restore(project / f"run/{s}/default")["params"]} for s in steps]


def average(project, options=""):
    project.manifest(
        f"sources: {{run: run}}\naverages: {{mean: {{from: run, output: build/mean.safetensors, {options}}}}}"
    )
    assert project.build()["mean"]["output"] == "build/mean.safetensors"
    return load_file(project / "build/mean.safetensors")


def exported(project, path):
    project.run("export", path, "-o", "out.safetensors")
    return load_file(project / "out.safetensors")


def save(path, tree, chunk_bytes=None, **storage):
    options = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), tree)
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**storage)).save(path, ocp.args.PyTreeSave(tree, save_args=options))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    model, inputs = linen.Sequential([linen.Dense(3), linen.Dense(2)]), jax.random.normal(jax.random.key(0), (8, 4))
    params = model.init(jax.random.key(1), inputs)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(0.1))
    gradient = jax.jit(jax.grad(lambda params: (model.apply({"params": params}, inputs) ** 2).mean()))
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], best_mode="min")
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step, loss in LOSSES.items():
            state = state.apply_gradients(grads=gradient(state.params))
            manager.save(step, args=ocp.args.StandardSave(state), metrics={"loss": loss})
    return folder


@pytest.fixture
def run(project, trained):
    return shutil.copytree(trained, project / "run")


def test_a_managed_run_is_averaged(project, run):
    assert bits(average(project, "last: 3")) == bits(mean(restored(project, 20, 30, 40)))


def test_best_reads_the_metrics_that_the_manager_saved(project, run):
    result = average(project, "best: {count: 2, metric: loss, mode: min}")
    assert bits(result) == bits(mean(restored(project, 20, 30)))


def test_an_item_folder_is_a_checkpoint_too(project, run):
    assert bits(exported(project, "run/20/default")) == bits(mean(restored(project, 20)))


@pytest.mark.parametrize("sign", ["name", "commit"])
def test_an_unfinished_step_is_left_out(project, run, sign):
    newest = run / "40"
    if sign == "name":
        newest = newest.rename(run / "40.orbax-checkpoint-tmp")
    else:
        metadata = json.loads((newest / "_CHECKPOINT_METADATA").read_text())
        (newest / "_CHECKPOINT_METADATA").write_text(json.dumps({**metadata, "commit_timestamp_nsecs": None}))
    assert bits(average(project, "last: 2")) == bits(mean(restored(project, 20, 30)))
    assert "has not finished" in project.run("export", newest, "-o", "out.safetensors", code=1).err


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
@pytest.mark.parametrize("chunk_bytes", [None, 100_000])
def test_every_storage_is_read(project, use_ocdbt, use_zarr3, chunk_bytes):
    random = np.random.default_rng(0)
    trees = [
        {
            "wide": jnp.asarray(random.normal(size=(600, 500)), "float32"),
            "narrow": jnp.asarray(random.normal(size=(3, 400, 1000)), "bfloat16"),
            "blank": jnp.zeros((600, 500)),
            "block/0": {"half": jnp.asarray(random.normal(size=5), "bfloat16"), "zeros": jnp.zeros(3)},
            "temperature": jnp.float32(random.normal()),
        }
        for _ in range(2)
    ]
    for step, tree in enumerate(trees):
        save(project.path(f"run/{step}"), tree, chunk_bytes, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    assert bits(average(project, "unrelated: allow")) == bits(mean(trees))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(optax.linear_schedule(1, 0, 5)),
        optax.sgd(0.1, momentum=0.9),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.adagrad(0.1),
        optax.rmsprop(0.1, centered=True),
        optax.lion(0.1),
        optax.MultiSteps(optax.adam(0.1), 2),
        optax.inject_hyperparams(optax.adam)(0.1),
        optax.multi_transform({"all": optax.adam(0.1)}, {"mu": "all", "attention": "all"}),
    ],
)
def test_optimizers_are_told_by_structure(project, optimizer):
    params = {"mu": {"kernel": jnp.ones((2, 3))}, "attention": {"v": jnp.ones(2)}}
    weights = {"params": params, "ema_params": params, "batch_stats": {"mean": jnp.ones(2)}}
    rest = {"solver": optimizer.init(params), "step": 3, "best": jnp.float32(1), "rng": jax.random.key(0), "tag": "a"}
    save(project / "saved", {**weights, **rest})
    assert bits(exported(project, "saved")) == bits(mean([weights]))


def test_the_items_of_a_step_are_told_apart(project):
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.1, rngs=nnx.Rngs(1)))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    items = {"model": ocp.args.StandardSave(nnx.state(model)), "optimizer": ocp.args.StandardSave(nnx.state(optimizer))}
    with ocp.CheckpointManager(project / "run") as manager:
        manager.save(1, args=ocp.args.Composite(**items, config=ocp.args.JsonSave({"width": 3})))
    linear = model.layers[0]
    expected = {"model.layers.0.kernel.value": linear.kernel[...], "model.layers.0.bias.value": linear.bias[...]}
    assert bits(exported(project, "run")) == bits(expected)
    shutil.rmtree(project / "run/1/model")
    assert "model/_METADATA: this file is missing" in project.run("export", "run/1", "-o", "x.npz", code=1).err


def test_a_chunk_that_changes_rebuilds(project):
    for path, value in (("run/1", 1), ("run/2", 3), ("other", 7)):
        save(project.path(path), {"w": jnp.full(2, value, "float32")}, use_ocdbt=False)
    assert average(project)["w"].tolist() == [2, 2]
    (project / "run/1/w/0").write_bytes((project / "other/w/0").read_bytes())
    assert average(project)["w"].tolist() == [5, 5]


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:999])])
@pytest.mark.parametrize("count", [5000, 600_000])
def test_lost_data_is_an_error_and_never_zeros(project, use_ocdbt, harm, count):
    save(project / "saved", {"w": jax.random.normal(jax.random.key(0), (count,))}, use_ocdbt=use_ocdbt)
    harm(max((path for path in (project / "saved").rglob("*") if path.is_file()), key=lambda p: p.stat().st_size))
    error = project.run("export", "saved", "-o", "out.safetensors", code=1).err
    assert "saved: 'w' is incomplete or damaged" in error


@pytest.mark.parametrize("count", [599_999, 600_001])
def test_a_chunk_of_another_size_is_an_error(project, count):
    for name, size in (("saved", 600_000), ("other", count)):
        save(project / name, {"w": jnp.ones(size)}, use_ocdbt=False)
    shutil.copy(project / "other/w/0", project / "saved/w/0")
    assert "'w' is incomplete or damaged" in project.run("export", "saved", "-o", "out.safetensors", code=1).err


def test_a_chunk_may_have_several_frames_but_no_other_bytes(project):
    weights = np.random.default_rng(0).random(600_000, np.float32)
    save(project / "saved", {"w": jnp.asarray(weights)}, use_ocdbt=False)
    frames = b"".join(zstd.compress(part.tobytes()) for part in np.split(weights, [1, 400_000]))
    (project / "saved/w/0").write_bytes(frames)
    project.run("export", "saved", "-o", "out.npz")
    assert np.array_equal(np.load(project / "out.npz")["w"], weights)
    for damaged in (frames + b"no frame", frames + zstd.compress(bytes(100 << 20)), frames[:-1]):
        (project / "saved/w/0").write_bytes(damaged)
        assert "'w' is incomplete or damaged" in project.run("export", "saved", "-o", "other.npz", code=1).err


def test_a_name_cannot_lead_out_of_the_folder(project):
    for name in ("saved", "other"):
        save(project / name, {"w": jnp.ones(2)}, use_ocdbt=False)
    listing = project / "saved/_METADATA"
    listing.write_text(listing.read_text().replace('"key": "w"', '"key": "../other/w"'))
    assert "not inside its folder" in project.run("export", "saved", "-o", "out.safetensors", code=1).err


@pytest.mark.parametrize(("folder", "key"), [("saved", "\\ud800"), ("caf\udce9", "w")], ids=["array", "folder"])
def test_a_name_that_is_not_utf8_is_refused(project, folder, key):
    save(project / "saved", {"w": jnp.ones(2)})
    listing = (project / "saved").rename(project / folder) / "_METADATA"
    listing.write_text(listing.read_text().replace('"key": "w"', f'"key": "{key}"'))
    assert "is not UTF-8" in project.run("export", folder, "-o", "out.safetensors", code=1).err


def written_back(project, options=""):
    project.manifest(f"sources: {{run: run}}\naverages: {{mean: {{from: run, {options}}}}}")
    return project / project.build()["mean"]["output"]


def leaves(tree):
    return bits({jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)})


def test_a_manager_restores_the_average(project, run):
    written_back(project, "last: 3, output: build/averaged/40")
    newest = ocp.StandardCheckpointer().restore(run / "40/default")
    with ocp.CheckpointManager(project / "build/averaged") as manager:
        state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(newest))
    assert bits(flatten_dict({"params": state.pop("params")}, sep=".")) == bits(mean(restored(project, 20, 30, 40)))
    assert leaves(state) == leaves({key: value for key, value in newest.items() if key != "params"})


def test_the_bytes_are_the_same_on_every_build_and_from_a_running_sum(project, run):
    before = contents(written_back(project, "running: true"))
    shutil.rmtree(project / "build/mean")
    assert contents(written_back(project, "running: true")) == before
    for folder in (run, project / "build/mean"):
        shutil.rmtree(folder)
    assert contents(written_back(project, "running: true")) == before


def test_the_optimizer_is_dropped_and_the_weights_are_cast(project, run):
    state = ocp.StandardCheckpointer().restore(written_back(project, "optimizer: drop, dtype: bfloat16") / "default")
    assert set(state) == {"params", "step"}
    expected = {name: array.astype("bfloat16") for name, array in mean(restored(project, *LOSSES)).items()}
    assert bits(flatten_dict({"params": state["params"]}, sep=".")) == bits(expected)


@pytest.mark.filterwarnings("ignore:Sharding info")
@pytest.mark.parametrize("storage", [{}, {"use_zarr3": True}, {"use_ocdbt": False}])
def test_every_kind_of_leaf_is_written_back(project, monkeypatch, storage):
    def tree(value):
        params = {
            "a/b": jnp.full((7, 3), value, "bfloat16"),
            "d": value * np.arange(700_001.0),
            "t": jnp.float32(value),
        }
        rest = {"step": int(value), "tag": "a", "key": jax.random.key(int(value)), "list": [jnp.ones(2, bool), None]}
        return {"params": params, **rest}

    monkeypatch.setattr(writer, "CHUNK_BYTES", 2_000_000)
    for step in (1, 3):
        save(project.path(f"run/{step}"), tree(float(step)), **storage)
    state, newest = ocp.PyTreeCheckpointer().restore(written_back(project)), tree(3.0)
    assert leaves(state["params"]) == leaves(tree(2.0)["params"])
    assert (state["step"], state["tag"], state["list"][0].tolist(), state["list"][1]) == (3, "a", [True, True], None)
    assert state["key"] == newest["key"]


@pytest.mark.parametrize(
    "options, items", [("", {"model", "optim", "config"}), ("optimizer: drop", {"model", "config"})]
)
def test_the_items_of_a_step_are_written_back(project, options, items):
    with ocp.CheckpointManager(project / "run") as manager:
        for step in (1, 3):
            params = {"kernel": jnp.full((2, 2), float(step))}
            trees = {"model": params, "optim": optax.adam(0.1).init(params)}
            saves = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
            manager.save(step, args=ocp.args.Composite(**saves, config=ocp.args.JsonSave({"at": step})))
    written_back(project, f"output: build/averaged/3, {options}")
    state = ocp.CheckpointManager(project / "build/averaged").restore(3)
    assert set(state.keys()) == items
    assert (state["model"]["kernel"].tolist(), state["config"]) == ([[2, 2], [2, 2]], {"at": 3})


def test_a_component_is_written_back(project):
    for step in (1, 3):
        for name in ("actor", "critic"):
            save(project.path(f"run/step-{step}/{name}"), {"w": jnp.full((2, 2), float(step)), "tag": name})
    for name in ("actor", "critic"):
        state = ocp.PyTreeCheckpointer().restore(written_back(project) / name)
        assert (state["w"].tolist(), state["tag"]) == ([[2, 2], [2, 2]], name)
