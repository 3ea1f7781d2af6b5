"""`ema_weights` on what PyTorch trainers save. The judge is the EMA's own class, and a strict load."""

import copy

import pytest
import torch
from diffusers import DDIMScheduler, LDMPipeline, UNet2DModel, VQModel
from diffusers.training_utils import EMAModel
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel


def create():
    return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 2))


def train(model, update, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(8, 6)) - 1).square().mean().backward()
        optimizer.step()
        update()
    return optimizer


def shadowed(model, parameters=None):
    """The checkpoint, and the state dict after `copy_to`."""
    parameters = list(model.parameters() if parameters is None else parameters)
    ema = EMAModel(parameters, decay=0.9)
    train(model, lambda: ema.step(parameters))
    saved = copy.deepcopy({"model": model.state_dict(), "ema": ema.state_dict()})
    ema.copy_to(parameters)
    assert not torch.equal(model[-1].weight, saved["model"][f"{len(model) - 1}.weight"])
    return saved, model.state_dict()


def declare(project, saved, keys=""):
    torch.save(saved, project / "last.pt")
    project.manifest(f"exports: {{ship: {{from: ./last.pt, format: safetensors, ema_weights: true, {keys}}}}}")


def exported(project, saved, keys=""):
    declare(project, saved, keys)
    project.build()
    return load_file(project / "build/ship.safetensors")


def assert_same(found, wanted):
    torch.testing.assert_close(found, dict(wanted), rtol=0, atol=0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("keys", ["", "key: model", "key: model_ema"])
def test_an_averaged_model_as_torchvision_saves_it(project, keys):
    model = create()
    ema = AveragedModel(model, avg_fn=lambda old, new, _: 0.9 * old + 0.1 * new, use_buffers=True)
    optimizer = train(model, lambda: ema.update_parameters(model))
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "model_ema": ema.state_dict()}
    assert_same(exported(project, saved, keys), ema.module.state_dict())


def test_a_second_state_dict_is_the_input_and_takes_a_dtype(project):
    model, ema = nn.DataParallel(create()), create()
    saved = {"state_dict": model.state_dict(), "state_dict_ema": ema.state_dict()}
    assert_same(exported(project, saved, "dtype: float16"), copy.deepcopy(ema).half().state_dict())
    ema[0].bias.data += 1
    assert_same(exported(project, saved, "dtype: float16"), ema.half().state_dict())


@pytest.mark.parametrize("keys", ["", "key: ema"])
def test_a_copy_of_some_parameters_keeps_the_rest_and_the_ties(project, keys):
    model = create()
    model[2].weight = model[0].weight
    ema = {name: value.detach() + 1 for name, value in model.named_parameters() if name != "3.bias"}
    saved = {"model": model.state_dict(), "ema": ema}
    assert_same(exported(project, saved, keys), model.state_dict() | ema | {"2.weight": ema["0.weight"]})
    assert "3.bias" in (said := project.run("status", "-v")).out + said.err


@pytest.mark.parametrize("kind", ["plain", "tied", "frozen", "only the head"])
def test_shadow_params(project, kind):
    model = create()
    if kind == "tied":
        model[2].weight = model[0].weight
    model[0].requires_grad_(kind != "frozen")
    saved, wanted = shadowed(model, model[3].parameters() if kind == "only the head" else None)
    assert_same(exported(project, saved), wanted)


@pytest.mark.parametrize("kind", ["frozen", "buffer", "tie lost"])
def test_shadow_params_that_fit_in_two_ways_are_refused(project, kind):
    model = create()
    if kind == "buffer":
        model[2].register_buffer("scale", torch.ones(6))
    elif kind == "frozen":
        model[0].requires_grad_(False)
        model[0].bias = model[2].bias = None
        model[1] = nn.Identity()
    else:
        model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False))
        model[1].weight = model[0].weight
    saved, _ = shadowed(model, [one for one in model.parameters() if one.requires_grad])
    saved["model"] = {name: value.clone() for name, value in saved["model"].items()}
    declare(project, saved)
    assert "may be the copy of" in (error := project.failure())
    assert "copy_to" in error


def test_shadow_params_in_another_order_are_refused(project):
    model = create()
    saved, _ = shadowed(model, [one for place in (2, 1, 0, 3) for one in model[place].parameters()])
    declare(project, saved)
    assert "but its values are those of '2.weight'" in project.failure()


def test_the_copy_is_that_of_the_model_it_is_named_after(project):
    saved = {name: create().state_dict() for name in ("student", "teacher", "student_ema")}
    assert_same(exported(project, saved, "key: student"), saved["student_ema"])
    declare(project, saved, "key: teacher")
    assert "no EMA copy is found for 'teacher'" in project.failure()
    saved["ema"] = saved.pop("student_ema")
    declare(project, saved, "key: teacher")
    assert "fits 'student'" in project.failure()


