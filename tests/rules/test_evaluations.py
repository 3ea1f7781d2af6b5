"""Evaluations, sliding windows and outputs that are not kept. A model's loss is its distance from 4.5."""

import csv
import shutil
import sys

import pytest
from tiny import save, save_run, steps, value

import ckptbuild

SCRIPT = """
    import json, os, struct, sys
    (w,) = struct.unpack("<f", open(sys.argv[1], "rb").read()[-4:])
    models = [name for _, _, names in os.walk("build") for name in names if name.endswith(".safetensors")]
    with open("calls", "a") as log:
        print(w, len(models), file=log)
    if os.path.exists(f"fail-{w:g}"):
        sys.exit("out of memory")
    print("loading")
    print(json.dumps({"loss": abs(w - 4.5), "size": w}))
"""
RUN = f"'{sys.executable} -SE eval.py ${{checkpoint}}'"
SHIP = "exports: {ship: {from: val, best: {metric: loss, mode: min}, format: safetensors}}"
SWEEP = f"""
    sources: {{run: run}}
    averages: {{swa: {{from: run, last: '${{k}}', matrix: {{k: [2, 4, 6]}}, keep: false}}}}
    evaluations: {{val: {{from: [run, swa], run: {RUN}}}}}
    {SHIP}
"""
CURVE = f"""
    sources: {{run: run}}
    averages: {{lawa: {{from: run, last: 2, sliding: true, keep: false}}}}
    evaluations: {{val: {{from: [run, lawa], run: {RUN}}}}}
    {SHIP}
"""


@pytest.fixture(autouse=True)
def script(project):
    project.write("eval.py", SCRIPT)


def calls(project):
    """The value of each model that was evaluated since the last call of this."""
    lines = (project / "calls").read_text().splitlines() if (project / "calls").exists() else []
    (project / "calls").unlink(missing_ok=True)
    return sorted(float(line.split()[0]) for line in lines)


def table(project):
    with open(project / "build/val.csv", newline="") as file:
        return {row["candidate"]: (int(row["step"]), float(row["loss"])) for row in csv.DictReader(file)}


def models(project):
    return sorted(path.stem for path in project.root.glob("build/*.safetensors"))


def rotate(project, step, keep=3):
    save_run(project, [step])
    (project / f"run/step-{step - keep}.safetensors").unlink(missing_ok=True)


def test_the_best_average_is_shipped(project):
    project.manifest(SWEEP)
    save_run(project, range(1, 7))
    outcome = project.run()
    assert value(project, "build/ship.safetensors") == 4.5
    assert table(project) == {f"run/step-{s}.safetensors": (s, abs(s - 4.5)) for s in range(1, 7)} | {
        "swa@2": (6, 1),
        "swa@4": (6, 0),
        "swa@6": (6, 1),
    }
    shown = outcome.out + outcome.err
    assert shown.index("1     swa@4") < shown.index("step-5") < shown.index("step-1")
    assert "safetensors of swa@4" in shown
    assert models(project) == ["ship", "swa@4"]
    assert set(project.states().values()) == {"fresh"}
    assert project.run("status", "--check").code == 0


def test_a_plain_checkpoint_wins_if_it_is_better(project):
    project.manifest(SWEEP)
    save_run(project, [4, 20, 21, 22, 23, 24])
    assert steps(project.build()["ship"]) == [4] and value(project, "build/ship.safetensors") == 4


def test_scores_are_in_json_and_python(project):
    project.manifest(SWEEP)
    save_run(project, range(1, 7))
    scores = project.build()["val"]["scores"]
    assert scores[0] == {"candidate": "swa@4", "step": 6, "loss": 0, "size": 4.5}
    assert ckptbuild.build(manifest=project / "ckptbuild.yaml")["val"].scores == scores


