"""A running sum that is lost, old, interrupted by a failure or overtaken by a rollback."""

import shutil

import pytest
import tiny

OUTPUT, STATE = "build/a.safetensors", "build/a.safetensors.state"


@pytest.fixture
def project(project):
    project.manifest("sources: {run: run}\naverages: {a: {from: run, running: true, dtype: float16}}")
    return project


def rotate(project, *steps):
    """The trainer keeps only its newest, and a build sees each."""
    for step in steps:
        shutil.rmtree(project / "run", ignore_errors=True)
        tiny.save_run(project, [step])
        project.run()


def test_a_failed_build_leaves_the_sum_as_it_was(project):
    rotate(project, 1, 2)
    state = (project / STATE).read_bytes()
    tiny.save(project, "run/step-3.safetensors", 1e9)
    assert "float16" in project.failure()
    assert (project / STATE).read_bytes() == state
    rotate(project, 6)
    assert tiny.value(project, OUTPUT) == 3


def test_an_older_copy_of_the_sum_is_refused(project):
    rotate(project, 1, 2)
    older = (project / STATE).read_bytes()
    rotate(project, 3, 4, 5)
    (project / STATE).write_bytes(older)
    assert "is older than the lock says, and run/step-3.safetensors is gone" in project.failure()
    assert tiny.value(project, OUTPUT) == 3


def test_a_gap_is_a_lasting_notice(project):
    rotate(project, 10, 20, 30, 60, 70)
    shutil.rmtree(project / ".ckptbuild")
    assert "gap between steps 30 and 60" in "".join(project.run("status", "-v")[1:])
    assert "gap" not in "".join(project.run()[1:])


@pytest.mark.parametrize("name", ["step-3", "step-3-loss0.2"])
def test_a_repeated_step_is_an_error_that_outlasts_its_file(project, name):
    rotate(project, 1, 2, 3)
    (project / "run/step-3.safetensors").unlink()
    tiny.save(project, f"run/{name}.safetensors", 30)
    assert name in project.failure()
    (project / f"run/{name}.safetensors").unlink()
    assert "may hold a save that the trainer abandoned" in project.failure()
    tiny.save_run(project, [4])
    assert f"to go on with it, delete {STATE}.conflict" in project.failure()
    assert tiny.value(project, OUTPUT) == 2
    (project / f"{STATE}.conflict").unlink()
    project.run()
    assert tiny.value(project, OUTPUT) == 2.5


def test_a_repeated_step_replaces_the_earlier_save_while_the_others_remain(project):
    tiny.save_run(project, [1, 2, 3])
    project.run()
    tiny.save(project, "run/step-3.safetensors", 6)
    project.run()
    assert tiny.value(project, OUTPUT) == 3


def test_clean_and_a_build_keep_the_model_of_a_run_that_is_gone(project):
    rotate(project, 1, 3)
    shutil.rmtree(project / "run")
    for command in ("clean", "build"):
        project.run(command)
        assert tiny.value(project, OUTPUT) == 2
