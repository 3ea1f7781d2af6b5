"""Adapters folded into their base, judged by the logits of the unmerged PEFT model."""

import copy
import json
import os
import re
import shutil
from collections import OrderedDict
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from object_store import SECRET, Hub, contents
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from trainer_runs import TOKENS, WORDS, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": len(WORDS), "num_key_value_heads": 2, "pad_token_id": 0}
TEXT |= {"bos_token_id": 0, "eos_token_id": 0}
IMAGES = SIZES | {"image_size": 8, "patch_size": 4}
PIXELS = torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)


def causal(kind, **keys):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **TEXT | keys))


def llava():
    text, vision = hf.LlamaConfig(**TEXT), hf.CLIPVisionConfig(**IMAGES)
    keys = {"image_token_index": 12, "vision_feature_layer": -1}
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(text_config=text, vision_config=vision, **keys))


MODELS = {
    "gpt2": tiny_model,
    "llama": lambda: causal("llama", tie_word_embeddings=False),
    "tied": lambda: causal("llama", tie_word_embeddings=True),
    "gemma": lambda: causal("gemma", head_dim=8),
    "neox": lambda: causal("gpt_neox"),
    "mixtral": lambda: causal("mixtral", num_local_experts=3),
    "square experts": lambda: causal("mixtral", num_local_experts=3, intermediate_size=8),
    "qwen3_moe": lambda: causal("qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=12),
    "gpt_oss": lambda: causal("gpt_oss", num_local_experts=3, num_experts_per_tok=2, intermediate_size=16, head_dim=8),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**IMAGES)),
    "llava": llava,
}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
KINDS = {
    "linear": ("llama", {"target_modules": "all-linear"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"]}),
    "square conv1d": ("gpt2", {"target_modules": ["attn.c_proj"]}),
    "square conv1d and the head": ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}),
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"layers\.1\..*": 11}}),
    "some layers": ("llama", {"layers_to_transform": [1]}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "scaled embedding": ("gemma", {"target_modules": ["embed_tokens"]}),
    "dora": ("llama", {"target_modules": ["q_proj", "up_proj", "embed_tokens"], "use_dora": True}),
    "dora on conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "lora_bias": ("gpt2", {"target_modules": ["c_fc"], "lora_bias": True}),
    "biases": ("gpt2", {"target_modules": ["c_fc"], "bias": "all"}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied table": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied head": ("tied", {"target_modules": ["lm_head"]}),
    "saved tied table": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "saved tied head": ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["lm_head"]}),
    "kept tie": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved tie": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("llama", {"trainable_token_indices": [6, 2]}),
    "tied tokens": ("tied", {"trainable_token_indices": [6, 2]}),
    "other tokens in the head": ("tied", {"trainable_token_indices": {"embed_tokens": [2], "lm_head": [3, 4]}}),
    "renamed head": ("neox", {"target_modules": r".*(query_key_value|embed_out|lm_head)"}),
    "experts": ("mixtral", EXPERTS | {"rank_pattern": {"down_proj": 2}}),
    "experts by their old names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "square experts": ("square experts", EXPERTS),
    "other experts": ("qwen3_moe", EXPERTS),
    "transposed experts": ("gpt_oss", EXPERTS),
    "bert": ("bert", {"target_modules": ["query", "dense"]}),
    "vit": ("vit", {"target_modules": ["q_proj", "fc2", "projection"], "modules_to_save": ["classifier"]}),
    "llava": ("llava", {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["multi_modal_projector"]}),
}


def adapt(model, folder, seed=1, embeddings="auto", **options):
    """Saves an adapter whose trainable values have all moved, and gives its model."""
    torch.manual_seed(seed)
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**{"r": 3, "lora_alpha": 5} | options))
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += torch.randn_like(parameter) * 0.2 * parameter.requires_grad
    adapted.save_pretrained(folder, save_embedding_layers=embeddings)
    return adapted.eval()


def based(project, name="llama"):
    torch.manual_seed(0)
    (model := MODELS[name]()).save_pretrained(project / "base")
    return model.eval()


def logits(model):
    inputs = {"vit": {"pixel_values": PIXELS}}.get(model.config.model_type, {"input_ids": TOKENS})
    if model.config.model_type == "llava":
        inputs = {"input_ids": torch.tensor([[1, 12, 12, 12, 12, 2]]), "pixel_values": PIXELS}
    with torch.no_grad():
        return model(**inputs).logits


