"""`running: true`: a mean or an EMA over every checkpoint ever seen."""

import json
import os
import shutil

import numpy as np
import pytest
from faults import assert_mean, content, litter, save, weights
from safetensors.numpy import load_file, save_file

from ckptbuild.storage import digests

OUTPUT, STATE = "build/out.safetensors", "build/out.safetensors.state"


def declare(project, keys="", source="run"):
    project.manifest(f"sources: {{run: {source}}}\naverages: {{out: {{from: run, running: true, {keys}}}}}")


def delete(project, *steps):
    for step in steps:
        (project / f"run/step-{step}.safetensors").unlink()


@pytest.fixture
def run(project):
    """The sum holds steps 1 to 3, and the trainer has deleted the first."""
    declare(project)
    save(project, 1, 2, 3)
    project.run()
    delete(project, 1)
    return project


def test_a_mean_outlives_its_inputs(project):
    declare(project)
    for step in range(1, 12):
        save(project, step)
        delete(project, *range(1, step)[-1:])
        inputs = project.build()["out"]["inputs"]
        assert_mean(project / OUTPUT, *range(1, step + 1))
        assert [(row["step"], row["weight"]) for row in inputs] == [(s, 1 / step) for s in range(1, step + 1)]


def test_a_mean_has_the_bytes_of_a_plain_one(project):
    project.manifest("sources: {run: run}\naverages: {out: {from: run, running: true}, plain: {from: run}}")
    for steps in ([1], [2, 3], range(4, 15)):
        save(project, *steps, size=300_000)
        project.run()
        assert content(project / OUTPUT) == content(project / "build/plain.safetensors")


@pytest.mark.parametrize("debias", [True, False])
def test_an_ema_follows_the_recurrence(project, debias):
    declare(project, f"method: ema, decay: 0.8, debias: {json.dumps(debias)}, dtype: float64")
    total, mass = (0.0, 0.0) if debias else (weights(1)["w"].astype("float64"), 1.0)
    for steps in ([1], [2, 3, 4], [5], [6, 7]):
        shutil.rmtree(project / "run", ignore_errors=True)
        save(project, *steps)
        project.run()
        for step in steps:
            total, mass = 0.8 * total + 0.2 * weights(step)["w"].astype("float64"), 0.8 * mass + 0.2
        np.testing.assert_allclose(load_file(project / OUTPUT)["w"], total / mass, rtol=1e-13)


def test_deleting_checkpoints_rebuilds_nothing(run):
    assert run.states() == {"out": "fresh"}
    delete(run, 2, 3)
    assert run.states() == {"out": "fresh"}
    assert_mean(run / OUTPUT, 1, 2, 3)


def test_a_new_checkpoint_is_read_once_and_an_old_one_not_at_all(project, monkeypatch):
    from ckptbuild.storage.local import LocalFile

    monkeypatch.setattr("ckptbuild.storage.memo.SETTLING_NS", -(10**12))
    declare(project)
    save(project, 1, 2, size=100_000)
    project.run()
    save(project, 3, size=100_000)
    read, real = {}, LocalFile.read_into

    def read_into(file, buffer, offset):
        read[file.label] = read.get(file.label, 0) + len(buffer)
        real(file, buffer, offset)

    monkeypatch.setattr(LocalFile, "read_into", read_into)
    project.run()
    (name,) = (label for label in read if label.startswith("run/"))
    assert name == "run/step-3.safetensors" and 400_000 < read[name] < 405_000


@pytest.mark.parametrize("commands", [["-B"], ["clean", "build"]])
def test_forcing_and_cleaning_spare_the_state(run, commands):
    state = content(run / STATE)
    for command in commands:
        run.run(command)
    assert content(run / STATE) == state
    assert_mean(run / OUTPUT, 1, 2, 3)


