"""Merges of real models, judged by mergekit and transformers, from folders, the Hub and a cluster."""

import json
import re
import shlex
import shutil
from pathlib import Path

import distributed
import pytest
import torch
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

GUIDE = (Path(__file__).parents[2] / "docs/merging.md").read_text(encoding="utf-8")
TUNED = ["math", "code", "chat"]


def loaded(path):
    model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, sizes = tmp_path_factory.mktemp("models"), {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64}
    torch.manual_seed(0)
    base = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=2))
    for weight in base.parameters():
        weight.data.normal_()
    base.save_pretrained(root / "base", max_shard_size="40KB")
    shared = [torch.randn_like(weight) for weight in base.parameters()]
    for name in TUNED:
        model = loaded(root / "base")
        for weight, change in zip(model.parameters(), shared, strict=True):
            weight.data += 0.1 * (change + torch.randn_like(weight))
        model.save_pretrained(root / name)
    return root


@pytest.fixture
def project(project, folders):
    shutil.copytree(folders, project.root, dirs_exist_ok=True)
    return project


def declare(project, **keys):
    project.manifest(json.dumps({"averages": {"mix": {"from": [f"./{name}" for name in TUNED], **keys}}}))


@pytest.mark.parametrize(
    ("method", "ours", "theirs"),
    [
        ("task_arithmetic", {"scale": 0.7}, {"lambda": 0.7}),
        ("task_arithmetic", {"normalize": True}, {"normalize": True}),
        ("ties", {"density": 0.3}, {"density": 0.3}),
        ("ties", {"density": 0.5, "normalize": False}, {"density": 0.5, "normalize": False}),
        (
            "ties",
            {"density": 0.5, "tensors": {"mlp": {"density": {"layers": [0.25, 1]}}}},
            {"density": [{"filter": "mlp", "value": [0.25, 1]}, {"value": 0.5}]},
        ),
        ("dare_ties", {"density": 1}, {"density": 1}),
        ("slerp", {"t": {"layers": [0.2, 0.9, 0.5]}}, {"t": [0.2, 0.9, 0.5]}),
        ("model_stock", {}, {}),
    ],
)
def test_mergekit_agrees(project, method, ours, theirs):
    weights, base = [0.6, 0.3, 0.45], str(project / "base")
    models = [{"model": str(project / name)} for name in TUNED]
    if method == "slerp":
        ours, models, base = ours | {"from": ["./math", "./code"]}, models[:2], models[0]["model"]
    elif method != "model_stock":
        ours = ours | {"weights": weights}
        models = [model | {"parameters": {"weight": weight}} for model, weight in zip(models, weights, strict=True)]
    config = MergeConfiguration(merge_method=method, models=models, base_model=base, parameters=theirs, dtype="float32")
    run_merge(config, str(project / "theirs"), MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True))
    declare(project, base="./base", method=method, **ours)
    project.build()
    result, wanted = (loaded(project / path).state_dict() for path in ("build/mix", "theirs"))
    torch.testing.assert_close(result, wanted, rtol=1e-6, atol=2e-6)


def test_a_larger_vocabulary_is_refused_until_it_is_copied(project):
    model = loaded(project / "chat")
    model.resize_token_embeddings(70, mean_resizing=False)
    model.save_pretrained(project / "chat")
    declare(project, base="./base", method="task_arithmetic")
    assert re.search(r"\.weight' is \[70, 32\], but \[64, 32\] in the base.*'copy'", project.failure())
    declare(project, base="./base", method="task_arithmetic", copy="embed_tokens|lm_head")
    project.build()
    result = loaded(project / "build/mix")
    assert torch.equal(result.lm_head.weight, model.lm_head.weight)
    base, *tuned = (loaded(project / name).model.norm.weight for name in ("base", *TUNED))
    torch.testing.assert_close(result.model.norm.weight, sum(tuned) - 2 * base)


@pytest.mark.parametrize("stores_head", [False, True])
def test_an_untied_model_stays_so_on_a_tied_base(project, stores_head):
    model, tokens = loaded(project / "base"), torch.arange(8)[None]
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    weights = {name: tensor for name, tensor in model.state_dict().items() if stores_head or "lm_head" not in name}
    save_file(weights, project.path("tied/model.safetensors"), {"format": "pt"})
    project.write("tied/config.json", json.dumps(model.config.to_dict() | {"tie_word_embeddings": True}))
    model.lm_head.weight.data += 0.1 * torch.randn_like(model.lm_head.weight)
    model.save_pretrained(project / "untied")
    project.run("export", "untied", "--base", "tied", "--format", "safetensors", "-o", "out")
    result = loaded(project / "out")
    assert not result.config.tie_word_embeddings
    torch.testing.assert_close(result(tokens).logits, model(tokens).logits)


def test_a_cluster_writes_the_same_bytes(project):
    declare(project, base="./base", method="ties", density={"layers": [0.2, 0.6]})
    project.build()
    local = (project / "ckptbuild.lock").read_text()
    options = {"n_workers": 1, "processes": False, "host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.LocalCluster(**options) as cluster:
        assert project.states("--force", "--scheduler", cluster.scheduler_address) == {"mix": "built"}
    assert (project / "ckptbuild.lock").read_text() == local


def test_the_report_shows_each_share(project):
    declare(project, base="./base", method="task_arithmetic", weights=[0.5, 0.3, 1.4], scale=0.5)
    project.build()
    project.run("report")
    assert re.search(r">25(\.0+)?%<.*>15(\.0+)?%<.*>70(\.0+)?%<", (project / "ckptbuild-report.html").read_text(), re.S)


def test_the_guide_runs(project, monkeypatch):
    monkeypatch.chdir(project.root)
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(text)
        elif language == "yaml":
            project.manifest(text)
            assert set(project.states().values()) == {"built"}
        for line in text.splitlines() if language == "sh" else ():
            project.run(*shlex.split(line)[1:])
    flags, *others = (loaded(project / path).state_dict() for path in ("merged", "build/mix", "from-python"))
    torch.testing.assert_close(others, [flags, flags], rtol=0, atol=0)


@pytest.mark.slow
def test_a_model_on_the_hub_merges_with_its_own_fine_tune(project):
    model, tokens = loaded("distilbert/distilgpt2"), torch.arange(16)[None]
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    model.save_pretrained(project / "tuned")
    declare(project, **{"from": "./tuned"}, base="hf://distilbert/distilgpt2", method="task_arithmetic")
    assert any("taken from the base" in notice for notice in project.build()["mix"]["notices"])
    torch.testing.assert_close(loaded(project / "build/mix")(tokens).logits, model(tokens).logits)
    assert (project / "build/mix/vocab.json").exists()
    assert project.states() == {"mix": "fresh"}