def fold(project, *flags, code=0):
    return project.run("export", "adapter", "--base", "base", "--format", "safetensors", "-o", "out", *flags, code=code)


def assert_same(folder, kind, adapted):
    loaded, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    torch.testing.assert_close(logits(loaded), logits(adapted), rtol=1e-4, atol=1e-5)
    return loaded


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(project, kind):
    name, options = KINDS[kind]
    model = based(project, name)
    adapted = adapt(model, project / "adapter", **options)
    assert (logits(adapted) - logits(model)).abs().max() > 5e-4
    assert "no factors" not in fold(project).err
    assert_same(project / "out", type(model), adapted)


@pytest.mark.parametrize(
    ("name", "options", "lost"),
    [
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.lora"),
        ("llama", {"target_modules": ["q_proj", "v_proj"]}, "v_proj"),
        ("llama", {"target_modules": r"model\.(embed_tokens|.*q_proj)"}, "embed_tokens"),
        ("llama", {"target_modules": ".*_proj", "exclude_modules": ["k_proj"]}, "1.mlp.up_proj"),
        ("llama", {"layers_to_transform": [1]}, "v_proj"),
        ("tied", {"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ("gpt2", {"target_modules": ["c_proj"]}, "mlp.c_proj"),
        ("bert", {"target_modules": ["query", "value"]}, "value"),
        ("vit", {"target_modules": ["q_proj", "fc2"]}, "fc2"),
        ("llava", {"target_modules": r"model\.language_model\..*[qv]_proj"}, "v_proj"),
        ("mixtral", EXPERTS, "experts.base_layer"),
        ("gpt_oss", EXPERTS, "layers.1"),
    ],
    ids=str,
)
def test_factors_that_the_config_calls_for_and_the_file_lacks(project, name, options, lost):
    adapt(model := based(project, name), project / "adapter", **options)
    assert "no factors" not in fold(project).err
    file = project / "adapter/adapter_model.safetensors"
    save_file({key: tensor for key, tensor in load_file(file).items() if lost not in key}, file)
    with pytest.warns(UserWarning, match="missing adapter keys"):
        PeftModel.from_pretrained(model, project / "adapter")
    assert "but it has no factors for it" in fold(project, code=1).err


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_adapter_of_every_linear_layer_lacks_nothing(project, name):
    adapted = adapt(model := based(project, name), project / "adapter", target_modules="all-linear")
    assert "no factors" not in fold(project).err
    assert_same(project / "out", type(model), adapted)


def test_a_target_that_the_model_lacks_needs_no_factors(project):
    adapt(based(project), project / "adapter", target_modules=["q_proj", "c_attn", "proj"])
    assert "no factors" not in fold(project).err


def test_a_part_of_the_base_that_was_not_loaded_for_training(project):
    based(project, "bert")
    model = hf.AutoModelForTokenClassification.from_pretrained(project / "base")
    adapted = adapt(model, project / "adapter", task_type="TOKEN_CLS", target_modules=["dense"])
    assert "no factors for cls.predictions.transform.dense.weight" in fold(project).err
    assert_same(project / "out", type(model), adapted)


@pytest.mark.parametrize("name", ["llama", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [2, 14]},
    ],
    ids=str,
)
def test_a_larger_vocabulary(project, name, options):
    model, tokenizer = based(project, name), tiny_tokenizer()
    tokenizer.save_pretrained(project / "base")
    tokenizer.add_tokens(["bird", "flew"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = adapt(model, project / "adapter", embeddings=True, **options)
    tokenizer.save_pretrained(project / "adapter")
    fold(project)
    loaded = assert_same(project / "out", type(model), adapted)
    assert loaded.config.vocab_size == len(hf.AutoTokenizer.from_pretrained(project / "out")) == 15
    assert loaded.config.tie_word_embeddings == (
        name == "tied" and not {"modules_to_save", "target_modules"} & {*options}
    )


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_new_classifier(project, name):
    based(project, name)
    model = hf.AutoModelForSequenceClassification.from_pretrained(project / "base", num_labels=3)
    saved = ["pooler"] if name == "bert" else []
    adapted = adapt(model, project / "adapter", task_type="SEQ_CLS", modules_to_save=saved)
    fold(project)
    assert_same(project / "out", type(model), adapted)


@pytest.mark.parametrize("targets", [["c_attn"], ["c_attn", "wte"]])
@pytest.mark.parametrize("form", ["no prefix", "pickle", "shards"])
def test_other_forms_of_base(project, form, targets):
    model = tiny_model().eval()
    if form == "pickle":
        model.config.save_pretrained(project / "base")
        torch.save(model.state_dict(), project / "base/pytorch_model.bin")
    elif form == "shards":
        model.save_pretrained(project / "base", max_shard_size="10KB")
    else:
        model.transformer.save_pretrained(project / "base")
    adapted = adapt(model, project / "adapter", target_modules=targets)
    fold(project)
    assert_same(project / "out", type(model), adapted)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolutions_in_a_plain_file(project, axes, dora):
    kind = getattr(nn, f"Conv{axes}d")
    model = nn.Sequential(OrderedDict(wide=kind(3, 40, 3), point=kind(40, 5, 1)))
    torch.save({"model": model.state_dict(), "epoch": 3}, project / "base.pt")
    adapted = adapt(model, project / "adapter", target_modules=["wide", "point"], use_dora=dora)
    project.run("export", "adapter", "--base", "base.pt", "-o", "out.pt")
    model.load_state_dict(torch.load(project / "out.pt"))
    inputs = torch.randn(2, 3, *[4] * axes)
    torch.testing.assert_close(model(inputs), adapted(inputs))


def test_multihead_attention(project):
    model = nn.TransformerEncoderLayer(8, 2, 12, dropout=0)
    save_file(model.state_dict(), project / "base.safetensors")
    adapted = adapt(model, project / "adapter", target_modules=["self_attn"])
    project.run("export", "adapter", "--base", "base.safetensors", "-o", "out.pt")
    model.load_state_dict(torch.load(project / "out.pt"))
    torch.testing.assert_close(model(inputs := torch.randn(3, 2, 8)), adapted(inputs))


def test_rename_places_what_nothing_else_does(project):
    model = based(project)
    adapted = adapt(model, project / "adapter")
    file = project / "adapter/adapter_model.safetensors"
    save_file({name.replace("self_attn", "mixer"): tensor for name, tensor in load_file(file).items()}, file)
    assert re.search(r"mixer\.q_proj\.lora_A\.weight' has no place", fold(project, code=1).err)
    project.manifest(
        "exports: {out: {from: adapter/, base: base/, format: safetensors, output: out, rename: {mixer: self_attn}}}"
    )
    assert not project.build()["out"]["notices"]
    assert_same(project / "out", type(model), adapted)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"init_lora_weights": name}, name) for name in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")),
        ({"alora_invocation_tokens": [2]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"peft_type": "LOHA"}, "LOHA"),
        ({"r": 4}, r"lora_A.weight' is float32 \[3, 16\], which at rank 4 does not fit"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"rank_pattern": {"(": 2}}, "adapter_config.json"),
        ({"modules_to_save": 3, "lora_alpha": "much"}, "adapter_config.json"),
    ],
    ids=str,
)
def test_what_cannot_be_folded(project, options, words):
    adapt(based(project), project / "adapter")
    edit(project / "adapter/adapter_config.json", **options)
    assert re.search(words, fold(project, code=1).err) and not (project / "out").exists()