def test_the_state_alone_is_enough(run):
    shutil.rmtree(run / ".ckptbuild")
    (run / "ckptbuild.lock").unlink()
    (run / OUTPUT).unlink()
    save(run, 4)
    run.run()
    assert_mean(run / OUTPUT, 1, 2, 3, 4)


def test_another_dtype_keeps_the_sum(run):
    declare(run, "dtype: float64")
    run.run()
    assert np.array_equal(load_file(run / OUTPUT)["w"], sum(weights(s)["w"].astype("float64") for s in (1, 2, 3)) / 3)


def test_a_run_that_moves_counts_once(run):
    (run / "run").rename(run / "moved")
    declare(run, source="moved")
    save(run, 4, name="moved/step-{}.safetensors")
    run.run()
    assert_mean(run / OUTPUT, 1, 2, 3, 4)


@pytest.mark.parametrize("alias", ["last.safetensors", "final-v2.safetensors"])
def test_a_copy_that_outlives_its_original_counts_once(run, alias):
    shutil.copy(run / "run/step-3.safetensors", run / "run" / alias)
    run.run()
    delete(run, 2, 3)
    run.run()
    assert_mean(run / OUTPUT, 1, 2, 3)


def test_a_copy_that_comes_before_its_original_counts_once(project):
    declare(project)
    save(project, 1, name="run/last.safetensors")
    project.run()
    for step in (1, 2, 3):
        save(project, step)
        project.run()
        assert_mean(project / OUTPUT, *range(1, step + 1))


def test_equal_weights_at_two_steps_count_twice(run):
    shutil.copy(run / "run/step-3.safetensors", run / "run/step-4.safetensors")
    delete(run, 3)
    run.run()
    assert_mean(run / OUTPUT, 1, 2, 3, 3)


@pytest.mark.parametrize("stored_step", [True, False])
def test_one_file_that_the_trainer_overwrites(project, stored_step):
    declare(project, source="latest.safetensors")
    for step in (1, 2, 3):
        save_file(weights(step), project / "latest.safetensors", {"step": str(step)} if stored_step else None)
        project.run()
    assert_mean(project / OUTPUT, 1, 2, 3)
    state = content(project / STATE)
    declare(project, "method: ema", source="latest.safetensors")
    assert "holds checkpoints that are gone" in project.failure()
    assert content(project / STATE) == state


def test_a_step_that_goes_backwards_is_refused(project):
    declare(project)
    save(project, 1, 3)
    project.run()
    delete(project, 1)
    save(project, 2)
    assert "step-2.safetensors is older than the newest checkpoint in the sum" in project.failure()
    assert_mean(project / OUTPUT, 1, 3)


def rewrite(project):
    save(project, 9, name="run/step-2.safetensors")


CONFLICTS = {
    "has been replaced": rewrite,
    "the method": lambda project: declare(project, "method: ema, decay: 0.5"),
    "the tensors": lambda project: declare(project, "copy: [b]"),
    "narrowed": lambda project: declare(project, "steps: {min: 2}"),
}


@pytest.mark.parametrize("conflict", CONFLICTS)
def test_a_sum_that_cannot_be_made_again_is_not_given_up(run, conflict):
    before = content(run / "build")
    CONFLICTS[conflict](run)
    for flags in ([], ["-B"]):
        message = run.failure(*flags)
        assert conflict in message and "step-1.safetensors" in message
    assert {name: data for name, data in content(run / "build").items() if not name.endswith(".conflict")} == before


@pytest.mark.parametrize("conflict", CONFLICTS)
def test_a_sum_starts_over_while_all_its_inputs_remain(run, conflict):
    save(run, 1)
    CONFLICTS[conflict](run)
    assert run.states() == {"out": "built"}
    before = {name: data for name, data in content(run / "build").items() if not name.endswith(".bak")}
    shutil.rmtree(run / "build")
    run.run()
    assert content(run / "build") == before


def test_a_lost_state_is_made_again_while_that_is_possible(run):
    save(run, 1)
    state = content(run / STATE)
    (run / STATE).unlink()
    assert run.build()["out"]["reasons"] == ["its running sum is missing or behind"]
    assert content(run / STATE) == state


