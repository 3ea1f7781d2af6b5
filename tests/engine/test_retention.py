"""An output that cannot be made again gives way only to its successor."""

import shutil
import sys

import pytest
import tiny

BEST = "best: {metric: loss, mode: min}"
TOP = "build/top.safetensors"


def scored(project, step, loss, run="run"):
    tiny.save(project, f"{run}/step-{step}-loss{loss}.safetensors", step)


def delete(project, *steps, run="run"):
    for step in steps:
        (path,) = project.root.glob(f"{run}/step-{step}[-.]*")
        path.unlink()


def backups(project):
    return {path.name: tiny.value(project, path) for path in project.root.glob("build/*.bak*")}


def declare(project, name="top", keys=BEST, more=""):
    project.manifest(f"sources: {{run: run}}\naverages: {{{name}: {{from: run, output: {TOP}, {keys}}}}}\n{more}")


@pytest.fixture
def best(project):
    """The best is step 1, which the trainer has deleted."""
    scored(project, 1, 0.1)
    scored(project, 2, 0.9)
    declare(project)
    project.run()
    delete(project, 1)
    return project


@pytest.mark.parametrize("ledger", [True, False])
def test_a_renamed_target_keeps_its_best(best, ledger):
    if not ledger:
        shutil.rmtree(best / ".ckptbuild")
    declare(best, "winner")
    assert best.states() == {"winner": "fresh"}
    assert (tiny.value(best, TOP), backups(best)) == (1, {})


def test_an_older_lock_keeps_the_newer_best(best):
    older = (best / "ckptbuild.lock").read_bytes()
    scored(best, 3, 0.05)
    best.run()
    delete(best, 3)
    (best / "ckptbuild.lock").write_bytes(older)
    best.run()
    assert (tiny.value(best, TOP), backups(best)) == (3, {})


def test_each_run_keeps_its_best_when_a_variable_switches_between_them(project):
    project.manifest(f"""
        vars: {{exp: a}}
        sources: {{run: '${{exp}}'}}
        averages: {{top: {{from: run, {BEST}, output: 'build/${{exp}}.safetensors'}}}}
    """)
    for run, step, loss in (("a", 1, 0.1), ("a", 2, 0.9), ("b", 5, 0.5)):
        scored(project, step, loss, run)
    project.run()
    delete(project, 1, run="a")
    for exp in "ba":
        project.run("--set", f"exp={exp}")
    assert [tiny.value(project, f"build/{exp}.safetensors") for exp in "ab"] == [1, 5]


def test_forcing_a_later_target_keeps_the_best_as_a_backup(best):
    declare(best, more="commands: {size: {run: 'wc -c ${top} > ${output}'}}")
    best.run("-B", "size")
    assert (tiny.value(best, TOP), backups(best)) == (2, {"top.safetensors.bak": 1})


@pytest.mark.parametrize("names", [[], ["top"]])
def test_clean_spares_it(best, names):
    best.run("clean", *names)
    assert tiny.value(best, TOP) == 1


def test_an_average_stands_for_a_run_that_is_gone(project):
    tiny.save_run(project, [1, 3])
    declare(project, keys="last: 2")
    project.run()
    shutil.rmtree(project / "run")
    declare(project, keys="last: 2", more="exports: {small: {from: top, format: safetensors}}")
    targets = project.build()
    assert "its checkpoints are gone" in targets["top"]["notices"][0]
    assert tiny.value(project, "build/small.safetensors") == 2
    project.run("clean")
    assert [path.name for path in (project / "build").iterdir()] == ["top.safetensors"]


def test_a_window_that_only_shrank_is_kept_as_a_backup(project):
    tiny.save_run(project, [1, 2, 3])
    declare(project, keys="")
    project.run()
    delete(project, 1)
    project.run()
    assert (tiny.value(project, TOP), backups(project)) == (2.5, {"top.safetensors.bak": 2})


def test_a_file_with_no_step_that_is_overwritten_leaves_a_backup(project):
    declare(project, keys="")
    for value in (1, 2):
        tiny.save(project, "run/model.safetensors", value)
        project.run()
    assert (tiny.value(project, TOP), backups(project)) == (2, {"top.safetensors.bak": 1})


def test_a_command_cannot_be_run_again_on_a_checkpoint_that_was_overwritten(project):
    project.manifest(
        f"sources: {{m: model.safetensors}}\ncommands: {{c: {{run: 'cp ${{m}} ${{output}}', output: {TOP}}}}}"
    )
    for value in (1, 2):
        tiny.save(project, "model.safetensors", value)
        project.run("clean")
        project.run()
    assert (tiny.value(project, TOP), backups(project)) == (2, {"top.safetensors.bak": 1})


