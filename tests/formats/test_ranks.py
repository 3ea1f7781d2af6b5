"""Real DeepSpeed and FSDP2 runs. The judges are the zero_to_fp32.py that a run leaves, and `full_tensor()`."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ckptbuild import limits
from ckptbuild.storage import local

SCRIPT = Path(__file__).parents[1] / "rank_runs.py"
OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two ranks train in bfloat16, and three in float32."""
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, SCRIPT, folder, "2", "3"], check=True, timeout=900)
    return folder


@pytest.fixture
def take(project, trained):
    """Copies a run into the project, and gives what its saves should be."""

    def take(name, ranks=3):
        shutil.copytree(trained / f"{ranks}/{name}", project / "run")
        expected = [torch.load(path) for path in sorted(trained.glob(f"{ranks}/expected/{name}*.pt"))]
        if name == "zero1":  # where the script leaves out what is frozen
            module = torch.load(project / "run/global_step1/mp_rank_00_model_states.pt", weights_only=False)["module"]
            frozen = {name: tensor.float() for name, tensor in module.items() if name.startswith("frozen.")}
            expected = [frozen | state for state in expected]
        return expected

    return take


def mean(states):
    return {
        name: (sum(state[name].double() for state in states) / len(states)).to(last.dtype)
        if last.is_floating_point()
        else last
        for name, last in states[-1].items()
    }


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def build(project, source="run", keys=""):
    project.manifest(f"sources: {{run: '{source}'}}\naverages: {{mean: {{from: run, {keys}}}}}")
    project.build()
    record = json.loads((project / "ckptbuild.lock").read_text())["targets"]["mean"]
    return project / record["output"], [row["step"] for row in record["inputs"]]


def refusal(project, path, command="export"):
    return project.run(command, path, "-o", "refused.safetensors", code=1).err


