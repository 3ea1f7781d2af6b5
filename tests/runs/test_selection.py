"""Which checkpoints a source stands for, their steps, and the selection keys."""

import os
import shutil

import numpy as np
import pytest
import tiny
from safetensors.numpy import save_file

from ckptbuild.storage.local import LocalFile


def declare(project, keys="", source="run"):
    project.manifest(f"sources: {{run: {source}}}\naverages: {{a: {{from: run, {keys}}}}}")


def chosen(project, keys="", source="run"):
    declare(project, keys, source)
    return project.build()["a"]


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("model_step{}.pt", [9, 10, 100]),
        ("epoch=0-step={}.ckpt", [9, 10, 100]),
        ("epoch=0-step={}-v1.ckpt", [9, 10, 100]),
        ("resnet50_lr1e-3_wd0.1_{}.pt", [9, 10, 100]),
        ("iter_{:07}/model.pt", [9, 10, 100]),
        ("{}epoch.pth", [9, 10, 100]),
        ("checkpoint{}.pt", [9, 10, 100]),
        ("checkpoint_7_{}.pt", [9, 10, 100]),
        ("ckpt-{}.pth.tar", [0, 10, 100]),
        ("net-12fca82f-{}-fp16.th", [9, 10, 100]),
        ("globalStep{}", [9, 10, 100]),
        ("gpt2-{}/weights.bin", [9, 10, 100]),
    ],
)
def test_the_step_is_read_from_the_path_and_never_from_mtime(project, name, steps):
    tiny.save_run(project, reversed(steps), f"run/{name}")
    assert tiny.steps(chosen(project, "method: linear")) == steps


def test_a_score_in_the_name_is_no_step(project):
    for name in ("loss0.91-3", "loss0.52-20", "loss1.75-1"):
        tiny.save(project, f"run/{name}.pt", 1)
    assert tiny.steps(chosen(project, "last: 2")) == [3, 20]


def test_the_digits_of_a_hash_or_a_type_are_no_step(project):
    for name in ("float16.pt", "model-12fca82f.pt"):
        tiny.save(project, f"run/{name}", 1)
    assert tiny.steps(chosen(project)) == [None, None]


def test_a_stored_step_comes_before_an_epoch_in_the_name(project):
    for epoch, step in ((1, 50), (2, 100)):
        tiny.save(project, f"run/epoch{epoch}.pt", 1, global_step=step)
    assert tiny.steps(chosen(project)) == [50, 100]


def test_the_source_can_say_where_the_step_is(project):
    for name, seen in (("s1_t30", 2), ("s2_t20", 3), ("s3_t10", 1)):
        tiny.save(project, f"run/{name}.pt", 1, seen=seen)
    assert tiny.names(chosen(project, "last: 1", r"{path: run, step: 't(\d+)'}")) == ["s1_t30.pt"]
    assert tiny.names(chosen(project, "last: 1", "{path: run, step: seen}")) == ["s2_t20.pt"]


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ("last: 2", [60, 70]),
        ("steps: {min: 20, max: 40}", [20, 30, 40]),
        ("every: 3", [10, 40, 70]),
        ("steps: {max: 60}, every: 2, last: 2", [40, 60]),
        ("steps: {min: 60}, last: 5, at_least: 2", [60, 70]),
    ],
)
def test_the_keys_apply_in_order(project, keys, steps):
    tiny.save_run(project, range(10, 80, 10))
    assert tiny.steps(chosen(project, keys)) == steps
    assert tiny.value(project, "build/a.safetensors") == np.mean(steps)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("last: 3", "'last' asks for 3 checkpoints, and there are only 2; lower it, or accept fewer"),
        ("last: 5, at_least: 3", "'at_least' asks for 3"),
        ("steps: {min: 7}", "they run from 1 to 2"),
        ("method: weighted, weights: [1, 2, 3]", "3 weights for 2 checkpoints"),
    ],
)
def test_too_few_fail_the_target(project, keys, message):
    tiny.save_run(project, [1, 2])
    declare(project, keys)
    assert message in project.failure()


def test_an_export_takes_the_newest(project):
    tiny.save_run(project, [9, 10])
    project.run("export", "run", "-o", "out.safetensors")
    assert tiny.value(project, "out.safetensors") == 10


@pytest.mark.parametrize("repeat", [os.symlink, os.link, shutil.copy])
@pytest.mark.parametrize("name", ["last.ckpt", "model_best.pt"])
def test_a_repeat_counts_once(project, repeat, name):
    tiny.save_run(project, [1, 2, 6])
    repeat(project / "run/step-2.safetensors", project / "run" / name)
    assert tiny.steps(chosen(project)) == [1, 2, 6]