@pytest.mark.parametrize("step", [100, 200])
def test_a_soup_that_loses_one_of_its_runs_is_no_window(project, step):
    project.manifest(f"sources: {{all: 'runs/*/step-*'}}\naverages: {{top: {{from: all, output: {TOP}}}}}")
    tiny.save(project, "runs/a/step-100.safetensors", 1)
    tiny.save(project, f"runs/b/step-{step}.safetensors", 3)
    project.run()
    shutil.rmtree(project / "runs/a")
    tiny.save(project, "runs/c/step-300.safetensors", 5)
    project.run()
    assert (tiny.value(project, TOP), backups(project)) == (4, {"top.safetensors.bak": 2})


@pytest.mark.parametrize("name", ["step-{0}/model", "step-{0}/model-{0}", "step-{0}-loss0.{0}5/model"])
def test_a_window_over_a_folder_for_each_save_leaves_no_backup(project, name):
    declare(project, keys="last: 2")
    for first in (1, 2, 5):
        shutil.rmtree(project / "run", ignore_errors=True)
        tiny.save_run(project, [first, first + 1], f"run/{name}.safetensors")
        project.run()
    assert (tiny.value(project, TOP), backups(project)) == (5.5, {})


def test_two_outputs_that_were_copied_from_each_other_do_not_both_go(project):
    tiny.save_run(project, [1, 3])
    for first, second in ("ab", "ba"):
        project.manifest(f"""
            sources: {{run: run}}
            averages: {{mean: {{from: run, output: {first}.safetensors}}}}
            commands: {{copy: {{run: 'cp ${{mean}} ${{output}}', output: {second}.safetensors}}}}
        """)
        project.run()
    shutil.rmtree(project / "run")
    project.run("clean")
    assert tiny.value(project, "b.safetensors") == 2


def test_the_lock_alone_knows_which_version_of_an_average_an_export_has(project):
    tiny.save_run(project, [1, 2])
    declare(project, keys="last: 2", more="exports: {small: {from: top, format: safetensors}}")
    project.run()
    tiny.save_run(project, [3])
    delete(project, 1)
    project.run("top")
    shutil.rmtree(project / ".ckptbuild")
    project.run("clean", "top")
    project.run("clean")
    assert tiny.value(project, "build/small.safetensors") == 1.5


def test_a_follower_that_is_built_later_leaves_no_backup_though_the_ledger_was_deleted(project):
    tiny.save_run(project, [1, 2])
    declare(project, keys="last: 2", more="exports: {small: {from: top, format: safetensors}}")
    project.run()
    shutil.rmtree(project / ".ckptbuild")
    tiny.save_run(project, [3])
    delete(project, 1)
    project.run("top")
    project.run()
    assert (tiny.value(project, "build/small.safetensors"), backups(project)) == (2.5, {})


def test_a_diverged_run_leaves_the_last_good_average(project):
    tiny.save_run(project, [1, 3])
    declare(project, keys="last: 2")
    project.run()
    for step, oldest in ((4, 1), (5, 3)):
        tiny.save(project, f"run/step-{step}.safetensors", float("nan"))
        delete(project, oldest)
        assert "holds a NaN" in project.failure()
    assert tiny.value(project, TOP) == 2


def test_a_greedy_soup_outlives_its_members_until_a_better_one_comes(project):
    project.write(
        "score.py",
        """
        import struct, sys
        open("calls", "a").write("x")
        print(abs(struct.unpack("<f", open(sys.argv[1], "rb").read()[-4:])[0] - 10))
        """,
    )
    declare(project, keys=f"method: greedy, mode: min, evaluate: '{sys.executable} score.py ${{checkpoint}}'")
    for step, value in ((1, 8), (2, 13), (3, 30)):
        tiny.save(project, f"run/step-{step}.safetensors", value)
    project.run()
    assert tiny.value(project, TOP) == 10.5

    delete(project, 1, 2)
    tiny.save(project, "run/step-4.safetensors", 12)
    reason, members = project.build()["top"]["notices"]
    assert "the rest score no better" in reason and members.startswith("kept 2 of 3: step-1")
    assert tiny.value(project, TOP) == 10.5

    before = [(project / name).read_bytes() for name in ("calls", "ckptbuild.lock")]
    shutil.rmtree(project / ".ckptbuild")
    project.run("status", "--check")
    assert project.states() == {"top": "fresh"}
    assert [(project / name).read_bytes() for name in ("calls", "ckptbuild.lock")] == before

    tiny.save(project, "run/step-5.safetensors", 8.25)
    assert project.states() == {"top": "built"}
    assert (tiny.value(project, TOP), backups(project)) == (10.125, {})


def test_an_export_does_not_pick_from_a_sweep(project):
    tiny.save_run(project, [1, 2, 3])
    sweep = "sources: {run: run}\naverages: {last: {from: run, last: '${k}', matrix: {k: [2, 3]}}}\n"
    project.manifest(sweep + "exports: {ship: {from: last, format: safetensors}}")
    assert "name one, as in 'from: last@3'" in project.run(code=2).err
    project.manifest(sweep + "exports: {ship: {from: last@3, format: safetensors}}")
    project.run()
    assert tiny.value(project, "build/ship.safetensors") == 2