def test_another_kind_of_adapter(project):
    get_peft_model(based(project), peft.IA3Config()).save_pretrained(project / "adapter")
    assert "'peft_type' is IA3" in fold(project, code=1).err


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"num_hidden_layers": 1}, r"layers\.1\.self_attn\.q_proj\.lora_A\.weight' has no place"),
        ({"num_hidden_layers": 3}, r"layers\.2\.self_attn\.q_proj\.weight' of base, but it has no factors"),
        ({"hidden_size": 32}, r"q_proj\.lora_A\.weight' is float32 \[3, 16\]"),
        ({"num_key_value_heads": 1}, r"v_proj\.lora_B\.weight' is float32 \[16, 3\]"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
    ],
    ids=str,
)
def test_a_base_that_does_not_fit(project, keys, words):
    adapt(MODELS["llama"](), project / "adapter")
    causal("llama", **keys).save_pretrained(project / "base")
    assert re.search(words, fold(project, code=1).err)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("q_proj.lora_B.weight", None, "lora_B is missing"),
        ("q_proj.lora_E", torch.ones(3), "lora_E' has no place"),
        ("gate.weight", torch.ones(3), "gate.weight' has no place"),
        ("o_proj.weight", torch.ones(3, 16), "does not fit"),
        ("q_proj.lora_B.weight", torch.full((16, 3), torch.nan), "holds a NaN"),
        ("q_proj.lora_B.weight", torch.full((16, 3), torch.inf), "holds a NaN"),
        ("q_proj.lora_B.weight", torch.ones(16, 3, dtype=torch.int32), "int32"),
    ],
)
def test_a_tensor_that_does_not_belong(project, name, value, words):
    adapt(based(project), project / "adapter")
    file = project / "adapter/adapter_model.safetensors"
    tensors = load_file(file) | {f"base_model.model.model.layers.0.self_attn.{name}": value}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)
    assert words in fold(project, code=1).err and not (project / "out").exists()