def edit(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


def damage(path, member):
    with zipfile.ZipFile(path) as archive:
        data = archive.read(f"{path.stem}/data/{member}")
    whole = bytearray(path.read_bytes())
    whole[whole.index(data)] ^= 1
    path.write_bytes(whole)


def storages(path):
    """The keys of a stage 3 file's masters, which come last, and of its optimizer's state."""
    count = len(torch.load(path, weights_only=False)["optimizer_state_dict"]["fp32_flat_groups"])
    with zipfile.ZipFile(path) as archive:
        every = sum("/data/" in name for name in archive.namelist())
    return range(every - count, every), range(every - count)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_gives_what_its_script_gives(project, take, stage, ranks):
    expected = take(f"zero{stage}", ranks)
    project.run("export", "run/global_step1", "-o", "first.pt")
    assert_equal(first := torch.load(project / "first.pt"), expected[0])
    assert first["head.weight"].data_ptr() == first["embedding.weight"].data_ptr()
    assert first["seen"] == 2**40 + 1
    output, steps = build(project, keys="last: 2")
    assert steps == [1, 2]
    assert_equal(load_file(output), mean(expected))


def test_the_step_is_the_stored_one_under_any_tag(project, take):
    take("zero3")
    (project / "run/global_step2").rename(project / "tagged")
    assert build(project, "tagged")[1] == [2]


def test_the_model_files_of_stage_2_can_still_be_named(project, take):
    take("zero2", 2)
    files = sorted(project.root.glob("run/*/mp_rank_00_model_states.pt"))
    output, steps = build(project, "run/*/mp_rank_00_model_states.pt", "last: 2")
    assert steps == [1, 2]
    modules = [torch.load(file, weights_only=False)["module"] for file in files]
    assert_equal(torch.load(output, weights_only=False)["module"], mean(modules))


def test_the_key_of_the_model_file_still_names_the_weights(project, take):
    expected = take("zero2")
    assert_equal(load_file(build(project, keys="key: module")[0]), mean(expected))


@pytest.mark.parametrize("stage", [2, 3])
def test_no_rank_of_zero_may_be_missing_or_pass_alone(project, take, stage):
    take(f"zero{stage}")
    for file in sorted(project.root.glob("run/global_step1/*zero_pp_rank_*")):
        assert "name the folder" in refusal(project, file)
        file.rename(project / "away")
        error = refusal(project, "run", "average")
        assert f"rank {file.name.split('_')[3]} of 3" in error
        assert file.name in error
        (project / "away").rename(file)


@pytest.mark.parametrize("source", ["run", "run/global_step*"])
def test_a_save_that_has_only_its_model_file_so_far_is_left_out(project, take, source):
    expected = take("zero2")
    for file in project.root.glob("run/global_step2/*_optim_states.pt"):
        file.unlink()
    output, steps = build(project, source, "last: 1")
    assert steps == [1]
    assert_equal(load_file(output), expected[0])


def test_a_save_that_lost_its_optimizer_files_fails_only_what_needs_it(project, take):
    expected = take("zero2")
    for file in project.root.glob("run/global_step1/*_optim_states.pt"):
        file.unlink()
    assert_equal(load_file(build(project, keys="last: 1")[0]), expected[1])
    error = refusal(project, "run", "average")
    assert OPTIMIZER.format(0) in error
    output, steps = build(project, error.split("'")[1], "last: 2")
    assert steps == [1, 2]
    modules = [torch.load(file, weights_only=False)["module"] for file in sorted(project.root.glob("run/*/mp_rank*"))]
    assert_equal(torch.load(output, weights_only=False)["module"], mean(modules))


@pytest.mark.parametrize("optimizer", ["keep", "average"])
@pytest.mark.parametrize("run", ["zero2", "llama", "verl", "parts", "mixed"])
def test_the_optimizer_of_ranks_is_refused_and_never_ignored(project, take, trained, run, optimizer):
    take(run if run in ("llama", "verl") else "zero2")
    if run == "llama":
        as_the_trainer_saves(project, trained)
    for step in (1, 2) if run in ("parts", "mixed") else ():
        actor = (project / f"run/global_step{step}").rename(project.path(f"run/step_{step}/actor"))
        if run == "parts":
            shutil.copytree(actor, actor.with_name("critic"))
        else:
            torch.save({"weight": torch.ones(2, 2)}, actor.with_name("critic.pt"))
    project.manifest(f"sources: {{run: run}}\naverages: {{mean: {{from: run, optimizer: {optimizer}}}}}")
    assert "only the weights of its ranks are joined" in project.run("build", code=1).err
    assert len(build(project, keys="optimizer: drop")[1]) == 2


def test_files_of_another_save_are_refused(project, take):
    take("zero3")
    first, second = (project / f"run/global_step{step}" for step in (1, 2))
    shutil.copy(second / MODEL.format(1), first)
    assert "another save" in refusal(project, first)
    shutil.copy(second / OPTIMIZER.format(2), second / OPTIMIZER.format(3))
    assert "another save" in refusal(project, second)


@pytest.mark.parametrize(
    "name",
    ["zero_pp_rank_0_mp_rank_01_optim_states.pt", "layer_01-model_states.pt", "expp_rank_0_mp_rank_00_optim_states.pt"],
)
def test_a_model_that_is_cut_in_other_ways_is_refused(project, take, name):
    take("zero2")
    shutil.copy(project / "run/global_step1" / OPTIMIZER.format(0), project / "run/global_step1" / name)
    assert name in refusal(project, "run/global_step1")


def test_a_placeholder_with_no_values_is_refused(project, take):
    take("zero3")
    edit(project / "run/global_step1" / MODEL.format(0), lambda saved: saved["module"].update(idle=torch.empty(0)))
    assert "'idle'" in refusal(project, "run/global_step1")


def test_gaps_between_parameters_are_stepped_over(project, take):
    """DeepSpeed aligns parameters only when asked to."""
    expected = take("zero2")

    def pad(rank):
        def change(saved):
            state = saved["optimizer_state_dict"]
            first, *_ = state["param_alignment_paddings"]
            first[0] += 6
            if rank == 1:  # the embedding's 55 values end in its partition
                part = state["single_partition_of_fp32_groups"][0]
                cut = 55 - len(part)
                state["single_partition_of_fp32_groups"][0] = torch.cat([part[:cut], torch.zeros(6), part[cut:]])

        return change

    for rank in range(3):
        edit(project / "run/global_step1" / OPTIMIZER.format(rank), pad(rank))
    project.run("export", "run/global_step1", "-o", "out.safetensors")
    assert_equal(load_file(project / "out.safetensors"), expected[0])


@pytest.mark.parametrize("flags", [[], ["--include", "gain"]])
def test_damaged_masters_fail_their_checksum(project, take, flags):
    take("zero3")
    file = project / "run/global_step1" / OPTIMIZER.format(0)
    damage(file, storages(file)[0][-1])
    assert "checksum" in project.run("export", "run/global_step1", "-o", "out.pt", *flags, code=1).err
    assert not (project / "out.pt").exists()


def test_masters_are_read_once_and_moments_never(project, monkeypatch):
    """Large enough for several blocks, none of which begins where a share does."""
    weights = {"a": torch.rand(1001, 701), "b": torch.rand(5), "c": torch.rand(300_001)}
    padded = [torch.nn.functional.pad(w.flatten(), (0, -w.numel() % 3)).reshape(3, -1) for w in weights.values()]
    for rank in range(3):
        flat = torch.cat([shares[rank] for shares in padded])
        moments = {"state": {0: {"exp_avg": flat + 1, "exp_avg_sq": flat + 2}}}
        state = {"partition_count": 3, "optimizer_state_dict": moments, "fp32_flat_groups": [flat]}
        torch.save({"optimizer_state_dict": state}, project.path(f"save/{OPTIMIZER.format(rank)}"))
        shapes = [{name: weight.shape for name, weight in weights.items()}]
        torch.save({"module": None, "param_shapes": shapes}, project / "save" / MODEL.format(rank))
    sizes, read_into = [], local.LocalFile.read_into

    def counted(file, buffer, offset):
        sizes.append(len(buffer) * ("zero_pp_rank" in file.label))
        read_into(file, buffer, offset)

    monkeypatch.setattr(local.LocalFile, "read_into", counted)
    project.run("export", "save", "-o", "out.safetensors")
    assert_equal(load_file(project / "out.safetensors"), weights)
    assert 1 <= sum(sizes) / sum(weight.nbytes for weight in weights.values()) < 1.1


def as_the_trainer_saves(project, trained):
    for step in (1, 2):
        folder = project.path(f"run/checkpoint-{step}/latest").parent
        (project / f"run/global_step{step}").rename(folder / f"global_step{step}")
        for file in (trained / "3/expected/config.json", project / "run/zero_to_fp32.py", project / "run/latest"):
            shutil.copy(file, folder)
        (folder / "tokenizer.json").write_text("{}")
        history = [{"step": at, "eval_loss": at} for at in range(1, step + 1)]
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": history}))
        torch.save(torch.get_rng_state(), folder / "rng_state_0.pth")


def test_a_trainers_shards_become_a_model_folder(project, take, trained):
    expected = take("llama")
    as_the_trainer_saves(project, trained)
    output, steps = build(project, keys="last: 2")
    assert steps == [1, 2]
    assert {path.name for path in output.iterdir()} == {"config.json", "tokenizer.json", "model.safetensors"}
    assert_equal(AutoModelForCausalLM.from_pretrained(output).state_dict(), mean(expected))
    assert build(project, keys="best: {metric: loss, mode: min}")[1] == [1]
    project.run("export", "run/checkpoint-2", "--format", "safetensors", "-o", "newest")
    assert_equal(AutoModelForCausalLM.from_pretrained(project / "newest").state_dict(), expected[1])
    project.run("average", "run", "-o", "flat.safetensors")
    assert_equal(load_file(project / "flat.safetensors"), mean(expected))


def test_a_final_model_in_the_runs_folder_does_not_hide_its_saves(project, take, trained):
    expected = take("llama")
    shutil.copy(trained / "3/expected/config.json", project / "run")
    torch.save(expected[-1], project / "run/pytorch_model.bin")
    output, steps = build(project)
    assert steps == [1, 2]
    assert {path.name for path in output.iterdir()} == {"config.json", "model.safetensors"}
    assert_equal(AutoModelForCausalLM.from_pretrained(output).state_dict(), mean(expected))
    project.write("run/trainer_state.json", '{"global_step": 2}')  # as where each save was pushed over the last
    assert build(project)[1] == [2]


def test_gathered_weights_come_first_and_the_shards_can_be_named(project, take, trained):
    expected = take("llama")
    as_the_trainer_saves(project, trained)
    halves = [{name: tensor.bfloat16() for name, tensor in state.items()} for state in expected]
    for step, state in enumerate(halves, 1):
        torch.save(state, project / f"run/checkpoint-{step}/pytorch_model.bin")
    assert_equal(torch.load(build(project)[0] / "pytorch_model.bin"), mean(halves))
    output, steps = build(project, "run/checkpoint-*/global_step*", "last: 2")
    assert steps == [1, 2]
    assert not (output / "pytorch_model.bin").exists()
    assert_equal(AutoModelForCausalLM.from_pretrained(output).state_dict(), mean(expected))


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_verl_run_becomes_a_model_folder(project, take, ranks):
    expected = take("verl", ranks)
    project.write("run/global_step_20/actor/huggingface/tokenizer.json", "{}")
    output, steps = build(project, keys="last: 2")
    assert steps == [10, 20]
    assert {path.name for path in output.iterdir()} == {"config.json", "tokenizer.json", "model.safetensors"}
    assert_equal(AutoModelForCausalLM.from_pretrained(output).state_dict(), mean(expected))


def test_an_actor_and_a_critic_are_averaged_apart(project, take):
    expected = take("verl")
    for folder in project.root.glob("run/global_step_*"):
        shutil.copytree(project / "run/global_step_10/actor", folder / "critic")
    output, steps = build(project)
    assert steps == [10, 20]
    assert_equal(AutoModelForCausalLM.from_pretrained(output / "actor").state_dict(), mean(expected))
    assert_equal(AutoModelForCausalLM.from_pretrained(output / "critic").state_dict(), expected[0])


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_placement_is_joined(project, take, ranks):
    (expected,) = take("placed", ranks)
    project.run("export", "run", "-o", "out.safetensors")
    assert_equal(load_file(project / "out.safetensors"), expected)


def test_partial_sums_are_refused(project, take):
    take("partial")
    assert "Partial" in refusal(project, "run")


def test_no_rank_of_dtensors_may_be_missing_or_pass_alone(project, take):
    take("verl")
    for rank in range(3):
        file = project / f"run/global_step_10/actor/model_world_size_3_rank_{rank}.pt"
        assert "name the folder" in refusal(project, file)
        file.rename(project / "away.pt")
        assert "DTensor shards" in refusal(project, "away.pt")
        assert f"rank {rank} of 3 ({file.name})" in refusal(project, "run", "average")
        (project / "away.pt").rename(file)


def test_a_save_with_only_its_optimizer_is_not_passed_over(project, take):
    take("verl")
    for file in project.root.glob("run/global_step_10/actor/model_*"):
        file.unlink()
    assert "ranks 0, 1, 2 of 3" in refusal(project, "run", "average")


def test_one_rank_does_not_stand_in_for_another(project, take):
    take("placed")
    shutil.copy(project / "run/model_world_size_3_rank_0.pt", project / "run/model_world_size_3_rank_1.pt")
    assert "all the ranks" in refusal(project, "run")


def test_plain_tensors_do_not_say_how_they_were_cut(project):
    for rank in range(2):
        torch.save({"weight": torch.ones(2, 2)}, project.path(f"save/model_world_size_2_rank_{rank}.pt"))
    assert "no DTensor" in refusal(project, "save")
    assert "one rank" in refusal(project, "save/model_world_size_2_rank_0.pt")


def test_ranks_are_limited(project):
    torch.save({}, project.path(f"save/model_world_size_{limits.RANKS + 1}_rank_0.pt"))
    assert "past the limit" in refusal(project, "save")
