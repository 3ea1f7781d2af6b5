"""LoRA adapters, judged by the update that PEFT applies once it has loaded them."""

import json
import os
import shutil

import pytest
import torch
from peft import IA3Config, LoHaConfig, LoKrConfig, LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from trainer_runs import TOKENS, assert_equal, mean_of, tiny_model, train
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapted(seed, **options):
    model = tiny_model()
    torch.manual_seed(seed)
    defaults = {"r": 2, "lora_alpha": 4, "target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}
    return get_peft_model(model, LoraConfig(**defaults | options))


def save(folder, seed, **options):
    """An adapter whose trainable values are all random, since a new one has no effect."""
    model = adapted(seed, **options)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder, save_embedding_layers=False)


def load(folder):
    return PeftModel.from_pretrained(tiny_model(), folder).eval()


def updates(folder):
    layers = {name: layer for name, layer in load(folder).named_modules() if isinstance(layer, LoraLayer)}
    return {name: layer.get_delta_weight("default").detach().double() for name, layer in layers.items()}


def assert_update_is(folder, parts, shares):
    each = [updates(part) for part in parts]
    expected = {name: sum(share * one[name] for share, one in zip(shares, each, strict=True)) for name in each[0]}
    assert expected and all(update.abs().max() > 1e-3 for update in expected.values())
    torch.testing.assert_close(updates(folder), expected, rtol=1e-5, atol=1e-6)


def config_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    for seed in (1, 2, 3):
        train(adapted(seed), folder / f"seed{seed}", max_steps=6, save_steps=2, seed=seed)
    return folder


@pytest.fixture
def runs(project, trained):
    return shutil.copytree(trained, project / "runs")


def test_adapters_of_one_run_are_averaged_factor_by_factor(project, runs):
    project.run("init", "runs/seed1")
    project.build()
    saved = [runs / f"seed1/checkpoint-{step}" for step in (2, 4, 6)]
    factors = [{n: p for n, p in load(folder).state_dict().items() if "lora_" in n} for folder in saved]
    actual = load(project / "build/last5").state_dict()
    assert_equal({name: actual[name] for name in factors[0]}, mean_of(factors))
    assert config_of(project / "build/last5") == config_of(saved[-1])
    assert "optimizer.pt" not in os.listdir(project / "build/last5")


@pytest.mark.parametrize("steps", [(6, 6, 6), (2, 4, 6)])
def test_adapters_of_different_runs_give_the_mean_update(project, runs, steps):
    parts = [runs / f"seed{seed}/checkpoint-{step}" for seed, step in enumerate(steps, 1)]
    assert "joined" in project.run("average", *parts, "-o", "soup").err
    assert_update_is(project / "soup", parts, [1 / 3] * 3)
    assert config_of(project / "soup")["r"] == 6


def test_the_averages_of_runs_are_joined_too(project, runs):
    project.manifest("""
        sources: {one: runs/seed1, two: runs/seed2}
        averages:
          first: {from: one}
          second: {from: two}
          soup: {from: [first, second]}
    """)
    project.build()
    assert_update_is(project / "build/soup", [project / "build/first", project / "build/second"], [0.5, 0.5])


KINDS = {
    "ranks": [{"r": 1}, {"r": 5}, {"r": 2}],
    "alphas": [{"lora_alpha": 1}, {"lora_alpha": 32}, {"lora_alpha": 2.5}],
    "rslora": [{"use_rslora": True, "r": 3}, {}, {"use_rslora": True, "r": 4}],
    "rank_pattern": [{"rank_pattern": {"c_fc": 4}}, {}, {"rank_pattern": {r"h\.1\.attn\.c_attn": 1}}],
    "alpha_pattern": [
        {"alpha_pattern": {"^transformer.h.0.*": 9}},
        {"use_rslora": True},
        {"alpha_pattern": {"c_fc": 1}},
    ],
    "patterns with rslora": [{"rank_pattern": {"c_fc": 4}, "alpha_pattern": {"c_fc": 3}, "use_rslora": True}, {}, {}],
    "embeddings": [{"target_modules": ["wpe", "c_fc"], "r": rank} for rank in (1, 2, 3)],
}