def test_several_copies_need_a_key(project):
    saved = {name: create().state_dict() for name in ("model", "ema_fast", "ema_slow")}
    declare(project, saved)
    assert "'key: ema_slow'" in project.failure()
    assert_same(exported(project, saved, "key: ema_slow"), saved["ema_slow"])


@pytest.mark.parametrize("other", [None, "schema", "non_ema"])
def test_no_copy_is_an_error(project, other):
    declare(project, {name: create().state_dict() for name in ("model", other) if name}, "key: model")
    assert "no EMA copy" in project.failure()


def test_the_ema_of_an_average_is_the_average_of_the_emas(project):
    model, history = create(), []
    for step in (1, 2):
        saved, wanted = shadowed(model)
        torch.save(saved, project.path(f"run/step-{step}.pt"))
        history.append(wanted["0.weight"].clone())
    text = "averages: {mean: {from: ./run, %s}}\nexports: {ship: {from: mean, format: torch, ema_weights: true}}"
    project.manifest(text % "")
    project.build()
    create().load_state_dict(found := torch.load(project / "build/ship.pt"))
    torch.testing.assert_close(found["0.weight"], sum(history) / 2)
    project.manifest(text % "key: model")
    assert "only that of its newest input" in project.failure()


def test_the_folders_that_diffusers_trainers_save(project):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = UNet2DModel(8, norm_num_groups=4, layers_per_block=1, **blocks)
    ema = EMAModel(model.parameters(), model_cls=UNet2DModel, model_config=model.config)
    for parameter in model.parameters():
        parameter.data += 0.01
    model.save_pretrained(project / "checkpoint-5/unet")
    ema.save_pretrained(project / "checkpoint-5/unet_ema")
    ema.copy_to(model.parameters())
    project.manifest("""
        exports:
          one: {from: ./checkpoint-5, format: safetensors, output: build/one, ema_weights: true, key: unet}
          all: {from: ./checkpoint-5, format: safetensors, output: build/all, ema_weights: true}
    """)
    project.build()
    for folder in ("one", "all/unet"):
        assert_same(dict(UNet2DModel.from_pretrained(project / "build" / folder).state_dict()), model.state_dict())
    assert not (project / "build/all/unet_ema").exists()


@pytest.mark.parametrize("keys", ["", "key: model"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_copy_is_put_on_a_base(project, keys, wrapped):
    model = create()
    base = copy.deepcopy(model.state_dict()) | {"extra.weight": torch.ones(2, 2)}
    torch.save({"model": base, "epoch": 0} if wrapped else base, project / "base.pt")
    saved, wanted = shadowed(model)
    assert_same(exported(project, saved, f"base: ./base.pt, {keys}"), wanted | {"extra.weight": torch.ones(2, 2)})
    assert project.states() == {"ship": "fresh"}


def test_key_chooses_among_the_state_dicts_of_a_base(project):
    extra = {"extra.weight": torch.ones(2, 2)}
    torch.save({"model": create().state_dict(), "model_ema": create().state_dict() | extra}, project / "base.pt")
    saved = {"model": create().state_dict(), "model_ema": create().state_dict()}
    declare(project, saved, "base: ./base.pt")
    assert "base.pt: it has several state dicts" in project.failure()
    assert_same(exported(project, saved, "base: ./base.pt, key: model"), saved["model_ema"])
    assert_same(exported(project, saved, "base: ./base.pt, key: model_ema"), saved["model_ema"] | extra)


def test_the_copy_of_a_unet_is_put_in_its_pipeline(project):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet, vae = UNet2DModel(**blocks, norm_num_groups=2), VQModel(block_out_channels=[8], norm_num_groups=2)
    LDMPipeline(vae, unet, DDIMScheduler()).save_pretrained(project / "base")
    ema = EMAModel(unet.parameters(), decay=0.5, model_cls=UNet2DModel, model_config=unet.config)
    for _ in range(4):
        for parameter in unet.parameters():
            parameter.data += 0.01 * torch.randn_like(parameter)
        ema.step(unet.parameters())
    unet.save_pretrained(project / "run/checkpoint-4/unet")
    ema.save_pretrained(project / "run/checkpoint-4/unet_ema")
    project.run("export", "run", "--base", "base", "--ema-weights", "--format", "safetensors", "-o", "out")
    ema.copy_to(unet.parameters())
    loaded = LDMPipeline.from_pretrained(project / "out")
    assert_same(dict(loaded.unet.state_dict()), unet.state_dict())
    assert_same(dict(loaded.vqvae.state_dict()), vae.state_dict())
