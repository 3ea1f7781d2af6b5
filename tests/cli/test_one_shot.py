"""`average` and `export` with no manifest."""

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file


@pytest.fixture
def project(project):
    tiny.save_run(project, [1, 2, 4, 10])
    project.write("scores.csv", "step,loss\n1,0.1\n2,0.5\n4,0.2\n10,0.9\n")
    return project


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--last 2 --dtype bfloat16", "last: 2, dtype: bfloat16"),
        ("--method ema --decay 0.5 --no-debias", "method: ema, decay: 0.5, debias: false"),
        ("--method weighted --weights 1,-2,3,4", "method: weighted, weights: [1, -2, 3, 4]"),
        ("--method weighted --weights -1,2,3,4", "method: weighted, weights: [-1, 2, 3, 4]"),
        ("--steps min=2,max=4 --copy x --copy y", "steps: {min: 2, max: 4}, copy: [x, y]"),
        ("--best count=2,metric=loss,mode=min --metrics scores.csv", "best: {count: 2, metric: loss, mode: min}"),
    ],
)
def test_flags_give_the_bytes_of_the_same_keys(project, flags, keys):
    project.run("average", "run", "-o", "out.safetensors", *flags.split())
    assert not (project / "ckptbuild.lock").exists()
    project.manifest(f"sources: {{run: {{path: run, metrics: scores.csv}}}}\naverages: {{a: {{from: run, {keys}}}}}")
    project.build()
    assert (project / "out.safetensors").read_bytes() == (project / "build/a.safetensors").read_bytes()


def test_a_glob_that_the_shell_expanded_is_put_in_order(project):
    """The shell sorts by letters, which puts step 10 before step 2."""
    (project / "run/last.safetensors").symlink_to("step-10.safetensors")
    paths = sorted(f"run/{path.name}" for path in (project / "run").iterdir())
    assert tiny.steps(project.targets("average", *paths, "-o", "o.pt")["average"]) == [1, 2, 4, 10]


def test_paths_typed_one_by_one_keep_their_order(project):
    paths = ["run/step-4.safetensors", "run/step-1.safetensors"]
    project.run("average", *paths, "--method", "weighted", "--weights", "3,1", "-o", "out.safetensors")
    assert tiny.value(project, "out.safetensors") == 3.25


def test_a_switch_does_not_take_the_path_after_it(project):
    project.run("average", "--running", "run", "--method", "ema", "--debias", "false", "-o", "out.safetensors")
    assert (project / "out.safetensors.state").exists()


def test_nor_does_a_switch_of_two_words(project):
    assert "no EMA copy" in project.run("export", "--ema-weights", "run", "-o", "out.pt", code=1).err


def test_one_jobs_folder_can_be_named_as_the_input_of_the_next(project):
    project.run("export", "run", "--format", "tf_checkpoint", "-o", "folder")
    project.run("export", "folder", "-o", "out.safetensors")
    assert tiny.value(project, "out.safetensors") == 10


def test_a_repeated_job_is_fresh(project):
    states = [project.targets("export", "run", "-o", "out.npz")["export"]["state"] for _ in range(2)]
    assert states == ["built", "fresh"]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("average run -o out.pt --last 0", 2, "'last' must be at least 1"),
        ("average run -o out.pt --lats 2", 2, "unrecognized arguments: --lats"),
        ("average run -o out.pt --best loss", 2, "write --best count=..."),
        ("export run/step-1.safetensors -o run/step-1.safetensors", 2, "an input of export"),
        ("average run -o scores.csv", 1, "ckptbuild did not write it"),
        ("average run -o run/step-10.safetensors", 1, "ckptbuild did not write it"),
        ("average run -o out.onnx", 1, "an average is no .onnx file"),
        ("average rnu -o out.pt", 1, "did you mean 'run'?"),
    ],
)
def test_a_mistake_gets_a_message_and_costs_no_file(project, words, code, message):
    assert message in project.run(*words.split(), code=code).err
    assert tiny.value(project, "run/step-10.safetensors") == 10


def test_a_glob_over_folders_that_the_shell_expanded_is_put_in_order(project):
    tiny.save_run(project, [1, 2, 10], "deep/step-{}/weights.safetensors")
    paths = [f"deep/step-{step}/weights.safetensors" for step in (1, 10, 2)]
    assert tiny.steps(project.targets("average", *paths, "--last", 2, "-o", "o.pt")["average"]) == [2, 10]


def test_folders_that_earlier_jobs_wrote_can_be_averaged(project):
    for step in (2, 4):
        project.run("export", f"run/step-{step}.safetensors", "--format", "tf_checkpoint", "-o", f"tf{step}")
    project.run("average", "tf2", "tf4", "-o", "out.safetensors")
    assert tiny.value(project, "out.safetensors") == 3


def test_not_even_overwrite_replaces_an_input(project):
    outcome = project.run("average", "run", "-o", "run/step-10.safetensors", "--overwrite", code=1)
    assert "is one of its inputs" in outcome.err
    assert tiny.value(project, "run/step-10.safetensors") == 10


@pytest.mark.parametrize("number", ["1e200", "1e-200", "1e-3", "-1e-3", "-1E+3", "-2.", "+.5e1"])
def test_a_number_in_any_notation(project, number):
    save_file({"w": np.zeros(1)}, project / "base.safetensors")
    save_file({"w": np.ones(1)}, project / "tuned.safetensors")
    line = "average tuned.safetensors --base base.safetensors --method task_arithmetic -o out.safetensors"
    for flag in ("--scale", "--weights"):
        project.run(*line.split(), flag, number)
        assert load_file(project / "out.safetensors")["w"] == float(number)
    project.manifest("""
        vars: {scale: 1}
        averages: {a: {from: ./tuned.safetensors, base: ./base.safetensors, method: task_arithmetic, scale: '${scale}'}}
    """)
    project.run("--set", f"scale={number}")
    assert load_file(project / "build/a.safetensors")["w"] == float(number)


def test_counts_and_sizes_with_an_exponent(project):
    assert tiny.steps(project.targets("average", "run", "--last", "2e0", "-o", "o.pt")["average"]) == [4, 10]
    assert project.run("cache", "prune", "--cache", "c", "--max-size", "1e9", "--json").json["removed"] == 0
    for flags in ("--method ema --decay 1e999", "--last 25e-1"):
        project.run("average", "run", *flags.split(), "-o", "o.pt", code=2)