@pytest.mark.parametrize("kind", KINDS)
def test_unlike_adapters_give_the_weighted_mean_update(project, kind):
    for seed, (name, options) in enumerate(zip("abc", KINDS[kind], strict=True)):
        save(project / name, seed, **options)
    project.run("average", "a", "b", "c", "--method", "weighted", "--weights", "3,-1,2", "-o", "soup")
    assert_update_is(project / "soup", [project / name for name in "abc"], [0.75, -0.25, 0.5])


def test_a_joined_adapter_predicts_as_the_mean_of_the_merged_models(project):
    for seed, name in enumerate("ab"):
        save(project / name, seed, r=2 + seed, modules_to_save=["ln_f"], bias="lora_only")
    project.run("average", "a", "b", "-o", "soup")
    expected = tiny_model().eval()
    expected.load_state_dict(mean_of([load(project / name).merge_and_unload().state_dict() for name in "ab"]))
    torch.testing.assert_close(load(project / "soup")(TOKENS).logits, expected(TOKENS).logits)


def test_updates_can_be_added_and_subtracted(project):
    for seed, name in enumerate("ab"):
        save(project / name, seed)
    project.manifest("""
        sources: {pair: [a, b]}
        averages: {gap: {from: pair, method: weighted, weights: [1, -1], normalize: false}}
    """)
    project.build()
    assert_update_is(project / "build/gap", [project / "a", project / "b"], [1, -1])


def test_an_older_adapters_config_is_an_input(project):
    for seed, name in enumerate("ab"):
        save(project / name, seed)
    project.run("average", "a", "b", "-o", "soup")
    project.write("a/adapter_config.json", json.dumps(config_of(project / "a") | {"lora_alpha": 64}))
    project.run("average", "a", "b", "-o", "soup")
    assert_update_is(project / "soup", [project / "a", project / "b"], [0.5, 0.5])


def test_an_export_is_one_file_that_peft_loads(project, runs):
    project.run("export", "runs/seed1", "--format", "safetensors", "--shard-size", 100, "-o", "adapter")
    assert_update_is(project / "adapter", [runs / "seed1/checkpoint-6"], [1])


def test_adapters_that_are_not_factored_are_simply_averaged(project):
    for value, name in ((1.0, "a"), (2.0, "b")):
        model = get_peft_model(tiny_model(), IA3Config(task_type="CAUSAL_LM", fan_in_fan_out=True))
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            torch.nn.init.constant_(parameter, value)
        model.save_pretrained(project / name)
    project.run("average", "a", "b", "-o", "soup")
    scales = [scale for name, scale in load(project / "soup").state_dict().items() if "ia3" in name]
    assert len(scales) == len(load_file(project / "a/adapter_model.safetensors"))
    assert all((scale == 1.5).all() for scale in scales)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"use_dora": True}, {"use_dora": True}, "only plain LoRA"),
        ({"init_lora_weights": "pissa"}, {}, "'init_lora_weights' is pissa"),
        ({}, {"init_lora_weights": "olora"}, "'init_lora_weights' is olora"),
        ({"trainable_token_indices": [1]}, {"trainable_token_indices": [2]}, "trainable_token_indices"),
        ({"target_modules": ["c_attn"]}, {}, "c_fc"),
        ({}, {"target_modules": ["c_attn"]}, "c_fc"),
    ],
)
def test_adapters_that_cannot_be_joined_are_refused(project, first, second, message):
    save(project / "a", 1, **first)
    save(project / "b", 2, **second)
    assert message in project.run("average", "a", "b", "-o", "soup", code=1).err
    assert not (project / "soup").exists()


@pytest.mark.parametrize("change", [{"r": 0}, {"r": 3}, {"lora_alpha": None}, {"rank_pattern": {"(": 2}}])
def test_a_config_that_does_not_fit_its_factors_is_refused(project, change):
    for seed, name in enumerate("ab"):
        save(project / name, seed)
    project.write("a/adapter_config.json", json.dumps(config_of(project / "a") | change))
    assert "a/adapter_config.json" in project.run("average", "a", "b", "-o", "soup", code=1).err