@pytest.mark.parametrize("keys", ["", "method: ema"])
def test_a_file_with_no_step_is_no_part_of_a_run(project, keys):
    tiny.save_run(project, [1, 2])
    tiny.save(project, "run/final.safetensors", 6)
    target = chosen(project, keys)
    assert tiny.steps(target) == [1, 2]
    assert target["notices"] == ["left out, having no step: run/final.safetensors"]


def test_equal_steps_of_several_runs_suit_only_a_mean(project):
    for seed in "ab":
        tiny.save_run(project, [1, 2], f"runs/{seed}/step-{{}}.safetensors")
    assert len(chosen(project, source="'runs/**/*.safetensors'")["inputs"]) == 4
    declare(project, "last: 2", "runs")
    assert "it holds 2 series of checkpoints" in project.failure()


def test_a_list_keeps_its_order_and_loses_nothing(project):
    tiny.save_run(project, [1, 2])
    listed = "[run/step-2.safetensors, run/step-1.safetensors, run/step-2.safetensors]"
    assert tiny.steps(chosen(project, "method: linear", listed)) == [2, 1, 2]
    declare(project, source="[run/step-1.safetensors, run/stpe-2.safetensors]")
    assert "no such file or folder; did you mean 'step-2.safetensors'?" in project.failure()


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_newest_is_still_being_written(project, kept):
    tiny.save_run(project, [1, 2, 3])
    newest = project / "run/step-3.safetensors"
    newest.write_bytes(newest.read_bytes()[:kept])
    target = chosen(project)
    assert tiny.steps(target) == [1, 2]
    assert "left out run/step-3.safetensors" in target["notices"][0]
    declare(project, source="run/step-3.safetensors")
    assert project.failure().startswith("run/step-3.safetensors: ")


@pytest.mark.parametrize("kept", [0, 40, -1])
def test_a_damaged_older_one_fails_only_a_selection_that_needs_it(project, kept):
    tiny.save_run(project, [1, 2, 3])
    oldest = project / "run/step-1.safetensors"
    oldest.write_bytes(oldest.read_bytes()[:kept])
    assert tiny.steps(chosen(project, "last: 2")) == [2, 3]
    declare(project, "last: 3")
    assert project.failure().startswith("run/step-1.safetensors: ")


def test_bystanders_in_a_run_are_no_members(project):
    tiny.save_run(project, [1, 2])
    project.write("run/log.txt", "loss 1.0")
    tiny.save(project, "run/step-3.safetensors.tmp", 3)
    tiny.save(project, "run/.step-4.safetensors", 4)
    save_file({"state": np.zeros(9, np.uint8)}, project / "run/rng-2.safetensors")
    assert tiny.names(chosen(project)) == ["step-1.safetensors", "step-2.safetensors"]


def test_an_own_output_is_never_a_member_even_under_a_former_name(project):
    tiny.save_run(project, [1, 3])
    chosen(project, "output: run/step-8.safetensors")
    assert project.states() == {"a": "fresh"}
    assert tiny.steps(chosen(project, "output: run/step-9.safetensors")) == [1, 3]
    shutil.rmtree(project / ".ckptbuild")
    assert project.states() == {"a": "fresh"}


def test_a_repeated_one_shot_job_does_not_take_earlier_outputs(project):
    tiny.save_run(project, [1, 3])
    for output in ("run/avg.safetensors", "run/avg.safetensors", "run/other.safetensors"):
        assert tiny.steps(project.targets("average", "run", "-o", output)["average"]) == [1, 3]


def test_the_last_5_of_2000_are_all_that_is_read(project, monkeypatch):
    for step in range(2000):
        save_file({"w": np.full(500, step, np.float32)}, project.path(f"run/step-{step}.safetensors"))
    read, reading = set(), LocalFile.read_into

    def watched(file, buffer, offset):
        if offset + len(buffer) > 512:  # more than it takes to recognise a file
            read.add(file.label)
        reading(file, buffer, offset)

    monkeypatch.setattr(LocalFile, "read_into", watched)
    chosen(project, "last: 5")
    assert {name for name in read if name.startswith("run/")} == {
        f"run/step-{step}.safetensors" for step in range(1995, 2000)
    }


@pytest.mark.parametrize(
    "names",
    [
        ["model_900k.pt", "model_1M.pt", "model_1.5M.pt"],
        ["model_2024-01-31_23-00.pt", "model_2024-02-01_09-30.pt", "model_2025-01-01_00-00.pt"],
        ["epoch1_step500.pt", "epoch2_step100.pt", "epoch2_step500.pt"],
        ["acc91_3.pt", "acc88_20.pt", "acc90_100.pt"],
        ["distil_temp_1.pt", "distil_temp_2.pt", "distil_temp_10.pt"],
    ],
)
def test_names_are_ordered_as_their_author_meant(project, names):
    for name in names:
        tiny.save(project, f"run/{name}", 1)
    assert tiny.names(chosen(project, "method: linear")) == names