def test_the_file_of_an_adapter_is_not_enough(project):
    adapt(based(project), project / "adapter")
    shutil.copy(project / "adapter/adapter_model.safetensors", project / "loose.safetensors")
    assert "adapter_config" in project.run("export", "loose.safetensors", "--base", "base", "-o", "o.pt", code=1).err


def test_a_tie_that_cannot_be_undone(project):
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=13, d_model=8, d_ff=8, num_layers=1, d_kv=4))
    model.save_pretrained(project / "base")
    adapt(model, project / "adapter", target_modules=["lm_head"])
    assert "cannot be undone" in fold(project, code=1).err


def test_another_base_of_the_same_shapes(project):
    tiny_model(1).save_pretrained(project / "trained-on")
    adapt(based(project, "gpt2"), project / "adapter")
    edit(project / "adapter/adapter_config.json", base_model_name_or_path="trained-on")
    assert "trained on trained-on, and base is another" in fold(project, code=1).err
    fold(project, "--unrelated", "allow")
    shutil.copytree(project / "base", project / "trained-on", dirs_exist_ok=True)
    assert "trained on" not in fold(project).err


def test_auto_takes_the_folder_that_the_adapter_names(project):
    model = based(project)
    adapted = adapt(model, project / "adapter")
    project.manifest("exports: {out: {from: adapter/, base: auto, format: safetensors, output: out}}")
    assert "names no folder or Hub model" in project.failure()
    edit(project / "adapter/adapter_config.json", base_model_name_or_path="/gone/base")
    assert "/gone/base, is no folder here" in project.failure()
    edit(project / "adapter/adapter_config.json", base_model_name_or_path="base")
    assert project.states() == {"out": "built"} and project.states() == {"out": "fresh"}
    assert_same(project / "out", type(model), adapted)
    project.run("status", "--check", "--lock-only")
    edit(project / "adapter/adapter_config.json", lora_alpha=9)
    project.run("status", "--check", "--lock-only", code=3)
    assert project.states() == {"out": "built"}
    assert_same(project / "out", type(model), PeftModel.from_pretrained(model, project / "adapter"))


def test_a_base_on_the_hub(project):
    model = based(project)
    adapted = adapt(model, project / "adapter")
    with Hub() as hub:
        hub.commit("v1", contents(project / "base"))

        def run(name, base):
            edit(project / "adapter/adapter_config.json", base_model_name_or_path=name, revision="v1")
            flags = ("--base", base, "--format", "safetensors", "-o", "out")
            env = os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": SECRET}
            return project.spawn("export", "adapter", *flags, env=env).communicate()

        assert "another base model" in run("lab/other", "hf://lab/model@v1")[1]
        assert "stands for hf://lab/model@v1" in run("lab/model", "auto")[1]
    assert_same(project / "out", type(model), adapted)