def test_no_candidate_is_evaluated_twice(project, tmp_path):
    project.manifest(SWEEP)
    save_run(project, range(1, 7))
    project.run("--cache", tmp_path / "cache")
    assert calls(project) == [1, 2, 3, 3.5, 4, 4.5, 5, 5.5, 6]
    save(project, "run/step-7.safetensors", 8)
    project.run("--cache", tmp_path / "cache")
    assert calls(project) == pytest.approx([28 / 6, 23 / 4, 7, 8])
    shutil.rmtree(project / ".ckptbuild")
    assert set(project.states().values()) == {"fresh"}
    expected = table(project)
    for name in (".ckptbuild", "build"):
        shutil.rmtree(project / name)
    project.run()
    assert not calls(project)
    for name in (".ckptbuild", "build"):
        shutil.rmtree(project / name)
    (project / "ckptbuild.lock").unlink()
    project.root = project.root.rename(tmp_path / "clone")
    project.run("--cache", tmp_path / "cache")
    assert not calls(project) and table(project) == expected


def test_an_edit_of_the_script_scores_all_again(project):
    project.manifest(SWEEP)
    save_run(project, range(1, 7))
    project.run()
    calls(project)
    project.write("eval.py", SCRIPT.replace("4.5", "5.5"))
    project.run()
    assert len(calls(project)) == 9 and value(project, "build/ship.safetensors") == 5.5


@pytest.mark.parametrize(("failing", "name"), [(3, "run/step-3.safetensors"), (5.5, "swa@2")])
def test_a_failure_is_named_and_the_other_scores_stay(project, failing, name):
    project.manifest(SWEEP)
    save_run(project, range(1, 7))
    project.write(f"fail-{failing}", "")
    assert name in project.failure()
    assert len(calls(project)) == 9 and len(table(project)) == 8 and "ship" not in models(project)
    assert name in project.failure()
    calls(project)
    (project / f"fail-{failing}").unlink()
    project.run()
    assert calls(project) == [failing] and value(project, "build/ship.safetensors") == 4.5


@pytest.mark.parametrize("jobs", [[], ["-j", "1"], ["-j", "16"]])
def test_a_sweep_of_fifty_holds_few_on_disk(project, jobs):
    project.manifest(SWEEP.replace("[2, 4, 6]", str(list(range(2, 52)))).replace("[run, swa]", "swa"))
    save_run(project, range(1, 52))
    project.run(*jobs)
    held = [int(line.split()[1]) for line in (project / "calls").read_text().splitlines()]
    assert len(held) == 50 and max(held) <= 6
    assert value(project, "build/ship.safetensors") == 26 and models(project) == ["ship", "swa@51"]


def test_the_curve_and_the_winner_outlive_their_checkpoints(project):
    project.manifest(CURVE)
    save_run(project, [1])
    for step in range(2, 11):
        rotate(project, step)
        project.run()
    assert calls(project) == [half / 2 for half in range(2, 21)]
    assert table(project) == {f"run/step-{s}.safetensors": (s, abs(s - 4.5)) for s in range(1, 11)} | {
        f"lawa@{s}": (s, abs(s - 5)) for s in range(2, 11)
    }
    assert value(project, "build/ship.safetensors") == 4.5 and models(project) == ["lawa@5", "ship"]
    shutil.rmtree(project / ".ckptbuild")
    assert set(project.states().values()) == {"fresh"}
    assert project.run("status", "--check", "--lock-only").code == 0
    project.run("clean")
    project.run("-B")
    assert value(project, "build/ship.safetensors") == 4.5 and len(table(project)) == 19
    assert not list(project.root.glob("build/*.bak"))


def test_the_winner_reaches_a_later_export(project):
    project.manifest(CURVE)
    save_run(project, [1])
    for step in range(2, 11):
        rotate(project, step)
        project.run("val")
    project.run()
    assert value(project, "build/ship.safetensors") == 4.5


def test_a_plain_winner_stays_after_the_trainer_deletes_it(project):
    project.manifest(CURVE)
    save_run(project, [1])
    for step in range(2, 8):
        rotate(project, step)
        save(project, f"run/step-{step}.safetensors", 4.5 if step == 2 else 10 * step)
        project.run()
    assert value(project, "build/ship.safetensors") == 4.5 and not list(project.root.glob("build/*.bak"))


