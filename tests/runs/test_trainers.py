"""Each real trainer's run, judged by what the trainer itself reported while it ran."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
import real_runs
import torch
import trainer_runs
from refusals import paste, suggestions

import ckptbuild

pytestmark = pytest.mark.filterwarnings("ignore")

# By the start of a run's name: what `inspect` calls its trainer, and the metric of its true scores.
TRAINERS = {
    "huggingface": ("Hugging Face Trainer", "loss"),
    "accelerate": ("Accelerate", None),
    "diffusers": ("diffusers", None),
    "lightning": ("Lightning", "val_loss"),
    "keras": ("Keras", "val_loss"),
    "tf": ("TensorFlow CheckpointManager", "val_loss"),
    "orbax": ("Orbax", "val_loss"),
    "ultralytics": ("ultralytics", "val/box_loss"),
    "speechbrain": ("SpeechBrain", "loss"),
}
# Nothing tells whether the last checkpoint of one is from before its resume, and the other is three runs.
IN_DOUBT = ("lightning_fixed_folder_unmonitored", "lightning_seeds")
CLEAR = [name for name in real_runs.RUNS if name not in IN_DOUBT]


def facts(name):
    return TRAINERS[name.partition("_")[0]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def train(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, real_runs.RUNS[name](folder)

    return train


@pytest.fixture
def load(project, trained):
    """Copies a run to `run`. Gives its checkpoints, without copies and what a resume abandoned."""

    def copy(name):
        folder, truth = trained(name)
        shutil.copytree(folder, project / "run")
        copies = re.compile(r"\.|(.*/)?(best|last)(\.pt)?")
        return [saved for saved in truth if not saved.get("abandoned") and not copies.fullmatch(saved["path"])]

    return copy


def declare(project, selection, source="run"):
    project.manifest(f"sources:\n  run: {source}\naverages: {{a: {{from: run, {selection}}}}}")


def best(metric, count=1):
    return f"best: {{metric: {metric}, mode: min, count: {count}}}"


def is_of(row, saved):
    return f"{row['path']}/".startswith(f"run/{saved['path']}/")


def assert_inputs(target, expected):
    assert len(target["inputs"]) == len(expected)
    assert all(map(is_of, target["inputs"], expected, strict=True)), (target["inputs"], expected)


def read(path, name):
    """One tensor of an average, by its trainer's own library."""
    from safetensors.numpy import load_file

    if path.suffix == ".keras":
        import keras

        return keras.saving.load_model(path).layers[0].kernel.numpy()
    if name == "model/kernel":
        import tensorflow as tf

        return tf.train.load_variable(str(path), f"{name}/.ATTRIBUTES/VARIABLE_VALUE")
    if path.suffix == ".safetensors":
        return load_file(path)[name]
    if (path / "_CHECKPOINT_METADATA").exists():
        import orbax.checkpoint as ocp

        return ocp.StandardCheckpointer().restore(path / "default")["params"]["kernel"].__array__()
    if path.is_dir():
        part, _, name = name.rpartition("/")
        return load_file(next((path / part).glob("*.safetensors")))[name]
    if name == "model.0.bn.bias":  # its class loads only in the process that trained it
        return ckptbuild.open_checkpoint(path, key="ema")[name]
    state = torch.load(path, weights_only=False)
    return state.get("state_dict", state)[name].numpy()


@pytest.mark.parametrize("name", CLEAR)
def test_the_last_two_have_the_true_mean(project, load, name):
    last = load(name)[-2:]
    declare(project, "last: 2")
    target = project.build()["a"]
    assert_inputs(target, last)
    for tensor in last[0]["weights"]:
        actual = read(project / target["output"], tensor).ravel()
        mean = np.mean([saved["weights"][tensor] for saved in last], axis=0)
        np.testing.assert_array_equal(actual, mean.astype(actual.dtype))


@pytest.mark.parametrize("name", [name for name in CLEAR if facts(name)[1]])
def test_the_best_two_are_the_trainers_own(project, load, name):
    scored = [saved for saved in load(name) if saved["score"] is not None]
    expected = [saved for saved in scored if saved in sorted(scored, key=lambda saved: saved["score"])[:2]]
    declare(project, best(facts(name)[1], 2), "{path: run, metrics: run/log.csv}" if name == "keras_csv" else "run")
    target = project.build()["a"]
    assert_inputs(target, expected)
    assert [row["score"] for row in target["inputs"]] == pytest.approx([s["score"] for s in expected], rel=1e-4)


@pytest.mark.parametrize("name", [*CLEAR, "lightning_seeds"])
def test_init_writes_a_manifest_that_builds(project, load, name):
    load(name)
    project.run("init", "run")
    states = project.states()
    assert set(states.values()) == {"built"}
    assert any(target.startswith("best") for target in states) == bool(facts(name)[1])