@pytest.mark.parametrize("keys", ["", "dtype: float16", "output: build/renamed.safetensors"])
def test_a_lost_state_does_not_cost_the_output(run, keys):
    (run / STATE).unlink()
    declare(run, keys)
    assert "is missing" in run.failure()
    assert_mean(run / OUTPUT, 1, 2, 3)
    declare(run)
    run.run("-B")
    assert_mean(run / OUTPUT, 2, 3)


def test_a_clone_with_the_lock_and_no_sum_is_refused(run):
    shutil.rmtree(run / "build")
    shutil.rmtree(run / ".ckptbuild")
    lock = content(run / "ckptbuild.lock")
    assert "is missing, and run/step-1.safetensors is gone" in run.failure()
    assert content(run / "ckptbuild.lock") == lock
    run.run("-B")
    assert_mean(run / OUTPUT, 2, 3)


def test_a_damaged_state_is_refused_and_left_alone(run):
    save(run, 4)
    sound, output = content(run / STATE), content(run / OUTPUT)
    places = [*range(0, len(sound), 23), *range(len(sound) - 9, len(sound))]
    flipped = [sound[:place] + bytes([sound[place] ^ 0x10]) + sound[place + 1 :] for place in places]
    for damaged in (*flipped, *(sound[:place] for place in places[::3]), sound + b"\n"):
        (run / STATE).write_bytes(damaged)
        message = run.failure()
        assert message.startswith(STATE) and ("move it away" in message or "restore" in message)
        assert content(run / "build") == {os.path.basename(STATE): damaged, os.path.basename(OUTPUT): output}


def test_a_state_of_a_newer_version_is_refused(run):
    data = content(run / STATE)
    start = len(data) - 40 - int.from_bytes(data[-8:], "little")
    text = json.dumps(json.loads(data[start:-40]) | {"version": 2}).encode()
    data = data[:start] + text + digests.of_bytes(text).encode() + len(text).to_bytes(8, "little")
    (run / STATE).write_bytes(data)
    assert "its format version is 2; upgrade ckptbuild" in run.failure("-B", "--overwrite")
    assert content(run / STATE) == data


@pytest.mark.parametrize(
    ("spoil", "fact"),
    [
        ({"w": np.full(6, np.nan, "float32")}, "NaN"),
        ({"w": np.zeros(7, "float32")}, "'w' does not match"),
        ({"extra": np.zeros(1, "float32")}, "'extra' does not match"),
    ],
)
def test_a_bad_checkpoint_does_not_enter_the_sum(run, spoil, fact):
    save_file(weights(4) | spoil, run / "run/step-4.safetensors")
    message = run.failure()
    assert message.startswith("run/step-4.safetensors") and fact in message
    assert not litter(run.root)
    save(run, 4)
    run.run()
    assert_mean(run / OUTPUT, 1, 2, 3, 4)


def test_masks_and_counters_are_kept(project):
    declare(project)
    mask = np.array([0, -np.inf, 0.1], "float32")
    for step in (1, 2, 3):
        save_file({"mask": mask, "seen": np.array([step])}, project.path(f"run/step-{step}.safetensors"))
        project.run()
    result = load_file(project / OUTPUT)
    assert result["mask"].tobytes() == mask.tobytes() and result["seen"] == 3


@pytest.mark.parametrize("key", ["last: 2", "every: 2", "method: linear"])
def test_keys_that_make_no_sense_are_refused(project, key):
    declare(project, key)
    assert "running" in project.run(code=2).err


@pytest.mark.parametrize("key", ["last: 2", "every: 2", "span: 2", "best: {metric: loss, mode: min}"])
def test_a_selection_that_moves_is_refused(project, key):
    declare(project, key)
    assert f"it cannot have '{key.partition(':')[0]}'" in project.run(code=2).err
