"""`init merge.yml`: the manifest builds what the real mergekit makes of the config."""

import pytest
import torch
import yaml
from mergekit.config import MergeConfiguration
from mergekit.merge import run_merge
from mergekit.options import MergeOptions
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

TWO = "models: [{model: a, parameters: {weight: 0.7}}, {model: b, parameters: {weight: 0.2}}]\n"
BASED = TWO + "base_model: base\n"
CONFIGS = {
    "linear": TWO + "merge_method: linear",
    "linear with a base": BASED + "merge_method: linear\nparameters: {weight: 0.5, normalize: false}",
    "task_arithmetic": BASED + "merge_method: task_arithmetic\nparameters: {lambda: 0.8}",
    "ties": BASED + "merge_method: ties\nparameters: {density: 0.5, int8_mask: true}",
    "model_stock": "models: [{model: base}, {model: a}, {model: b}]\nbase_model: base\nmerge_method: model_stock",
    "slerp": """
        slices: [{sources: [{model: b, layer_range: [0, 3]}, {model: a, layer_range: [0, 3]}]}]
        merge_method: slerp
        base_model: a
        parameters:
          t: [{filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]}, {filter: mlp, value: [1, 0.2]}, {value: 0.4}]
    """,
    "filters that overlap": """
        models:
          - model: a
            parameters: {weight: [{filter: self_attn, value: 0.9}, {filter: layers.1, value: [0.1, 0.5]}, {value: 0.3}]}
          - model: b
            parameters: {weight: [{filter: q_proj, value: 0}]}
        parameters: {weight: [0.2, 0.6]}
        merge_method: task_arithmetic
        base_model: base
    """,
    "passthrough": "models: [{model: a}]\nmerge_method: passthrough\nout_dtype: bfloat16",
}


def model(seed):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    made = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=20))
    torch.manual_seed(seed)
    for parameter in made.parameters():
        parameter.data += torch.randn_like(parameter) * 0.005 * bool(seed)
    return made


@pytest.fixture
def project(project):
    for seed, name in enumerate(("base", "a", "b")):
        model(seed).save_pretrained(project / name)
    return project


def converted(project, text):
    project.write("merge.yml", text)
    project.run("init", "merge.yml")
    return yaml.safe_load((project / "ckptbuild.yaml").read_text())


@pytest.mark.parametrize("name", CONFIGS)
def test_the_manifest_builds_what_mergekit_does(project, name, monkeypatch):
    converted(project, CONFIGS[name])
    project.build()
    monkeypatch.chdir(project.root)
    config = MergeConfiguration.model_validate(yaml.safe_load((project / "merge.yml").read_text()))
    run_merge(config, "theirs", MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True))
    (theirs,) = (project / "theirs").glob("*.safetensors")
    torch.testing.assert_close(load_file(project / "build/merged/model.safetensors"), load_file(theirs))


@pytest.mark.parametrize(("theirs", "ours"), [("dare_linear", "dare"), ("dare_ties", "dare_ties")])
def test_dare(project, theirs, ours):
    keys = converted(project, BASED + f"merge_method: {theirs}\nparameters: {{density: 0.5}}")["averages"]["merged"]
    assert (keys["method"], keys["density"], keys["normalize"]) == (ours, [0.5, 0.5], False)
    assert project.states() == {"merged": "built"}


def test_a_model_plus_an_adapter_is_a_fold(project):
    folded = []
    for seed, name in enumerate(("one", "two")):
        adapted = get_peft_model(model(seed), LoraConfig(r=2, init_lora_weights=False))
        adapted.save_pretrained(project / name)
        folded.append(adapted.merge_and_unload().state_dict())
    text = "models: [{model: base+one}, {model: {model: a, lora: two}}]\nbase_model: base\n"
    assert len(converted(project, text + "merge_method: task_arithmetic\nparameters: {weight: 0.5}")["exports"]) == 1
    project.build()
    mean = {name: (folded[0][name] + folded[1][name]) / 2 for name in folded[0]}
    torch.testing.assert_close(load_file(project / "build/merged/model.safetensors"), mean)


def test_a_missing_folder_is_not_taken_for_a_hub_model(project):
    project.write("lab/notes.txt", "")
    text = "models: [{model: models/one}, {model: lab/two}]\nmerge_method: linear\nparameters: {weight: 1}"
    assert list(converted(project, text)["sources"].values()) == ["models/one", "lab/two"]


def test_hub_models_and_keys_that_are_left_out(project):
    text = "models: [{model: lab/one@v2}, {model: lab/two}]\nmerge_method: linear\nname: mine\ndtype: half\n"
    manifest = converted(project, text + "parameters: {weight: 1, gamma: 2}")
    assert list(manifest["sources"].values()) == ["hf://lab/one@v2", "hf://lab/two"]
    assert manifest["averages"]["merged"]["dtype"] == "float16"
    assert "left out: 'gamma', 'name'" in (project / "ckptbuild.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BASED + "merge_method: della\ntokenizer_source: union", "the method 'della', 'tokenizer_source: union'"),
        (BASED + "merge_method: ties\nparameters: {rescale: true}", "'rescale: True'"),
        (BASED + "merge_method: model_stock\nparameters: {filter_wise: true}", "'filter_wise: True'"),
        ("merge_method: passthrough\nslices: [{sources: [{model: a, layer_range: [0, 2]}]}]", "drop layers"),
        ("merge_method: passthrough\nslices: [&a {sources: [{model: a, layer_range: [0, 3]}]}, *a]", "stack"),
        (TWO + "merge_method: ties", "no 'base_model'"),
        (BASED + "merge_method: slerp\nparameters: {t: 0.5}", "cannot take 3"),
        (BASED + "merge_method: ties\nparameters: {density: 0}", "'density' is out of range"),
        ("merge_method: linear\nmodels: [{model: a}]", "'weight' is not set"),
        ("merge_method: linear\nmodels: [{modle: a}]", "it lacks 'model'"),
        ("merge_method: linear\nmodels: 3", "not a mergekit config"),
        ("merge_method: linear\n---\nmerge_method: ties", "of one merge"),
        ("lr: 0.1", "no 'merge_method'"),
    ],
)
def test_what_cannot_be_expressed_is_named(project, text, words):
    project.write("merge.yml", text)
    assert words in project.run("init", "merge.yml", code=2).err
    assert not (project / "ckptbuild.yaml").exists()