def train(project, manifest=CURVE, last=8, code=0):
    project.manifest(manifest)
    save_run(project, [1])
    for step in range(2, last + 1):
        rotate(project, step)
        project.run("-k", code=code)


def test_a_broken_script_costs_neither_the_winner_nor_the_curve(project):
    train(project)
    before = (project / "build/val.csv").read_bytes()
    project.write("eval.py", "raise SystemExit(1)")
    project.run(code=1)
    assert "lawa@5" in models(project)
    project.write("eval.py", SCRIPT)
    shutil.rmtree(project / ".ckptbuild")
    project.run()
    assert (project / "build/val.csv").read_bytes() == before and models(project) == ["lawa@5", "ship"]


def test_scores_of_an_older_script_are_left_out_with_a_notice(project):
    train(project)
    project.write("eval.py", SCRIPT.replace("4.5", "1"))
    rotate(project, 9)
    project.run()
    assert set(table(project)) == {"lawa@5", "lawa@8", "lawa@9", *(f"run/step-{s}.safetensors" for s in (7, 8, 9))}
    assert "no score for run/step-1.safetensors" in project.build()["val"]["notices"][0]


def test_a_window_that_failed_waits_for_its_score(project):
    project.write("fail-4.5", "")
    train(project, code=None)
    assert "lawa@5" in project.failure()
    (project / "fail-4.5").unlink()
    project.run()
    assert value(project, "build/ship.safetensors") == 4.5


def test_few_windows_wait_for_a_script_that_never_works(project):
    project.write("eval.py", "raise SystemExit(1)")
    train(project, code=1)
    assert models(project) == ["lawa@2", "lawa@3", "lawa@4", "lawa@5"]


def test_a_trainer_that_outruns_the_builds_leaves_a_notice(project):
    train(project, last=4)
    assert not project.build()["val"]["notices"]
    for step in range(5, 10):
        rotate(project, step)
    project.run()
    assert "gap between steps 4 and 7" in project.build()["val"]["notices"][0]


@pytest.mark.parametrize("during", [1, 2])
def test_a_checkpoint_that_goes_before_it_has_a_score_is_named(project, during):
    project.write("eval.py", SCRIPT + f"    if w == {during}: os.remove('run/step-2.safetensors')")
    project.manifest(f"evaluations: {{val: {{from: run/, run: {RUN}}}}}")
    save_run(project, [1, 2, 3])
    project.run()
    save_run(project, [4])
    assert "no score for run/step-2.safetensors" in project.run().err


def test_a_command_that_writes_into_its_candidates_fails(project):
    project.write("eval.py", "import sys; open(sys.argv[1] + '/results.json', 'w'); print('{\"loss\": 1}')")
    project.manifest(CURVE)
    for step in (1, 2):
        save(project, f"run/checkpoint-{step}/model.safetensors", step)
        project.write(f"run/checkpoint-{step}/config.json", "{}")
    assert "run/checkpoint-2, lawa@2 could not be scored: it changed while" in project.failure()


@pytest.mark.parametrize("sliding", ["true", "false"])
def test_a_curve_never_mixes_two_recipes(project, sliding):
    manifest = CURVE.replace("sliding: true", f"sliding: {sliding}")
    train(project, manifest, last=5)
    project.manifest(manifest.replace("last: 2", "last: 3"))
    scores = project.build()["val"]["scores"]
    assert [(row["step"], row["size"]) for row in scores if "lawa" in row["candidate"]] == [(5, 4)]


@pytest.mark.parametrize("line", ["loss 0.3 at step 500", "1,234.5", "done in 3"])
def test_a_number_among_other_text_is_no_score(project, line):
    project.manifest(f"evaluations: {{val: {{from: run/, run: 'echo {line}'}}}}")
    save_run(project, [1])
    assert "print only a number" in project.failure()


