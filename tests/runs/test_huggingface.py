"""Runs of the Hugging Face Trainer, named by their folder alone and judged by `from_pretrained`."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from trainer_runs import TOKENS, assert_equal, mean_of, tiny_model, train
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Saves every 10 steps, evaluates every 20 and at the end, and leaves a final model beside the checkpoints."""
    folder = tmp_path_factory.mktemp("trainer")
    steps = {"max_steps": 70, "save_steps": 10, "eval_steps": 20, "logging_steps": 10}
    trainer = train(tiny_model(), folder, **steps, eval_strategy="steps")
    trainer.save_model()
    trainer.save_state()
    return folder


@pytest.fixture
def run(project, trained):
    return shutil.copytree(trained, project / "run")


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def mean_at(run, *steps):
    return mean_of([load(run / f"checkpoint-{step}").state_dict() for step in steps])


def steps_of(target):
    return [one["step"] for one in target["inputs"]]


def logged(run, name):
    history = json.loads((run / "trainer_state.json").read_text())["log_history"]
    return {row["step"]: row[name] for row in history if name in row}


def average(project, *arguments, code=0):
    return project.targets("average", *arguments, "-o", "out", code=code)["average"]


def save_bin(model, folder, shards):
    """As transformers saved models before safetensors; it still loads them."""
    model.config.save_pretrained(folder)
    state = model.state_dict()
    if shards == 1:
        torch.save(state, folder / "pytorch_model.bin")
        return
    numbers = {}  # tied weights go into one shard
    for tensor in state.values():
        numbers.setdefault(tensor.data_ptr(), len(numbers) % shards + 1)
    places = {name: f"pytorch_model-{numbers[t.data_ptr()]:05}-of-{shards:05}.bin" for name, t in state.items()}
    for file in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def test_the_average_is_a_model_folder_with_a_tokenizer_and_no_trainer_files(project, run):
    assert steps_of(average(project, "run", "--last", 3)) == [50, 60, 70]
    model = load(project / "out")
    assert_equal(model.state_dict(), mean_at(run, 50, 60, 70))
    assert model.lm_head.weight is model.transformer.wte.weight
    tokenizer = AutoTokenizer.from_pretrained(project / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "the dog ran"}])["input_ids"] == [1, 3, 5]
    trainers = {"optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json", "training_args.bin"}
    assert set(os.listdir(project / "out")) == set(os.listdir(run / "checkpoint-70")) - trainers


def test_the_final_model_beside_the_checkpoints_is_not_one_of_them(project, run):
    assert (run / "model.safetensors").exists()
    assert steps_of(average(project, "run")) == [10, 20, 30, 40, 50, 60, 70]


def test_init_writes_a_manifest_whose_outputs_load(project, run):
    project.run("init", "run")
    targets = project.build()
    assert steps_of(targets["last5"]) == [30, 40, 50, 60, 70]
    best = dict(sorted(logged(run, "eval_loss").items(), key=lambda pair: pair[1])[:3])
    assert {one["step"]: one["score"] for one in targets["best3"]["inputs"]} == best
    assert_equal(load(project / "build/best3").state_dict(), mean_at(run, *sorted(best)))
    assert set(project.states().values()) == {"fresh"}

    text = (project / "ckptbuild.yaml").read_text()
    page = (Path(__file__).parents[2] / "docs/example.md").read_text()
    assert yaml.safe_load(text) == yaml.safe_load(page.split("```yaml")[1].split("```")[0])
    project.manifest(text.replace("# exports:", "exports:").replace("#   small:", "  small:"))
    assert project.states() == {"last5": "fresh", "best3": "fresh", "small": "built"}
    assert load(project / "build/small").dtype == torch.bfloat16