def test_little_of_a_small_update_survives_bfloat16(project):
    model = MODELS["llama"]().bfloat16()
    model.save_pretrained(project / "base")
    adapt(model, project / "adapter", lora_alpha=5)
    assert re.search(r"about (99|100)% .* survives rounding to bfloat16$", fold(project).err, re.M)
    edit(project / "adapter/adapter_config.json", lora_alpha=0.001)
    assert re.search(r"about [0-5]?\d% .*'dtype: float32' keeps it", fold(project).err)
    assert "survives" not in fold(project, "--dtype", "float32").err
    assert_same(project / "out", type(model), PeftModel.from_pretrained(model.float(), project / "adapter"))


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "embed_tokens"]])
def test_adapters_and_full_models_are_merged_alike(project, targets):
    model = based(project, "tied")
    adapt(model, project / "adapter", target_modules=targets, use_dora=True)
    adapt(model, project / "second", seed=2, r=5).merge_and_unload().save_pretrained(project / "full")
    fold(project)
    project.run("average", "adapter", "second", "full", "--base", "base", "-o", "mix")
    one, other, mix = (type(model).from_pretrained(project / name).state_dict() for name in ("out", "full", "mix"))
    torch.testing.assert_close(dict(mix), {name: (one[name] + 2 * other[name]) / 3 for name in one})


@pytest.mark.parametrize("options", [{"trainable_token_indices": [2]}, {"target_modules": ["wte"]}], ids=str)
def test_a_tied_head_that_is_stored_as_a_copy(project, options):
    model = based(project, "gpt2")
    config = json.loads((project / "base/config.json").read_text())
    project.write("base/config.json", json.dumps({k: v for k, v in config.items() if k != "tie_word_embeddings"}))
    save_file({name: t.clone() for name, t in model.state_dict().items()}, project / "base/model.safetensors")
    adapted = adapt(model, project / "adapter", **options)
    fold(project)
    assert assert_same(project / "out", type(model), adapted).config.tie_word_embeddings != (
        "target_modules" in options
    )


def test_key_chooses_the_state_dict_of_the_base(project):
    model, ema = (nn.Sequential(OrderedDict(layer=nn.Linear(4, 4))) for _ in range(2))
    torch.save({"model": model.state_dict(), "ema": ema.state_dict()}, project / "base.pt")
    adapted = adapt(ema, project / "adapter", target_modules=["layer"])
    project.run("export", "adapter", "--base", "base.pt", "--key", "ema", "-o", "out.pt")
    model.load_state_dict(torch.load(project / "out.pt"))
    torch.testing.assert_close(model(inputs := torch.randn(3, 4)), adapted(inputs))


def test_qwen2_vl(project):
    text = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
    model = hf.Qwen2VLForConditionalGeneration(hf.Qwen2VLConfig(text_config=text, vision_config=vision))
    model.save_pretrained(project / "base")
    adapted = adapt(model, project / "adapter", target_modules=["v_proj", "qkv"])
    fold(project)
    loaded = assert_same(project / "out", type(model), adapted)
    torch.testing.assert_close(loaded.state_dict(), adapted.merge_and_unload().state_dict())


def test_a_hub_style_base_and_an_untied_fold_merge(project):
    model = tiny_model().eval()
    model.transformer.save_pretrained(project / "base")
    adapted = adapt(model, project / "adapter", target_modules=["c_attn", "wte"])
    project.run("average", "adapter", "--base", "base", "--method", "task_arithmetic", "-o", "mix")
    assert_same(project / "mix", type(model), adapted)


def test_the_guide_runs(project):
    guide = (Path(__file__).parents[2] / "docs/adapters.md").read_text()
    (model := MODELS["llama"]().eval()).save_pretrained(project / "models/llama")
    math, _ = (adapt(model, project / f"runs/{name}", seed) for seed, name in enumerate(("math", "code")))
    for name in ("math", "code"):
        edit(project / f"runs/{name}/adapter_config.json", base_model_name_or_path="models/llama")
    project.write("merge.yml", "{merge_method: passthrough, models: [{model: models/llama+runs/math}]}")
    for line in re.findall(r"^ckptbuild.*", "".join(re.findall(r"```sh\n(.*?)```", guide, re.S)), re.M):
        project.run(*line.split()[1:])
    project.manifest(re.search(r"```yaml\n(.*?)```", guide, re.S)[1])
    assert_same(project / "build/merged", type(model), math)
    project.build()
    for folder in ("math-model", "math-float32", "build/model"):
        assert_same(project / folder, type(model), math)
