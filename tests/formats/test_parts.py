"""Checkpoints with several components, judged by diffusers, PyTorch, PEFT and Accelerate."""

import json
import os

import pytest
import torch
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch.distributed import checkpoint as dcp
from trainer_runs import assert_equal, mean_of, tiny_model

from ckptbuild import formats, progress
from ckptbuild.errors import BadFile, Error, Unfinished
from ckptbuild.formats.description import Flattening
from ckptbuild.rules.actions.averaging import Averaging
from ckptbuild.rules.actions.exporting import Exporting
from ckptbuild.rules.options import AverageOptions
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors import names


def unet(seed):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, **blocks)


def mean_unet(*seeds):
    return mean_of([unet(seed).state_dict() for seed in seeds])


def save_pipeline(folder, seed, **options):
    DDPMPipeline(unet(seed), DDPMScheduler(num_train_timesteps=10 + seed)).save_pretrained(folder, **options)


def read(path):
    return formats.read(Entry(str(path)))


def average(folders, output, key=(), *, one_run=True, **options):
    with (job := progress.Progress()).active():
        work = Averaging(AverageOptions(options), formats.named("parts"), [key] * len(folders), one_run)
        work.write([read(folder) for folder in folders], str(output))
    return job


def export(folder, output, written_as, key=(), **options):
    Exporting(Flattening(options), formats.named(written_as), [key]).write([read(folder)], str(output))