def test_a_joined_adapter_needs_a_folder(project):
    for seed, name in enumerate("ab"):
        save(project / name, seed)
    assert "folder" in project.run("average", "a", "b", "-o", "soup.safetensors", code=1).err


@pytest.mark.parametrize(
    ("names", "rank"),
    [
        (["epoch1-step10", "epoch2-step20"], 2),
        (["seed1-step10", "seed2-step20"], 4),
        (["lr1e-4_epoch3", "lr2e-4_epoch5"], 4),
        (["one/checkpoint-1", "two/checkpoint-2"], 4),
    ],
)
def test_one_run_is_one_folder_and_names_that_differ_only_in_step(project, names, rank):
    for seed, name in enumerate(names):
        save(project / name, seed)
    project.run("average", *names, "-o", "soup")
    assert config_of(project / "soup")["r"] == rank


def test_a_module_whose_name_ends_another_keeps_its_own_rank(project):
    def model():
        torch.manual_seed(0)
        layers = {name: torch.nn.Linear(3, 3) for name in ("head", "other")}
        return torch.nn.ModuleDict(layers | {"inner": torch.nn.ModuleDict({"head": torch.nn.Conv2d(3, 3, 2)})})

    def merged(name):
        return PeftModel.from_pretrained(model(), project / name).merge_and_unload().state_dict()

    for seed, name in enumerate("ab"):
        base = model()
        torch.manual_seed(seed + 1)
        options = {"target_modules": ["head", "other"], "rank_pattern": {"^head": 3}, "init_lora_weights": False}
        get_peft_model(base, LoraConfig(r=2, **options)).save_pretrained(project / name)
    project.run("average", "a", "b", "-o", "soup")
    torch.testing.assert_close(dict(merged("soup")), mean_of([merged("a"), merged("b")]))


def test_factors_without_a_config_are_averaged_only_within_a_run(project, runs):
    project.run("average", "runs/seed1/*/adapter_model.safetensors", "-o", "one.safetensors")
    files = [load_file(runs / f"seed1/checkpoint-{step}/adapter_model.safetensors") for step in (2, 4, 6)]
    assert_equal(load_file(project / "one.safetensors"), mean_of(files))
    refusal = project.run("average", "runs/*/checkpoint-6/adapter_model.safetensors", "-o", "all.safetensors", code=1)
    assert "LoRA factors of different runs" in refusal.err


def test_other_factored_adapters_of_different_runs_are_refused(project):
    for name in "ab":
        base = torch.nn.Sequential(torch.nn.Linear(3, 3))
        get_peft_model(base, LoHaConfig(r=2, target_modules=["0"])).save_pretrained(project / name)
    assert "'peft_type' is LOHA" in project.run("average", "a", "b", "-o", "soup", code=1).err


def test_a_running_average_takes_adapters_of_one_run_only(project, runs):
    project.manifest("""
        sources: {one: runs/seed1, mixed: [runs/seed1/checkpoint-2, runs/seed2/checkpoint-4]}
        averages: {plain: {from: one}, sound: {from: one, running: true}, unsound: {from: mixed, running: true}}
    """)
    assert project.states("-k", code=1) == {"plain": "built", "sound": "built", "unsound": "failed"}
    assert_update_is(project / "build/sound", [project / "build/plain"], [1])


def join_and_compare(project, base, options):
    """PEFT merges the joined adapter, and each input, into the base."""

    def merged(name):
        return PeftModel.from_pretrained(base(), project / name).merge_and_unload().state_dict()

    for seed, (name, own) in enumerate(zip("ab", options, strict=True)):
        model = base()
        torch.manual_seed(seed + 1)
        get_peft_model(model, LoraConfig(init_lora_weights=False, **own)).save_pretrained(project / name)
    project.run("average", "a", "b", "--method", "weighted", "--weights", "3,1", "-o", "soup")
    first, second = merged("a"), merged("b")
    assert max((first[name] - second[name]).abs().max() for name in first) > 0.01
    torch.testing.assert_close(dict(merged("soup")), mean_of([first] * 3 + [second]), rtol=1e-4, atol=1e-5)