def test_a_nan_never_wins(project):
    project.write("eval.py", SCRIPT.replace("abs(w - 4.5)", "abs(w - 4.5) or float('nan')"))
    project.manifest(SWEEP)
    save_run(project, range(1, 7))
    built = project.build()
    assert built["val"]["scores"][-1] == {"candidate": "swa@4", "step": 6, "loss": None, "size": 4.5}
    assert value(project, "build/ship.safetensors") == 5


def test_a_finished_window_is_not_made_from_fewer_inputs(project):
    project.manifest("averages: {lawa: {from: run/, last: 3, sliding: true}}")
    save_run(project, [1, 2])
    for step in range(3, 7):
        rotate(project, step)
        assert [name for name, state in project.states().items() if state == "built"] == [f"lawa@{step}"]
    project.run("-B")
    assert [value(project, f"build/lawa@{step}.safetensors") for step in range(3, 7)] == [2, 3, 4, 5]
    assert len(list(project.root.glob("build/*"))) == 4


def test_span_and_sliding_every(project):
    project.manifest("""
        sources: {run: run}
        averages:
          recent: {from: run, span: 30}
          curve: {from: run, span: 20, sliding: {every: 40}, output: 'curve/${step}.safetensors'}
    """)
    save_run(project, range(10, 101, 10))
    built = {name: steps(target) for name, target in project.build().items()}
    assert built == {"recent": [80, 90, 100], "curve@40": [30, 40], "curve@80": [70, 80]}
    assert value(project, "curve/80.safetensors") == 75


def test_one_target_for_each_run(project):
    project.manifest("""
        x-window: &window {last: 2}
        averages:
          swa: {<<: *window, from: 'runs/${exp}', matrix: {exp: {glob: 'runs/*'}}}
          other: {from: runs/a, last: 1}
    """)
    save_run(project, [1, 2], "runs/a/step-{}.safetensors")
    assert project.states("swa@*") == {"swa@a": "built"}
    save_run(project, [3, 5], "runs/b/step-{}.safetensors")
    assert project.states("swa@*") == {"swa@a": "fresh", "swa@b": "built"}
    assert value(project, "build/swa@b.safetensors") == 4


@pytest.mark.parametrize("origin", ["val", "swa"])
def test_nothing_is_picked_silently(project, origin):
    project.manifest(SWEEP.replace("from: val, best: {metric: loss, mode: min}", f"from: {origin}"))
    save_run(project, range(1, 7))
    assert "best" in project.run(code=2).err


def test_an_output_that_is_not_kept_is_made_for_what_needs_it(project):
    manifest = """
        averages: {swa: {from: run/, last: 2, keep: false}}
        exports: {ship: {from: swa, format: safetensors, dtype: float32}}
    """
    project.manifest(manifest)
    save_run(project, [1, 2])
    project.run()
    assert models(project) == ["ship"] and set(project.states().values()) == {"fresh"}
    project.manifest(manifest.replace("float32", "float16"))
    project.run()
    assert models(project) == ["ship"] and value(project, "build/ship.safetensors").dtype == "float16"
    project.run("swa")
    assert value(project, "build/swa.safetensors") == 1.5


def test_a_soup_uses_the_scores_of_an_evaluation(project):
    project.write("eval.py", SCRIPT.replace('"loss"', '"score"'))
    project.manifest(f"""
        sources: {{run: run}}
        evaluations: {{val: {{from: run, run: {RUN}}}}}
        averages: {{soup: {{from: run, method: greedy, mode: min, evaluate: {RUN}}}}}
    """)
    save_run(project, [4, 5])
    project.run("val")
    assert calls(project) == [4, 5]
    project.run("soup")
    assert calls(project) == [4.5]


def test_a_new_run_in_an_old_run_s_folder_is_pointed_out(project):
    project.manifest(CURVE)
    save_run(project, [4, 5, 6])
    assert "new run" not in project.run().err
    shutil.rmtree(project / "run")
    save_run(project, [1, 2])
    assert "up to step 6" in project.run().err