@pytest.mark.parametrize("stage", ["no state", "half a state", "half the weights", "only a config", "empty"])
def test_a_checkpoint_that_is_being_saved_is_left_out_unless_named(project, run, stage):
    for step in range(30, 80, 10):
        shutil.rmtree(run / f"checkpoint-{step}")
    newest = run / "checkpoint-20"
    kept = {"half the weights": ["config.json", "model.safetensors"], "only a config": ["config.json"], "empty": []}
    for file in newest.iterdir():
        if file.name not in kept.get(stage, [file.name]) or (stage, file.name) == ("no state", "trainer_state.json"):
            file.unlink()
    if cut := {"half a state": "trainer_state.json", "half the weights": "model.safetensors"}.get(stage):
        os.truncate(newest / cut, (newest / cut).stat().st_size // 2)

    target = average(project, "run")
    assert steps_of(target) == [10]
    assert "left out run/checkpoint-20" in target["notices"][0]
    states = {one["path"]: one["state"] for one in project.run("inspect", "run", "--json").json["checkpoints"]}
    assert states == {"run/checkpoint-10": "ready", "run/checkpoint-20": "unfinished"}
    assert "run/checkpoint-20" in average(project, "run/checkpoint-10", "run/checkpoint-20", code=1)["error"]
    assert "run/checkpoint-20" in project.run("inspect", "run/checkpoint-20", code=1).err


@pytest.mark.parametrize(("mode", "pick"), [("min", min), ("max", max)])
def test_best_uses_only_the_score_of_a_checkpoints_own_step(project, run, mode, pick):
    scores = logged(run, "eval_loss")
    assert list(scores) == [20, 40, 60, 70]
    target = average(project, "run", "--best", f"count=1,metric=eval_loss,mode={mode}")
    assert steps_of(target) == [pick(scores, key=scores.get)]
    assert "run/checkpoint-50" in target["notices"][0]
    assert "only 4" in average(project, "run", "--best", f"count=5,metric=eval_loss,mode={mode}", code=1)["error"]


def test_best_says_when_better_checkpoints_are_gone(project, run):
    first, second, *_ = sorted(scores := logged(run, "eval_loss"), key=scores.get)
    shutil.rmtree(run / f"checkpoint-{first}")
    target = average(project, "run", "--best", "count=1,metric=eval_loss,mode=min")
    assert steps_of(target) == [second]
    assert any("gone" in notice for notice in target["notices"])


LAYOUTS = {
    "safetensors": lambda model, folder: model.save_pretrained(folder),
    "safetensors shards": lambda model, folder: model.save_pretrained(folder, max_shard_size=9000),
    "bin": lambda model, folder: save_bin(model, folder, 1),
    "bin shards": lambda model, folder: save_bin(model, folder, 3),
}


@pytest.mark.parametrize("newest", LAYOUTS)
@pytest.mark.parametrize("oldest", LAYOUTS)
def test_any_layouts_average_into_that_of_the_newest(project, oldest, newest):
    """Only PyTorch's files name the tied head."""
    models = [tiny_model(1), tiny_model(2)]
    LAYOUTS[oldest](models[0], project / "a")
    LAYOUTS[newest](models[1], project / "b")
    average(project, "a", "b")
    assert sorted(os.listdir(project / "out")) == sorted(os.listdir(project / "b"))
    assert_equal(load(project / "out").state_dict(), mean_of([model.state_dict() for model in models]))


def test_an_old_models_position_ids_and_the_newest_dtype_are_kept(project):
    models = [tiny_model(1).half(), tiny_model(2).bfloat16()]
    for model, name in zip(models, "ab", strict=True):
        model.register_buffer("position_ids", torch.arange(77)[None])
        model.save_pretrained(project / name)
    average(project, "a", "b", "--method", "weighted", "--weights", "0.7,0.3")
    assert_equal({"": load_file(project / "out/model.safetensors")["position_ids"]}, {"": torch.arange(77)[None]})
    first, second = (model.lm_head.weight.double() for model in models)
    loaded = AutoModelForCausalLM.from_pretrained(project / "out", dtype="auto")
    assert_equal({"": loaded.lm_head.weight}, {"": (0.7 * first + 0.3 * second).float().bfloat16()})


def test_a_folder_of_links_as_in_the_hubs_cache_gives_real_files(project, run):
    for file in (run / "checkpoint-70").iterdir():
        project.path(f"snapshot/{file.name}").symlink_to(file)
    average(project, "snapshot", "run/checkpoint-60")
    expected = mean_at(run, 70, 60)
    shutil.rmtree(run)
    assert_equal(load(project / "out").state_dict(), expected)


def test_a_rebuild_with_fewer_shards_leaves_no_old_one(project):
    project.manifest("{sources: {run: run}, averages: {mean: {from: run, last: 2}}}")
    for step in (1, 2):
        tiny_model(step).save_pretrained(project / f"run/step-{step}", max_shard_size=5000)
    project.build()
    assert len(list((project / "build/mean").glob("*.safetensors"))) > 4
    for step, size in ((3, 15000), (4, 10**6)):
        tiny_model(step).save_pretrained(project / f"run/step-{step}", max_shard_size=size)
        project.build()
        assert sorted(os.listdir(project / "build/mean")) == sorted(os.listdir(project / f"run/step-{step}"))
        expected = mean_of([tiny_model(seed).state_dict() for seed in (step - 1, step)])
        assert_equal(load(project / "build/mean").state_dict(), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dtype_is_written_to_the_config(project, run, dtype):
    average(project, "run", "--last", 2, "--dtype", dtype)
    model = load(project / "out", dtype="auto")
    expected = {name: mean.to(getattr(torch, dtype)) for name, mean in mean_at(run, 60, 70).items()}
    assert_equal(model.state_dict(), expected)
    before, after = (json.loads((f / "config.json").read_text()) for f in (run / "checkpoint-70", project / "out"))
    assert after == before | {"dtype": dtype}


def test_dtype_replaces_the_older_key_of_a_config(project):
    tiny_model().save_pretrained(project / "a")
    config = json.loads((project / "a/config.json").read_text())
    config["torch_dtype"] = config.pop("dtype")
    project.write("a/config.json", json.dumps(config))
    average(project, "a", "--dtype", "bfloat16")
    assert load(project / "out", dtype="auto").dtype == torch.bfloat16


def test_a_changed_side_file_rebuilds_and_a_changed_trainer_file_does_not(project, run):
    average(project, "run", "--last", 2)
    (run / "checkpoint-70/optimizer.pt").unlink()
    assert average(project, "run", "--last", 2)["state"] == "fresh"
    (run / "checkpoint-70/chat_template.jinja").write_text("the cat")
    assert average(project, "run", "--last", 2)["state"] == "built"
    assert AutoTokenizer.from_pretrained(project / "out").chat_template == "the cat"


def test_an_export_is_a_sharded_folder_with_an_index(project, run):
    project.manifest("""
        sources: {run: run}
        averages: {last2: {from: run, last: 2}}
        exports: {hub: {from: last2, format: safetensors, shard_size: 6kB}}
    """)
    project.build()
    folder = project / "build/hub"
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {file.name: load_file(file) for file in folder.glob("*.safetensors")}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert len(shards) > 3 and max(sizes) <= 6000
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert index["metadata"]["total_size"] == sum(sizes)
    assert_equal(load(folder).state_dict(), mean_at(run, 60, 70))
    assert AutoTokenizer.from_pretrained(folder)("a mat")["input_ids"] == [7, 8]


@pytest.mark.parametrize("options", [[], ["--shard-size", 100]])
def test_a_bin_folder_with_ties_exports_to_safetensors(project, options):
    model = tiny_model().eval()
    save_bin(model, project / "old", 1)
    project.run("export", "old", "--format", "safetensors", *options, "-o", "new")
    assert not list((project / "new").glob("*.bin"))
    exported = load(project / "new")
    assert exported.lm_head.weight is exported.transformer.wte.weight
    assert torch.equal(exported(TOKENS).logits, model(TOKENS).logits)
    for index in (project / "new").glob("*.index.json"):
        stored = sum(t.nbytes for file in (project / "new").glob("*.safetensors") for t in load_file(file).values())
        assert json.loads(index.read_text())["metadata"]["total_size"] == stored


def test_a_head_that_is_not_tied_must_be_in_every_input(project):
    model = tiny_model()
    model.save_pretrained(project / "a")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    save_bin(model, project / "b", 1)
    for order in ("ab", "ba"):
        assert "a: it has no 'lm_head.weight'" in average(project, *order, code=1)["error"]


@pytest.mark.parametrize("options", [["average", "a", "b"], ["export", "b", "--format", "safetensors"]])
def test_the_stages_of_a_sentence_model_are_weights_too(project, options):
    for value, name in ((1.0, "a"), (3.0, "b")):
        tiny_model().save_pretrained(project / name)
        project.write(f"{name}/config_sentence_transformers.json", '{"prompts": {"query": "q: "}}')
        project.write(f"{name}/2_Dense/config.json", '{"in_features": 2}')
        save_file({"linear.bias": torch.full([2], value)}, project / f"{name}/2_Dense/model.safetensors")
    project.run(*options, "--dtype", "float16", "-o", "out")
    expected = torch.full([2], 2.0 if options[0] == "average" else 3.0, dtype=torch.float16)
    assert_equal(load_file(project / "out/2_Dense/model.safetensors"), {"linear.bias": expected})
    assert load(project / "out").dtype == torch.float16
    for name in ("config_sentence_transformers.json", "2_Dense/config.json"):
        assert (project / "out" / name).read_text() == (project / "b" / name).read_text()


def test_a_missing_shard_is_named(project):
    tiny_model().save_pretrained(project / "a", max_shard_size=9000)
    shard = min((project / "a").glob("*.safetensors"))
    shard.unlink()
    assert f"a/{shard.name}" in average(project, "a", code=1)["error"]
    assert not (project / "out").exists()


@pytest.mark.parametrize("index", ["[]", "{}", '{"weight_map": {}}', '{"weight_map": {"w": "../b/model.safetensors"}}'])
def test_a_bad_index_is_one_clear_error(project, index):
    tiny_model().save_pretrained(project / "a", max_shard_size=9000)
    tiny_model().save_pretrained(project / "b")
    project.write("a/model.safetensors.index.json", index)
    error = project.run("inspect", "a", code=1).err
    assert error.startswith("a") and "restore it" in error


def test_accelerates_second_model_is_averaged_too(project):
    for step in (1, 3):
        for name, value in (("model", step), ("model_1", 10 * step)):
            save_file({"w": torch.full((2,), float(value))}, project.path(f"run/checkpoint_{step}/{name}.safetensors"))
    average(project, "run")
    assert load_file(project / "out/model.safetensors")["w"].tolist() == [2, 2]
    assert load_file(project / "out/model_1.safetensors")["w"].tolist() == [20, 20]


def test_a_trainers_own_configuration_stays_out_of_the_model_folder(project, run):
    project.write("run/checkpoint-70/wandb_config.json", '{"api_key": "dummy"}')
    average(project, "run", "--last", 2)
    assert not (project / "out/wandb_config.json").exists()