def mixture(kind):
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    sizes |= {
        "mixtral": {"num_local_experts": 3},
        "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 8},
        "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
        "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
        | dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 4)
        | {"n_group": 1, "topk_group": 1},
    }[kind]
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))


@pytest.mark.parametrize("ranks", [(2, 2), (1, 3)])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_all_linear_on_a_mixture_of_experts_is_joined(project, kind, ranks):
    join_and_compare(project, lambda: mixture(kind), [{"target_modules": "all-linear", "r": rank} for rank in ranks])


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"alpha_pattern": {"down_proj": 32}}, {"alpha_pattern": {"down_proj": 32}}),
        ({"alpha_pattern": {"experts.gate_up_proj": 1}}, {"r": 3, "use_rslora": True}),
        ({"rank_pattern": {"down_proj": 4}}, {"alpha_pattern": {r"layers\.1\..*": 5}}),
    ],
)
@pytest.mark.parametrize("prefix", ["mlp.experts.", ""])
def test_stacks_of_experts_are_joined(project, kind, first, second, prefix):
    targets = {"target_modules": ["q_proj"], "target_parameters": [prefix + "gate_up_proj", prefix + "down_proj"]}
    join_and_compare(project, lambda: mixture(kind), [targets | {"r": 2} | own for own in (first, second)])


def two_parameters():
    torch.manual_seed(0)
    inner = torch.nn.Module()
    inner.second, inner.first = (torch.nn.Parameter(torch.randn(5, 5)) for _ in range(2))
    return torch.nn.ModuleDict({"inner": inner})


def test_parameters_in_an_unknown_order_are_joined_unless_it_matters(project):
    targets = {"r": 2, "target_modules": [], "target_parameters": ["inner.first", "inner.second"]}
    join_and_compare(project, two_parameters, [targets | {"alpha_pattern": {"first": 32}}] * 2)
    project.write("a/adapter_config.json", json.dumps(config_of(project / "a") | {"alpha_pattern": {}}))
    assert "nothing says which of" in project.run("average", "a", "b", "-o", "soup", code=1).err


def test_adapters_for_different_base_models_are_refused(project):
    for seed, name in enumerate("ab"):
        save(project / name, seed)
        config = config_of(project / name) | {"base_model_name_or_path": f"models/{name}"}
        project.write(f"{name}/adapter_config.json", json.dumps(config))
    assert "another base model" in project.run("average", "a", "b", "-o", "soup", code=1).err
    project.run("average", "a", "b", "--unrelated", "allow", "-o", "soup")
    assert_update_is(project / "soup", [project / "a", project / "b"], [0.5, 0.5])


@pytest.mark.parametrize("config", [LoHaConfig, LoKrConfig])
def test_other_factors_without_their_config_are_refused(project, config):
    for seed, name in enumerate("ab"):
        torch.manual_seed(seed)
        base = torch.nn.Sequential(torch.nn.Linear(32, 32))
        get_peft_model(base, config(r=2, target_modules=["0"], init_weights=False)).save_pretrained(project / name)
    refusal = project.run("average", "*/adapter_model.safetensors", "-o", "soup.safetensors", code=1)
    assert "factors of different runs" in refusal.err


@pytest.mark.parametrize("names", [("lora_unet_q.lora_down.weight", "lora_unet_q.lora_up.weight"), ("q.U", "q.V")])
def test_factors_of_any_name_are_never_averaged_in_silence(project, names):
    torch.manual_seed(0)
    down, up = torch.randn(4, 32), torch.randn(32, 4)
    ups = {"one": up, "later": up + 0.1 * torch.randn(32, 4), "same_seed": torch.randn(32, 4)}
    for run, own in ups.items():
        save_file(dict(zip(names, (down + 0.01 * own.T, own), strict=True)), project / f"{run}.safetensors")
    assert "factor by factor" in project.run("average", "one.safetensors", "later.safetensors", "-o", "x.pt").err
    refusal = project.run("average", "one.safetensors", "same_seed.safetensors", "-o", "y.pt", code=1)
    assert "factors of different runs" in refusal.err
