"""`best`, and the scores that it goes by."""

import pytest
import tiny

CLEAN = "step,loss\n10,0.9\n20,0.25\n30,0.5\n40,0.7\n"


def declare(project, table=None, best="count: 2, metric: loss, mode: min"):
    if table is not None:
        project.path("scores.csv").write_bytes(table.encode() if isinstance(table, str) else table)
    source = "run" if table is None else "{path: run, metrics: scores.csv}"
    project.manifest(f"sources: {{run: {source}}}\naverages: {{a: {{from: run, best: {{{best}}}}}}}")


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Scores of the run,\n,\n" + CLEAN.title(),
        'Step , LOSS\n\n10,"0,9"\n15,\n,\n20,"0,25"\n30,"0,5"\n40,NaN\nmean,"0,1"\n',
        ",step,loss\n0,10.0,9e-1\n1,20.0,2.5E-1\n2,30.0,.5\n",
        "step,loss\n20,5\nstep,loss\n20,0.25\n30,0.5\n10,0.9",
        "file,loss\n./run/step-10.safetensors,0.9\nstep-20.safetensors,0.25\nrun\\step-30,0.5\n",
        '{"step":10,"loss":0.9}\n\n{"step": 20, "loss": 0.25}\n{"step": 30, "lr": 1}\n{"step": 30, "loss": 0.5}\n{"st',
    ],
)
def test_a_metrics_file_as_people_save_it(project, table):
    tiny.save_run(project, [10, 20, 30, 40])
    declare(project, table)
    assert [(row["step"], row["score"]) for row in project.build()["a"]["inputs"]] == [(20, 0.25), (30, 0.5)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.encode("utf-16"), "scores.csv: not UTF-8 text"),
        (CLEAN.replace("loss", "lose"), "no column 'loss'; did you mean 'lose'?"),
        (CLEAN.replace("step", "time"), "no header names a step"),
        (CLEAN.replace(".", ","), "scores.csv:2: more cells than the header has"),
        ("step;loss\n10;1,250\n20;2,500\n", "scores.csv:2: in '1,250' the comma may mark decimals or thousands"),
        (CLEAN.replace("0.5", "good"), "scores.csv:4: the score 'good' is not a number"),
        ("step,loss\n11,1\n21,2\n", "no row of scores.csv is at the step"),
    ],
)
def test_a_metrics_file_that_cannot_be_trusted_names_the_cause(project, table, message):
    tiny.save_run(project, [10, 20, 30, 40])
    declare(project, table)
    assert message in project.failure()


def test_a_checkpoint_never_gets_its_neighbours_score(project):
    tiny.save_run(project, range(10, 70, 10))
    declare(project, "step,loss\n20,0.9\n40,0.1\n60,0.5\n")
    target = project.build()["a"]
    assert tiny.steps(target) == [40, 60]
    assert "having no score for 'loss': run/step-10" in target["notices"][0]


def test_better_scores_whose_files_are_gone_get_a_notice(project):
    tiny.save_run(project, [8, 9, 10], "run/epoch_{}.pt")
    declare(project, "epoch,acc\n" + "".join(f"{e},{-abs(e - 5)}\n" for e in range(1, 11)), "metric: acc, mode: max")
    target = project.build()["a"]
    assert tiny.names(target) == ["epoch_8.pt"]
    assert "belong to checkpoints that are gone" in target["notices"][0]


def test_ties_go_to_the_newer(project):
    tiny.save_run(project, [10, 20, 30])
    declare(project, "step,loss\n10,1\n20,1\n30,1\n")
    assert tiny.steps(project.build()["a"]) == [20, 30]


def test_a_stored_score_comes_before_the_name(project):
    for step, named, stored in ((1, 0.1, 3), (2, 0.2, 2), (3, 0.3, 1)):
        tiny.save(project, f"run/step{step}-loss={named}-val_acc={named}.pt", step, loss=stored)
    declare(project)
    assert tiny.steps(project.build()["a"]) == [2, 3]
    declare(project, best="metric: val_acc, mode: min")
    assert tiny.steps(project.build()["a"]) == [1]


def test_a_new_score_rebuilds_only_if_it_changes_the_selection(project):
    tiny.save_run(project, [10, 20, 30, 40])
    declare(project, CLEAN)
    project.build()
    declare(project, CLEAN.replace("0.9", "0.8"))
    assert project.states() == {"a": "fresh"}
    declare(project, CLEAN.replace("0.9", "0.1"))
    assert tiny.steps(project.build()["a"]) == [10, 20]


def test_a_best_whose_inputs_were_deleted_gives_way_only_to_a_better_one(project):
    tiny.save_run(project, [10, 20, 30, 40])
    declare(project, CLEAN + "50,0.6\n60,0.1\n")
    project.build()
    (project / "run/step-20.safetensors").unlink()
    tiny.save_run(project, [50])
    assert project.states() == {"a": "fresh"}
    assert tiny.value(project, "build/a.safetensors") == 25
    tiny.save_run(project, [60])
    assert tiny.steps(project.build()["a"]) == [30, 60]
    (project / "run/step-60.safetensors").unlink()
    assert tiny.steps(project.build("-B")["a"]) == [30, 50]


@pytest.fixture
def rotated(project):
    """A `best` whose input the trainer has deleted."""
    tiny.save_run(project, [10, 20, 30, 40])
    declare(project, CLEAN, "metric: loss, mode: min")
    project.build()
    (project / "run/step-20.safetensors").unlink()
    return project


def test_an_edited_recipe_keeps_a_best_that_cannot_be_made_again(rotated):
    declare(rotated, CLEAN)
    assert "checkpoints that are gone" in " ".join(rotated.build()["a"]["notices"])
    assert tiny.value(rotated, "build/a.safetensors.bak") == 20
    assert tiny.value(rotated, "build/a.safetensors") == 35


@pytest.mark.parametrize("names", [[], ["a"]])
def test_clean_spares_a_best_that_cannot_be_made_again(rotated, names):
    assert "cannot be made again" in rotated.run("clean", *names).err
    assert tiny.value(rotated, "build/a.safetensors") == 20


def test_a_best_of_another_run_from_the_environment_is_not_kept(project, monkeypatch):
    tiny.save(project, "one/step-1.safetensors", 1, loss=0.1)
    tiny.save(project, "two/step-2.safetensors", 2, loss=0.9)
    project.manifest("sources: {run: '${env.RUN}'}\naverages: {a: {from: run, best: {metric: loss, mode: min}}}")
    for run, value in (("one", 1), ("two", 2)):
        monkeypatch.setenv("RUN", run)
        project.build()
        assert tiny.value(project, "build/a.safetensors") == value


def test_a_name_that_fits_two_stored_scores_is_an_error(project):
    tiny.save(project, "run/step-1.safetensors", 1, **{"train.loss": 1, "val.loss": 2})
    declare(project, best="metric: loss, mode: min")
    assert "could be any of train.loss" in project.failure()


def test_a_setting_in_the_runs_name_is_no_score(project):
    tiny.save(project, "bs8_acc4/step1_acc0.9.pt", 1)
    tiny.save(project, "bs8_acc4/step2.pt", 2)
    project.manifest("sources: {run: bs8_acc4}\naverages: {a: {from: run, best: {metric: acc, mode: max}}}")
    assert tiny.steps(project.build()["a"]) == [1]
