"""With `optimizer` written out, the Trainer resumes from an average. A key that cannot be honoured is an error."""

import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny import contents, save_run
from trainer_runs import assert_equal, mean_of, tiny_model, train
from transformers import TrainerCallback

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:fan_in_fan_out")

STEPS = (2, 4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(tiny_model(), folder := tmp_path_factory.mktemp("trainer"), max_steps=4, save_steps=2)
    return folder


@pytest.fixture
def run(project, trained):
    return shutil.copytree(trained, project / "run")


def manifest(project, keys):
    project.manifest(f"sources: {{run: run}}\naverages: {{mean: {{from: run, {keys}}}}}")


def resumed(project, model):
    """The step, weights and optimizer state with which the Trainer goes on."""
    seen = []

    class Start(TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **_):
            weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            seen.extend([state.global_step, weights, optimizer.state_dict()["state"][0]["exp_avg"].clone()])

    trainer = train(model, project / "more", [Start()], str(project / "build/mean"), max_steps=5, save_strategy="no")
    assert trainer.state.global_step == 5
    return seen


@pytest.mark.parametrize("optimizer, steps", [("keep", [4]), ("average", STEPS)])
@pytest.mark.parametrize("running", ["false", "true"])
def test_the_trainer_resumes(project, run, optimizer, steps, running):
    expected = mean_of([load_file(run / f"checkpoint-{step}/model.safetensors") for step in STEPS])
    slots = mean_of([torch.load(run / f"checkpoint-{step}/optimizer.pt")["state"][0] for step in steps])
    manifest(project, f"optimizer: {optimizer}, running: {running}")
    project.build()
    assert set(contents(project / "build/mean")) == set(contents(run / "checkpoint-4"))
    if running == "true":
        for folder in (run, project / "build/mean"):
            shutil.rmtree(folder)
        project.build()
    step, weights, moment = resumed(project, tiny_model(seed=1))
    assert step == 4
    assert_equal({name: weights[name] for name in expected}, expected)
    assert torch.equal(moment, slots["exp_avg"])


def test_a_named_adapter_resumes(project):
    def adapted():
        return get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["c_attn"]), "named")

    train(adapted(), project / "run", max_steps=4, save_steps=2)
    expected = mean_of([load_file(project / f"run/checkpoint-{s}/named/adapter_model.safetensors") for s in STEPS])
    manifest(project, "optimizer: keep")
    project.build()
    step, weights, _ = resumed(project, adapted())
    assert step == 4
    assert_equal({name: weights[name.replace(".weight", ".named.weight")] for name in expected}, expected)


def test_without_the_key_the_trainers_files_stay_behind(project, run):
    manifest(project, "")
    project.build()
    assert not {"optimizer.pt", "trainer_state.json", "scheduler.pt"} & set(contents(project / "build/mean"))
    (run / "checkpoint-4/scheduler.pt").write_bytes(b"")
    assert project.states() == {"mean": "fresh"}


def test_only_the_newest_needs_its_optimizer_kept(project, run):
    (run / "checkpoint-2/optimizer.pt").unlink()
    manifest(project, "optimizer: keep")
    project.build()
    torch.save({}, run / "checkpoint-4/scheduler.pt")
    assert project.states() == {"mean": "built"}
    manifest(project, "optimizer: average")
    assert "checkpoint-2: it has no 'optimizer.pt:state.0.exp_avg'" in project.failure()


def test_the_copies_that_fsdp_resumes_from_are_averaged(project, run):
    states = [load_file(run / f"checkpoint-{step}/model.safetensors") for step in STEPS]
    for step, state in zip(STEPS, states, strict=True):
        torch.save(state, run / f"checkpoint-{step}/pytorch_model_fsdp.bin")
        dcp.save({"model": state}, checkpoint_id=run / f"checkpoint-{step}/pytorch_model_fsdp_0", no_dist=True)
    manifest(project, "optimizer: keep")
    project.build()
    assert_equal(torch.load(project / "build/mean/pytorch_model_fsdp.bin"), mean_of(states))
    dcp.load(
        {"model": (loaded := tiny_model().transformer.state_dict(prefix="transformer."))},
        checkpoint_id=project / "build/mean/pytorch_model_fsdp_0",
        no_dist=True,
    )
    assert_equal(loaded, mean_of(states))
    manifest(project, "optimizer: keep, key: transformer.h")
    assert "which 'key' and 'base' leave as it is" in project.failure()


@pytest.mark.parametrize(
    "change, keys, fact",
    [
        (lambda step: (step / "optimizer.pt").unlink(), "", "it has no optimizer state"),
        (lambda step: (step / "global_step4").mkdir(), "", "DeepSpeed resumes from"),
        (lambda step: None, "output: mean.safetensors", "holds only weights"),
    ],
)
@pytest.mark.parametrize("optimizer", ["keep", "average"])
def test_an_average_that_could_not_be_resumed_is_an_error(project, run, change, keys, fact, optimizer):
    change(run / "checkpoint-4")
    manifest(project, f"optimizer: {optimizer}, {keys}")
    assert fact in project.failure()


@pytest.mark.parametrize(
    "command, fact",
    [
        ("average run --optimizer keep -o out.safetensors", "holds only weights"),
        ("average steps --optimizer keep -o out", "it has no optimizer state"),
        ("average full.pt --optimizer keep -o out.npz", "holds only weights"),
        ("average bare.pt --optimizer average -o out.pt", "no optimizer tensors"),
        ("export bare.pt --optimizer keep -o out.pt", "no optimizer state"),
        ("average bare.pt --dtype bfloat16 -o out.npz", "cannot store bfloat16"),
        ("average arrays.npz --dtype bfloat16 -o out.npz", "cannot store bfloat16"),
        ("export bare.pt --dtype bfloat16 -o out.npy", "cannot store bfloat16"),
        ("export bare.pt --dtype float16 --format tfjs -o out", "cannot store float16"),
    ],
)
def test_a_key_that_the_format_cannot_honour_is_an_error(project, command, fact):
    save_run(project, [1, 2])
    for part in ("actor", "critic"):
        save_run(project, [1, 2], f"steps/step-{{}}/{part}.safetensors")
    weights, slots = {"weight": torch.ones(2, 2)}, {"state": {0: {"exp_avg": torch.ones(2, 2)}}, "param_groups": []}
    torch.save(weights, project / "bare.pt")
    torch.save({"model": weights, "optimizer": slots}, project / "full.pt")
    np.savez(project / "arrays.npz", weight=np.ones(2))
    assert fact in project.run(*command.split(), code=1).err
