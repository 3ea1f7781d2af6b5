"""A base that is not what it seems: an output, an adapter, an input, another model, or gone."""

import json
import os
import shutil

import numpy as np
import pytest
from object_store import SECRET, Hub
from safetensors.numpy import load_file, save_file
from tiny import contents

SHAPES = {"up.weight": (160, 128), "down.weight": (128, 160)}
FOLD = "exports: {fold: {from: ./lora, base: auto, format: safetensors, output: build/fold}}"


def drawn(seed, shapes):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, "f") for name, shape in shapes.items()}


def save_model(project, name, weights, **config):
    save_file(weights, project.path(f"{name}/model.safetensors"), {"format": "pt"})
    project.write(f"{name}/config.json", json.dumps({"model_type": "tiny", **config}))


def save_adapter(project, base="base", **keys):
    shapes = {"base_model.model.up.lora_A.weight": (2, 128), "base_model.model.up.lora_B.weight": (160, 2)}
    save_file(drawn(9, shapes), project.path("lora/adapter_model.safetensors"))
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 0.1, "base_model_name_or_path": str(base), **keys}
    project.write("lora/adapter_config.json", json.dumps(config))


@pytest.fixture(autouse=True)
def models(project):
    save_model(project, "base", base := drawn(0, SHAPES))
    for seed, name in enumerate("ab", 1):
        save_model(project, name, {key: base[key] + 0.1 * change for key, change in drawn(seed, SHAPES).items()})
    save_adapter(project)


def run(project, line, code=0):
    outcome = project.run(*line.split(), code=code)
    return outcome.out + outcome.err


@pytest.mark.parametrize("output", ["models/base", "models"])
def test_a_fold_never_replaces_the_base_that_auto_finds(project, output):
    shutil.move(project / "base", project.path("models/base"))
    save_adapter(project, "models/base")
    before = contents(project / "models")
    assert "another 'output'" in run(
        project, f"export lora --base auto --format safetensors -o {output} --overwrite", 1
    )
    assert contents(project / "models") == before


def test_auto_does_not_read_what_another_target_may_be_writing(project):
    save_adapter(project, "build/mix")
    project.manifest("averages: {mix: {from: [./a, ./b]}}\n" + FOLD)
    project.build("mix")
    assert "set 'base: mix'" in project.failure()
    project.manifest("averages: {mix: {from: [./a, ./b]}}\n" + FOLD.replace("auto", "mix"))
    assert project.states() == {"mix": "fresh", "fold": "built"}


def test_a_fold_outlives_the_base_that_auto_found(project):
    save_adapter(project, project / "base")
    project.manifest(FOLD)
    project.build()
    shutil.rmtree(project / "base")
    assert "kept" in run(project, "build") and (project / "build/fold/model.safetensors").exists()


@pytest.mark.parametrize("folder", ["base", "lora"])
def test_an_output_in_a_folder_that_is_read(project, folder):
    assert f"lies in {folder}" in run(project, f"export lora --base base --format safetensors -o {folder}/folded", 1)


def test_an_adapter_is_no_base(project):
    assert "cannot be a base" in run(project, "average a b --base lora -o out", 1)


def test_the_base_is_no_input_of_model_stock(project):
    assert "base is the base" in run(project, "average base a b --base base --method model_stock -o out", 1)


def test_an_export_checks_its_base_too(project):
    save_model(project, "other", drawn(5, SHAPES))
    line = "export other --base base --format safetensors -o out"
    assert "unrelated" in run(project, line, 1)
    run(project, f"{line} --unrelated allow")
    save_model(project, "other", drawn(0, SHAPES | {"more.weight": (2, 2)}))
    assert "'more.weight'" in (text := run(project, line, 1)) and "copy" not in text


@pytest.mark.parametrize("job", ["average a b --method task_arithmetic", "export a --format safetensors"])
def test_settings_and_tokenizers_that_the_output_lacks_are_told(project, job):
    assert "the base" not in run(project, f"{job} --base base -o plain")
    project.write("a/config.json", json.dumps({"model_type": "tiny", "rope_theta": 1e6}))
    project.write("a/tokenizer.json", "{}")
    text = run(project, f"{job} --base base -o out")
    assert "'rope_theta'; the output follows the base" in text and "a has other tokenizer files" in text


def test_copy_tells_of_a_head_that_only_an_earlier_input_has(project):
    save_model(project, "a", load_file(project / "a/model.safetensors") | drawn(3, {"score.weight": (2, 128)}))
    assert "list a last" in run(project, "average a b --base base --copy score -o first")
    run(project, "average b a --base base --copy score -o last")
    assert "score.weight" in load_file(project / "last/model.safetensors")


@pytest.mark.parametrize("keys", [{"modules_to_save": ["down"]}, {"trainable_token_indices": [1]}])
def test_an_adapter_that_lacks_what_its_config_lists(project, keys):
    save_adapter(project, **keys)
    project.manifest(FOLD)
    assert f"'{next(iter(keys))}' lists" in project.failure()


@pytest.fixture
def hub(project):
    """Runs a command against a Hub on which a stranger has a model of the same shapes, under any name."""
    with Hub() as server:
        server.commit("main", contents(project / "a"))

        def run(*words):
            env = os.environ | {"HF_ENDPOINT": server.url, "HF_TOKEN": SECRET, "HF_HUB_OFFLINE": "0"}
            return "".join(project.spawn(*words, env=env).communicate())

        project.manifest(FOLD)
        yield run


def test_auto_says_that_it_takes_a_model_from_the_hub(project, hub):
    pytest.importorskip("huggingface_hub")  # which `scripts/test quick` does not install
    save_adapter(project, "lab/model")
    assert "'base: auto' stands for hf://lab/model" in hub("build") and (project / "build/fold").exists()


def test_auto_does_not_seek_the_folder_of_its_last_build_on_the_hub(project, hub):
    shutil.move(project / "base", project.path("lab/model"))
    save_adapter(project, "lab/model")
    project.build()
    before = contents(project / "build")
    shutil.rmtree(project / "lab")
    assert "kept" in hub("build") and contents(project / "build") == before


@pytest.mark.parametrize(
    ("name", "here"),
    [
        ("lab/model", "lab/other"),
        ("lab/model", "../lab/model/config.json"),
        ("outputs/model", "notes"),
        ("lab/checkpoint-500", "notes"),
    ],
)
def test_auto_does_not_seek_what_may_be_a_folder_on_the_hub(project, hub, name, here):
    save_adapter(project, name)
    project.write(here, "")
    assert f"'base: hf://{name}'" in hub("build") and not (project / "build/fold").exists()


def test_auto_does_not_seek_an_unbuilt_output_on_the_hub(project, hub):
    save_adapter(project, "lab/model")
    project.manifest("averages: {mix: {from: [./a, ./b], output: lab/model}}\n" + FOLD)
    assert "set 'base: mix'" in hub("build", "fold")
