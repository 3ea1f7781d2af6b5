"""What a command writes reaches its place whole: siblings, modes and links."""

import os

import pytest
import tiny

AVERAGE = "sources: {run: run}\naverages: {mean: {from: run}}\n"


def declare(project, run):
    tiny.save_run(project, [1, 3])
    project.manifest(AVERAGE + f"commands: {{a: {{run: '{run}'}}}}")


def test_a_file_beside_the_output_fails_by_name(project):
    declare(project, "echo graph > ${output}; echo weights > ${output}.data")
    assert "wrote a.data beside ${output}" in project.failure()
    assert not (project / "build/a").exists()


def test_a_hard_link_to_an_input_runs_once_and_becomes_a_copy(project):
    declare(project, "echo >> runs; ln ${mean} ${output}")
    assert [project.states()["a"] for _ in range(2)] == ["built", "fresh"]
    assert (project / "runs").read_text() == "\n"
    assert tiny.value(project, "build/a") == 2 and (project / "build/a").stat().st_nlink == 1


@pytest.mark.parametrize("mode", [0o600, 0o755])
def test_a_mode_survives_equal_bytes_and_the_cache(project, mode):
    declare(project, "echo x > ${output}")
    project.run()
    declare(project, f"echo x > ${{output}}; chmod {mode:o} ${{output}}")
    for state in ("built", "restored"):
        assert project.states("--cache", "cache")["a"] == state
        assert (project / "build/a").stat().st_mode & 0o777 == mode
        project.run("clean")


def test_a_private_file_is_private_in_the_cache(project):
    declare(project, "echo token > ${output}; chmod 600 ${output}")
    project.run("a", "--cache", "cache")
    (stored,) = (path for path in project.root.glob("cache/*/files/*") if path.read_bytes() == b"token\n")
    assert not stored.stat().st_mode & 0o077


def test_a_relative_link_leads_to_its_goal_from_the_final_place(project):
    declare(project, "mkdir ${output}; ln -sr ${mean} ${output}/model.safetensors")
    for state in ("built", "restored"):
        assert project.states("--cache", "cache")["a"] == state
        assert os.readlink(project / "build/a/model.safetensors") == "../mean.safetensors"
        assert tiny.value(project, "build/a/model.safetensors") == 2
        project.run("status", "--check")
        project.run("clean")


def test_a_link_that_leads_nowhere_fails(project):
    declare(project, "mkdir ${output}; ln -s absent ${output}/model")
    assert "${output}/model is a link that leads nowhere" in project.failure()