def tree(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def stepped(model):
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer


@pytest.fixture
def with_ema(tmp_path):
    """As the example scripts of diffusers save."""
    folders = [tmp_path / "checkpoint-1", tmp_path / "checkpoint-2"]
    for step, folder in enumerate(folders, 1):
        unet(step).save_pretrained(folder / "unet")
        unet(step + 10).save_pretrained(folder / "unet_ema")
        torch.save(stepped(torch.nn.Linear(2, 2)).state_dict(), folder / "optimizer.bin")
        torch.save({"step": step, "torch_manual_seed": torch.get_rng_state()}, folder / "random_states_0.pkl")
    return folders


@pytest.fixture
def gan(tmp_path):
    folders = [tmp_path / "step_100", tmp_path / "step_300"]
    for value, folder in zip((1, 3), folders, strict=True):
        folder.mkdir()
        generator = {"state_dict": {"w": torch.full([2], 1.0 * value)}, "step": 100 * value, "loss": 0.5}
        torch.save(generator | {"rng": torch.get_rng_state()}, folder / "generator.pt")
        torch.save({"net": {"w": torch.full([2], 9.0 * value)}, "loss": 0.7}, folder / "discriminator.pt")
    return folders


@pytest.mark.parametrize(
    "options",
    [{}, {"variant": "fp16"}, {"variant": "fp16", "max_shard_size": "10KB"}, {"safe_serialization": False}],
)
def test_the_average_of_pipelines_is_a_pipeline(project, options):
    save_pipeline(project / "a", 1, **options)
    save_pipeline(project / "b", 2, **options)
    target = project.targets("average", "a", "b", "-o", "out")["average"]
    assert tree(project / "out") == tree(project / "b")
    pipeline = DDPMPipeline.from_pretrained(project / "out", variant=options.get("variant"))
    assert_equal(pipeline.unet.state_dict(), mean_unet(1, 2))
    assert pipeline.scheduler.config.num_train_timesteps == 12
    assert target["details"]["carried"] == ["model_index.json", "scheduler/scheduler_config.json", "unet/config.json"]


@pytest.mark.parametrize("command", [["average"], ["export", "--format", "safetensors"]])
def test_dtype_gives_a_pipeline_with_the_same_configs(project, command):
    save_pipeline(project / "a", 1)
    project.run(*command, "a", "--dtype", "float16", "-o", "out")
    assert tree(project / "out") == tree(project / "a")
    assert (project / "out/unet/config.json").read_text() == (project / "a/unet/config.json").read_text()
    expected = unet(1).half().state_dict()
    assert_equal(load_file(project / "out/unet/diffusion_pytorch_model.safetensors"), expected)
    assert_equal(DDPMPipeline.from_pretrained(project / "out").unet.half().state_dict(), expected)


def test_a_pipeline_that_is_also_a_run_is_only_what_its_index_lists(tmp_path):
    save_pipeline(tmp_path / "a", 1)
    expected = tree(tmp_path / "a")
    unet(2).save_pretrained(tmp_path / "a/checkpoint-500/unet")
    unet(3).save_pretrained(tmp_path / "a/unet_old")
    save_file(unet(4).state_dict(), tmp_path / "a/all-in-one.safetensors")
    (notice,) = average([tmp_path / "a"], tmp_path / "out").notices
    assert tree(tmp_path / "out") == expected
    assert notice.endswith("all-in-one.safetensors, unet_old")


def test_only_a_pipeline_is_recognised(tmp_path, with_ema):
    save_pipeline(tmp_path / "a", 1)
    assert formats.identify(Entry(str(tmp_path / "a"))) == "parts"
    assert formats.identify(Entry(str(with_ema[0]))) == ""
    assert read(with_ema[0]).format == "parts"


def test_each_component_is_averaged_with_its_own_counterpart(tmp_path, with_ema):
    assert not average(with_ema, tmp_path / "out").notices
    assert sorted(os.listdir(tmp_path / "out")) == ["unet", "unet_ema"]
    assert_equal(UNet2DModel.from_pretrained(tmp_path / "out/unet").state_dict(), mean_unet(1, 2))
    assert_equal(UNet2DModel.from_pretrained(tmp_path / "out/unet_ema").state_dict(), mean_unet(11, 12))


def test_an_average_says_which_components_its_key_passes_over(tmp_path, with_ema):
    (notice,) = average(with_ema, tmp_path / "out", ["unet_ema"]).notices
    assert "does not name unet," in notice
    assert_equal(UNet2DModel.from_pretrained(tmp_path / "out/unet").state_dict(), unet(2).state_dict())
    assert_equal(UNet2DModel.from_pretrained(tmp_path / "out/unet_ema").state_dict(), mean_unet(11, 12))


def test_a_flat_export_needs_a_key_and_a_folder_does_not(tmp_path, with_ema):
    with pytest.raises(Error, match="'unet', 'unet_ema'; choose with 'key'"):
        export(with_ema[0], tmp_path / "flat", "safetensors")
    export(with_ema[0], tmp_path / "flat", "safetensors", ["unet_ema"])
    assert_equal(load_file(tmp_path / "flat"), unet(11).state_dict())
    export(with_ema[0], tmp_path / "one", "huggingface", ["unet_ema"])
    export(with_ema[0], tmp_path / "both", "huggingface", shard_size=9000)
    for place, seed in (("one", 11), ("both/unet_ema", 11), ("both/unet", 1)):
        assert_equal(UNet2DModel.from_pretrained(tmp_path / place).state_dict(), unet(seed).state_dict())


def test_files_are_components_too(tmp_path, gan):
    average(gan, tmp_path / "out")
    generator, discriminator = (torch.load(tmp_path / f"out/{name}.pt") for name in ("generator", "discriminator"))
    assert (generator["state_dict"]["w"].tolist(), generator["step"]) == ([2, 2], 300)
    assert discriminator["net"]["w"].tolist() == [18, 18]
    export(gan[1], tmp_path / "flat", "safetensors", ["generator"])
    assert_equal(load_file(tmp_path / "flat"), {"w": torch.full([2], 3.0)})
    export(gan[1], tmp_path / "both", "huggingface")
    assert_equal(load_file(tmp_path / "both/discriminator.safetensors"), {"w": torch.full([2], 27.0)})


def test_stored_values_are_merged_unless_they_disagree(gan):
    values = read(gan[0]).values
    assert (values["step"], values["generator"]["loss"], values["discriminator"]["loss"]) == (100, 0.5, 0.7)
    assert "loss" not in values


def test_a_component_that_one_input_lacks_is_an_error(tmp_path, gan):
    (gan[0] / "discriminator.pt").unlink()
    with pytest.raises(Error, match="step_100: it has no"):
        average(gan, tmp_path / "out")


def test_no_components_name_is_a_key_for_another(tmp_path):
    (tmp_path / "actor").mkdir()
    for name in ("model.pt", "model.ema.pt", "head.pt", "head.pth", "actor/model.pt"):
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    checkpoint = read(tmp_path)
    assert sorted(names.groups(checkpoint)) == ["actor/model", "head_pt", "head_pth", "model", "model_ema"]
    assert list(names.under(checkpoint, "model")) == ["model.pt/w"]


@pytest.mark.parametrize("optimizer", ["keep", "drop"])
def test_a_speechbrain_checkpoint_keeps_its_tree(tmp_path, optimizer):
    folders, models = [tmp_path / "CKPT+1", tmp_path / "CKPT+2"], [torch.nn.Linear(2, 2) for _ in range(2)]
    for epoch, (folder, model) in enumerate(zip(folders, models, strict=True), 1):
        folder.mkdir()
        torch.save(stepped(model).state_dict(), folder / "optimizer.ckpt")
        torch.save(model.state_dict(), folder / "model.ckpt")
        torch.save({"count": epoch, "glob_mean": torch.full([2], 1.0 * epoch)}, folder / "normalizer.ckpt")
        torch.save({"metric_values": [torch.tensor(0.5)] * epoch}, folder / "lr_annealing.ckpt")
        (folder / "counter.ckpt").write_text(str(epoch))
        (folder / "CKPT.yaml").write_text(f"loss: {epoch}")
    average(folders, out := tmp_path / "out", optimizer=optimizer)
    assert tree(out) == [name for name in tree(folders[1]) if (name, optimizer) != ("optimizer.ckpt", "drop")]
    assert_equal(torch.load(out / "model.ckpt"), mean_of([model.state_dict() for model in models]))
    assert torch.load(out / "normalizer.ckpt")["glob_mean"].tolist() == [1.5, 1.5]
    for name in ("counter.ckpt", "CKPT.yaml", "lr_annealing.ckpt"):
        assert (out / name).read_bytes() == (folders[1] / name).read_bytes()
    if optimizer == "keep":
        assert_equal(*(torch.load(folder / "optimizer.ckpt")["state"][0] for folder in (out, folders[1])))


@pytest.mark.parametrize("size", [0, 3, 20, 100, 700])
def test_a_truncated_component_is_unfinished(gan, size):
    os.truncate(gan[0] / "generator.pt", size)
    with pytest.raises(Unfinished, match=r"generator\.pt"):
        read(gan[0])


def test_a_component_with_only_its_config_is_unfinished(with_ema):
    (with_ema[0] / "unet_ema/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(Unfinished, match="unet_ema"):
        read(with_ema[0])


def test_a_folder_without_weights_is_an_error(tmp_path):
    torch.save(stepped(torch.nn.Linear(2, 2)).state_dict(), tmp_path / "adam.pt")
    (tmp_path / "notes.txt").write_text("none yet")
    with pytest.raises(BadFile, match="holds no checkpoint"):
        read(tmp_path)


def test_a_named_adapter_lies_one_folder_down(tmp_path):
    folders, states = [tmp_path / "checkpoint-1", tmp_path / "checkpoint-2"], []
    for folder in folders:
        model = get_peft_model(tiny_model(), LoraConfig(r=2, fan_in_fan_out=True), adapter_name="style")
        for parameter in model.parameters():
            parameter.data += int(folder.name[-1])
        model.save_pretrained(folder)
        states.append(get_peft_model_state_dict(model, adapter_name="style"))
        (folder / "trainer_state.json").write_text("{}")
        (folder / "tokenizer_config.json").write_text("{}")
    average(folders, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["style", "tokenizer_config.json"]
    loaded = PeftModel.from_pretrained(tiny_model(), tmp_path / "out/style")
    assert_equal(get_peft_model_state_dict(loaded), mean_of(states))
    export(folders[1], tmp_path / "one", "huggingface")
    assert tree(tmp_path / "one") == ["adapter_config.json", "adapter_model.safetensors", "tokenizer_config.json"]
    with pytest.raises(Error, match="checkpoint-2/style"):
        average(folders, tmp_path / "soup", one_run=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_fsdps_weights_lie_one_folder_down(tmp_path):
    folders = [tmp_path / "checkpoint-1", tmp_path / "checkpoint-3"]
    for value, folder in zip((1.0, 3.0), folders, strict=True):
        dcp.save({"model": {"w": torch.full([2], value)}}, checkpoint_id=folder / "pytorch_model_fsdp_0")
        dcp.save({"optimizer": {"m": torch.ones(2)}}, checkpoint_id=folder / "optimizer_0")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": value}))
    average(folders, tmp_path / "out")
    assert tree(tmp_path / "out") == ["pytorch_model_fsdp_0/.metadata", "pytorch_model_fsdp_0/__0_0.distcp"]
    dcp.load(state := {"model": {"w": torch.zeros(2)}}, checkpoint_id=tmp_path / "out/pytorch_model_fsdp_0")
    assert_equal(state["model"], {"w": torch.full([2], 2.0)})


def test_tensorflow_prefixes_keep_their_names(tmp_path):
    import tensorflow as tf

    for value in (1, 3):
        for name, scale in (("actor", 1.0), ("critic", 10.0)):
            tf.train.Checkpoint(w=tf.Variable([scale * value])).write(str(tmp_path / f"step_{value}/{name}"))
    average([tmp_path / "step_1", tmp_path / "step_3"], tmp_path / "out")
    for name, mean in (("actor", 2), ("critic", 20)):
        restored = tf.train.Checkpoint(w=tf.Variable([0.0]))
        restored.read(str(tmp_path / f"out/{name}")).assert_consumed()
        assert restored.w.numpy().tolist() == [mean]


def test_accelerates_registered_object_is_not_the_model(tmp_path):
    accelerator, models = Accelerator(cpu=True), [torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)]
    accelerator.prepare(*models)
    accelerator.register_for_checkpointing(torch.nn.Linear(5, 5))
    accelerator.save_state(tmp_path / "best")
    export(tmp_path / "best", tmp_path / "out", "huggingface")
    assert tree(tmp_path / "out") == ["model.safetensors", "model_1.safetensors"]
    for name, model in zip(tree(tmp_path / "out"), models, strict=True):
        assert_equal(load_file(tmp_path / "out" / name), model.state_dict())