@pytest.mark.parametrize("name", real_runs.RUNS)
def test_inspect_names_the_trainer_and_its_metric(project, load, name):
    load(name)
    trainer, metric = facts(name)
    for series in project.run("inspect", "run", "--json").json["series"]:
        assert series["trainer"] == trainer
        if name not in IN_DOUBT and metric:
            assert ("eval_loss" if name.startswith("huggingface") else metric) in series["scores"]
    assert name in IN_DOUBT or max(map(len, project.run("inspect", "run").out.splitlines())) <= 120


def test_diffusers_loads_both_averaged_models(project, load):
    from diffusers import UNet2DModel
    from diffusers.training_utils import EMAModel

    last = load("diffusers")[-2:]
    declare(project, "last: 2")
    output = project / project.build()["a"]["output"]
    for part in ("unet", "unet_ema"):
        mean = np.mean([saved["weights"][f"{part}/conv_in.bias"] for saved in last], axis=0).astype(np.float32)
        assert UNet2DModel.from_pretrained(output, subfolder=part).conv_in.bias.tolist() == mean.tolist()
    assert EMAModel.from_pretrained(output / "unet_ema", UNet2DModel).optimization_step == 6


def test_three_seeds_are_refused_and_each_suggestion_builds(project, load):
    truth = load("lightning_seeds")
    declare(project, "last: 2")
    lines = suggestions(project.failure())
    assert len(lines) == 3
    for version, line in enumerate(lines):
        assert_inputs(paste(project, line)["a"], [saved for saved in truth if saved["version"] == version][-2:])


def test_an_unmonitored_resume_into_one_folder_is_settled_by_its_suggestions(project, load):
    truth = load("lightning_fixed_folder_unmonitored")
    declare(project, "last: 2")
    with_last, without = suggestions(project.failure())
    assert_inputs(paste(project, without)["a"], truth[-3:-1])
    assert_inputs(paste(project, with_last)["a"], truth[-2:])
    declare(project, best("val_loss"))
    target = paste(project, suggestions(project.failure())[0])["a"]
    assert_inputs(target, [min(truth, key=lambda saved: saved["score"])])


@pytest.mark.parametrize("source", ["run", "{path: run, metrics: run/runs}"])
@pytest.mark.parametrize(("metric", "name"), [("loss", "eval"), ("eval/loss", "eval"), ("train/loss", "train")])
def test_the_trainers_losses_are_never_mixed(project, load, source, metric, name):
    load("huggingface_tensorboard")
    history = json.loads((project / "run/checkpoint-40/trainer_state.json").read_text())["log_history"]
    key = "eval_loss" if name == "eval" else "loss"
    declare(project, best(metric), source)
    (row,) = project.build()["a"]["inputs"]
    assert (row["score"], row["step"]) == pytest.approx(min((r[key], r["step"]) for r in history if key in r))


@pytest.mark.parametrize("source", ["run", "{path: run, metrics: scores.csv}"])
def test_a_save_counter_is_not_joined_to_steps(project, source):
    truth = real_runs.tf_manager(project / "run", stepless=True)
    project.write("scores.csv", "step,val_loss\n" + "".join(f"{step},{step}\n" for step in range(1, 11)))
    declare(project, best("val_loss"), source)
    assert re.search(r"counts saves.*column 'file'", project.failure())
    project.write("scores.csv", "file,val_loss\n" + "".join(f"{s['path']},{s['score']}\n" for s in truth))
    declare(project, best("val_loss"), "{path: run, metrics: scores.csv}")
    assert_inputs(project.build()["a"], [min(truth, key=lambda saved: saved["score"])])


def test_fsdps_folders_under_the_trainer_are_one_run_with_its_scores(project, load):
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file

    truth, states = load("huggingface"), {}
    for saved in truth:
        folder = project / "run" / saved["path"]
        states[saved["path"]] = load_file(folder / "model.safetensors")
        dcp.save({"model": states[saved["path"]]}, checkpoint_id=folder / "pytorch_model_fsdp_0")
        dcp.save({"optimizer": {"m": torch.ones(2)}}, checkpoint_id=folder / "optimizer_0")
        for name in ("model.safetensors", "optimizer.pt", "config.json", "generation_config.json"):
            (folder / name).unlink()
    declare(project, best("loss", 2))
    output = project / project.build()["a"]["output"]
    mean = trainer_runs.mean_of([states[saved["path"]] for saved in sorted(truth, key=lambda s: s["score"])[:2]])
    loaded = {"model": {name: torch.zeros_like(tensor) for name, tensor in mean.items()}}
    dcp.load(loaded, checkpoint_id=next(output.rglob(".metadata")).parent)
    trainer_runs.assert_equal(loaded["model"], mean)


def test_a_log_that_contradicts_a_checkpoint_is_not_used_for_the_others(project, load):
    load("lightning_resumed_unmonitored")
    first = project / "run/lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt"
    first.rename(first.with_stem("epoch=0-step=4-val_loss=9.99"))
    declare(project, best("val_loss"), "run/lightning_logs/version_0")
    target = project.build()["a"]
    assert [row["score"] for row in target["inputs"]] == [9.99]
    assert "having no score" in " ".join(target["notices"])
