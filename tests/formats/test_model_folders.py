"""What a Hugging Face folder stands for, and what travels with it."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from trainer_runs import assert_equal, mean_of, tiny_model
from transformers import AutoModelForCausalLM

from ckptbuild import formats, limits
from ckptbuild.formats import huggingface
from ckptbuild.storage.entries import Entry

PLAIN = ["config.json", "generation_config.json", "model.safetensors"]


def average(project, *arguments, code=0):
    return project.targets("average", *arguments, "-o", "out", code=code)["average"]


def state_of(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options).state_dict()


def tree(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def model(project):
    tiny_model().save_pretrained(project / "a")
    return project / "a"


@pytest.mark.parametrize("size", [9000, 10**9])
@pytest.mark.parametrize("variant", ["fp16", "non_ema"])
def test_a_variant_is_one_checkpoint(project, variant, size):
    for step in (1, 2):
        tiny_model(step).save_pretrained(project / f"run/step-{step}", variant=variant, max_shard_size=size)
    average(project, "run")
    assert tree(project / "out") == tree(project / "run/step-2")
    assert_equal(state_of(project / "out", variant=variant), mean_of([tiny_model(n).state_dict() for n in (1, 2)]))
    project.run("export", "run/step-1", "--format", "safetensors", "-o", "whole")
    assert_equal(state_of(project / "whole"), tiny_model(1).state_dict())


def test_the_weights_with_no_variant_are_the_model(project, model):
    tiny_model(5).save_pretrained(model, variant="ema", max_shard_size=9000)
    (notice,) = average(project, "a")["notices"]
    assert "model.safetensors.index.ema.json" in notice
    assert tree(project / "out") == PLAIN
    assert_equal(state_of(project / "out"), state_of(model))


def test_of_several_variants_one_must_be_named(project):
    for seed, variant in enumerate(("bf16", "fp16")):
        tiny_model(seed).save_pretrained(project / "a", variant=variant, max_shard_size=9000)
    error = average(project, "a", code=1)["error"]
    assert "several variants" in error
    average(project, error.split()[-1])
    assert_equal(state_of(project / "out", variant="bf16"), tiny_model(0).state_dict())


@pytest.mark.parametrize("tags", [["100", "200"], ["step100"], ["100", "best"], ["e1", "e2"]])
def test_numbered_files_beside_a_config_are_no_variants(project, tags):
    project.write("run/config.json", "{}")
    for tag in tags:
        save_file({"w": torch.ones(2)}, project / f"run/model.{tag}.safetensors")
    assert formats.identify(Entry(str(project / "run"))) == ""


def test_shards_are_known_by_name():
    stems = ["model-00001-of-00003", "model.fp16-00001-of-00009", "diffusion_pytorch_model-00001-of-00002.fp16"]
    stems += ["model.safetensors-00001-of-00002", "consolidated-00002-of-00002"]
    assert all(huggingface.is_shard(f"{stem}.safetensors") for stem in stems)
    assert huggingface.is_shard("pytorch_model.fp16-00001-of-00002.bin")
    assert not any(map(huggingface.is_shard, ["model.safetensors", "train-00001-of-00004.bin", "model-1.safetensors"]))


def test_files_with_unknown_names_are_carried_and_the_lock_lists_them(project, model):
    extra = ["LICENSE", "metrics.py", "prophetnet.tokenizer", "qformer_tokenizer/vocab.txt", "spk_dict.pt"]
    extra += ["readme.py", "step_1.py", "tf_model.py"]
    for name in extra:
        project.write(f"a/{name}", name)
    torch.save({"Ada": {"cond": torch.ones(3)}}, model / "spk_dict.pt")
    project.manifest("{sources: {a: a}, averages: {mean: {from: a}}}")
    (notice,) = project.build()["mean"]["notices"]
    assert notice.endswith("unchanged: spk_dict.pt")
    assert tree(project / "build/mean") == sorted(PLAIN + extra)
    assert all((project / "build/mean" / name).read_bytes() == (model / name).read_bytes() for name in extra)
    record = json.loads((project / "ckptbuild.lock").read_text())["targets"]["mean"]
    assert record["details"]["carried"] == sorted(PLAIN[:2] + extra)
    project.write("a/qformer_tokenizer/merges.txt", "a b")
    assert project.states() == {"mean": "built"}


def test_weights_in_a_format_that_is_not_known_are_never_carried_in_silence(project, model):
    project.write("a/ct2/model.bin", "numbers")
    assert average(project, "a")["notices"] == ["may hold tensors, but carried along unchanged: ct2"]


def test_logs_cards_and_the_trainers_files_stay_behind(project, model):
    names = [".env", ".git/HEAD", "README.md", "train.log", "slurm-12.out", "all_results.json", "trainer_log.jsonl"]
    names += ["logs/x", "board/a/events.out.tfevents.1", "wandb/debug", "optimizer.pt", "rng_state_3.pth", "latest"]
    names += ["custom_checkpoint_0.pkl", "global_step5/x", "tf_model.h5", "flax_model.msgpack", "pytorch_model.bin"]
    for name in names:
        project.write(f"a/{name}", "x")
    assert not average(project, "a")["notices"]
    assert tree(project / "out") == PLAIN
    project.write("a/train.log", "more")
    assert average(project, "a")["state"] == "fresh"


@pytest.mark.parametrize("command", [["average"], ["export", "--format", "safetensors"]])
def test_other_weights_are_left_out_with_a_notice(project, model, command):
    tiny_model(2).save_pretrained(model / "ema")
    torch.save({"model": tiny_model(3).state_dict()}, model / "backup.pt")
    project.write("a/onnx/model.onnx", "x")
    project.write("a/onnx/config.json", "{}")
    (target,) = project.targets(*command, "a", "-o", "out").values()
    assert target["notices"][0].endswith("backup.pt, ema, onnx")
    assert tree(project / "out") == PLAIN


def test_large_extras_are_left_out_with_a_notice(project, model):
    project.write("a/corpus.txt", "")
    os.truncate(model / "corpus.txt", limits.SIDE_BYTES + 1)
    for number in range(limits.SIDE_FILES):
        project.write(f"a/images/{number}.txt", "")
    (model / "loop").mkdir()
    (model / "loop/again").symlink_to(model / "loop")
    assert average(project, "a")["notices"] == ["too large to carry along, so left out: corpus.txt, images, loop"]
    assert tree(project / "out") == PLAIN


def test_a_model_folder_that_is_the_project_does_not_carry_its_own_outputs(project):
    tiny_model().save_pretrained(project.root)
    project.manifest("""
        sources: {here: .}
        averages: {mean: {from: here, output: made/mean}}
        exports: {small: {from: mean, format: safetensors, output: small}}
        commands: {list: {needs: [small], run: 'ls small > ${output}', output: list.txt}}
    """)
    assert set(project.states().values()) == {"built"}
    assert set(project.states().values()) == {"fresh"}
    assert tree(project / "small") == PLAIN


def test_a_stage_with_its_weights_in_two_formats_has_one_in_the_output(project, model):
    project.write("a/2_Dense/config.json", "{}")
    save_file({"bias": torch.ones(2)}, model / "2_Dense/model.safetensors")
    torch.save({"bias": torch.zeros(2)}, model / "2_Dense/pytorch_model.bin")
    average(project, "a")
    assert tree(project / "out/2_Dense") == ["config.json", "model.safetensors"]
    assert load_file(project / "out/2_Dense/model.safetensors")["bias"].tolist() == [1, 1]
