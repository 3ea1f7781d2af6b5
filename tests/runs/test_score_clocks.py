"""Logs whose clocks, columns or runs are not the checkpoints' own. The true best is always the third checkpoint."""

import os
import random
from itertools import pairwise

import pytest
import tiny
from refusals import paste, suggestions
from torch.utils.tensorboard import SummaryWriter

SCORES = [0.91, 0.55, 0.12, 0.34, 0.78]


def declare(project, source="run", metric="loss", more=""):
    average = f"{{from: run, best: {{metric: {metric}, mode: min}}{more}}}"
    project.manifest(f"sources:\n  run: {source}\naverages: {{a: {average}}}")


def save(project, names, **stored):
    """Each one's weights are its place in the run, from 1."""
    for index, name in enumerate(names):
        tiny.save(project, name, index + 1, **{key: values[index] for key, values in stored.items()})


def numbered(pattern, numbers):
    return [f"{pattern.format(number)}.safetensors" for number in numbers]


def table(project, column, keys, scores=SCORES, name="log.csv"):
    project.write(name, f"{column},loss\n" + "".join(f"{k},{s}\n" for k, s in zip(keys, scores, strict=True)))


def board(project, folder, keys, scores=SCORES, tag="loss"):
    with SummaryWriter(project / folder) as writer:
        for key, score in zip(keys, scores, strict=True):
            writer.add_scalar(tag, score, key)


def log(project, kind, column, keys, scores=SCORES):
    if kind == "table":
        table(project, column, keys, scores)
    else:
        board(project, "run/logs", keys, scores)
    declare(project, "{path: run, metrics: log.csv}" if kind == "table" else "run")


def winner(project, targets=None):
    return tiny.value(project, (targets or project.build())["a"]["output"])


STEPS = range(100, 600, 100)
either = pytest.mark.parametrize("kind", ["table", "tensorboard"])


@either
@pytest.mark.parametrize("start", [0, 1])
def test_epochs_that_count_alike(project, kind, start):
    save(project, numbered("run/epoch_{}", range(start, start + 5)))
    log(project, kind, "epoch", range(start, start + 5))
    assert winner(project) == 3


@either
@pytest.mark.parametrize("start", [0, 1])
def test_a_log_that_fits_only_one_epoch_on_is_read_so(project, kind, start):
    save(project, numbered("run/epoch_{}", range(1 - start, 6 - start)))
    log(project, kind, "epoch", range(start, start + 5))
    targets = project.build()
    assert winner(project, targets) == 3
    assert f"counts from {start}, and the checkpoints from {1 - start}" in targets["a"]["notices"][0]


LONG = [0.91, 0.55, 0.12, 0.34, 0.78, 0.21, 0.66, 0.15, 0.83, 0.47, 0.29, 0.95, 0.18, 0.72, 0.6, 0.25, 0.8, 0.5]


@either
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("names", "start", "rows", "alike"),
    [
        ([4, 5, 6], 0, 6, 5),  # the last three of a finished run, or the log is behind
        ([2, 3, 4], 1, 5, 3),
        ([2, 3, 4, 5, 6, 7], 0, 5, 2),
        ([10, 11, 12], 0, 18, 12),  # from the middle of the run
        ([10, 11, 12], 1, 18, 11),
        ([5, 10, 15], 0, 18, 5),  # after every fifth epoch, if they count from 1
        ([4, 9, 14], 1, 18, 4),
    ],
)
def test_epochs_that_may_be_one_apart_are_refused(project, kind, names, start, rows, alike, stored):
    save(project, numbered("run/epoch_{}", names), **({"epoch": names} if stored else {}))
    log(project, kind, "epoch", range(start, start + rows), LONG[:rows])
    assert f"it counts from {start}" in project.failure()
    (line,) = suggestions(project.failure())
    assert tiny.names(paste(project, line)["a"]) == [f"epoch_{alike}.safetensors"]


@either
@pytest.mark.parametrize(
    ("names", "start", "best"),
    [
        ([0, 5, 9], 0, 5),  # they start with the log
        ([1, 6, 10], 1, 6),
        ([14, 15, 17], 0, 15),  # they end with it
        ([15, 16, 18], 1, 16),
        ([4, 9, 14], 0, 9),  # after every fifth epoch
        ([5, 10, 15], 1, 10),
        ([2, 7, 12], 0, 2),  # the best three
        ([3, 8, 13], 1, 3),
        ([3, 11], 0, 3),  # both readings pick it
    ],
)
def test_epochs_count_alike_where_the_evidence_says_so_or_it_makes_no_difference(project, kind, names, start, best):
    save(project, numbered("run/epoch_{}", names))
    log(project, kind, "epoch", range(start, start + len(LONG)), LONG)
    assert tiny.names(project.build()["a"]) == [f"epoch_{best}.safetensors"]


@pytest.mark.parametrize("named", [0, 1])
def test_a_trainer_that_saves_at_each_improvement(project, named):
    save(project, numbered("run/epoch_{}", [epoch + named for epoch in (2, 4, 5)]))
    log(project, "table", "epoch", range(9), [0.9, 0.95, 0.8, 0.85, 0.7, 0.6, 0.65, 0.61, 0.62])
    assert "it counts from 0" in project.failure() if named else winner(project) == 3


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("EPOCH_SEEDS", "5"))), 28}))
@pytest.mark.parametrize("policy", ["all", "last", "periodic", "top", "improved"])
@pytest.mark.parametrize(("named", "start"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_finished_run_gives_its_best_or_a_refusal(project, seed, policy, named, start):
    chance = random.Random(seed)
    epochs = range(chance.choice([10, 15, 20, 30, 50]))
    losses = [round(1 / (n + 1) + n / 300 + chance.random() / 20, 6) for n in epochs]
    kept = {
        "all": epochs,
        "last": epochs[-3:],
        "periodic": epochs[4::5],
        "top": sorted(epochs, key=losses.__getitem__)[:3],
        "improved": [n for n in epochs if losses[n] == min(losses[: n + 1])],
    }[policy]
    tiny.save_run(project, [n + named for n in kept], "run/epoch_{}.safetensors")
    log(project, "table", "epoch", [n + start for n in epochs], losses)
    targets = project.build(code=None)
    if error := targets["a"]["error"]:
        assert f"it counts from {start}" in error
        assert named != start or len({b - a for a, b in pairwise(sorted(kept))}) == 1  # as a schedule would keep
    else:
        assert winner(project, targets) == min(kept, key=losses.__getitem__) + named


def test_a_doubt_is_shown_by_inspect_and_init_writes_no_best_for_it(project):
    save(project, numbered("run/epoch_{}", [10, 11, 12]))
    table(project, "epoch", range(len(LONG)), LONG, "run/log.csv")
    assert "may be one off" in project.run("inspect", "run").out
    project.run("init", "run")
    assert list(project.build()) == ["last5"]


def test_stored_scores_show_that_a_log_counts_alike(project):
    save(project, numbered("run/epoch_{}", [5, 6, 7]), loss=LONG[5:8])
    log(project, "table", "epoch", range(len(LONG)), LONG)
    assert winner(project) == 3


def test_a_stored_epoch_may_be_the_next_to_start(project):
    save(project, numbered("run/epoch_{}", range(1, 6)), epoch=range(2, 7))
    log(project, "table", "epoch", range(1, 6))
    assert winner(project) == 3


@either
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("named", [0, 1])
@pytest.mark.parametrize("pattern", ["run/epoch_{}", "run/model_{}"])
def test_a_name_and_a_stored_epoch_one_apart_settle_the_logs_clock(project, kind, start, named, pattern):
    save(project, numbered(pattern, range(named, named + 6)), epoch=range(1 - named, 7 - named))
    log(project, kind, "epoch", range(start, start + 6), [*SCORES, 0.8])
    assert winner(project) == 3


def test_a_doubt_about_stored_epochs_has_a_suggestion(project):
    save(project, numbered("run/step-{}", STEPS), epoch=range(2, 7))
    log(project, "table", "epoch", range(6), [0.9, *SCORES])
    (line,) = suggestions(project.failure())
    assert winner(project, paste(project, line)) == 2


@pytest.mark.parametrize("keys", [range(2, 12, 2), range(1, 6)], ids=["steps", "epochs"])
def test_tensorboard_may_count_steps_or_epochs(project, keys):
    save(project, [f"run/epoch{n}-step{2 * n}.safetensors" for n in range(1, 6)])
    log(project, "tensorboard", "", keys)
    assert winner(project) == 3


@either
def test_epochs_are_not_joined_to_a_log_of_every_step(project, kind):
    save(project, numbered("run/model_{}", range(5, 30, 5)))
    log(project, kind, "step", range(1, 251), range(1, 251))
    assert "may count something else" in project.failure()


def test_steps_are_not_joined_to_tensorboards_epochs(project):
    save(project, numbered("run/step-{}", range(4, 44, 4)))
    log(project, "tensorboard", "", range(1, 11), range(10))
    assert "no checkpoint has a score" in project.failure()


def test_a_range_of_steps_hides_no_evidence(project):
    save(project, numbered("run/epoch_{}", range(1, 6)))
    table(project, "epoch", range(5))
    declare(project, "{path: run, metrics: log.csv}", more=", steps: {max: 4}")
    assert winner(project) == 3


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize("sibling", ["old/checkpoints/step-100.safetensors", "old/step-100.safetensors"])
def test_a_siblings_log_is_not_the_runs(project, own, sibling):
    save(project, [*numbered("checkpoints/step-{}", STEPS), sibling])
    board(project, "old/logs", STEPS, [1, 2, 3, 4, 5])
    declare(project, "checkpoints")
    if own:
        board(project, "logs", STEPS)
        assert winner(project) == 3
    else:
        assert "old/logs lies with other checkpoints" in project.failure()


@pytest.mark.parametrize("keys", [STEPS, [100, 300, 500]])
def test_two_logs_beside_a_run_are_refused(project, keys):
    save(project, numbered("checkpoints/step-{}", STEPS))
    board(project, "runs/a", keys, SCORES if keys is STEPS else SCORES[::2])
    board(project, "runs/b", [200, 400], [0.1, 0.2])
    declare(project, "checkpoints")
    assert [winner(project, paste(project, line)) for line in suggestions(project.failure())] == [3, 2]


def test_a_log_that_contradicts_the_stored_scores_is_an_error(project):
    save(project, numbered("run/step-{}", STEPS), loss=SCORES)
    table(project, "step", STEPS, [1, 2, 3, 4, 5])
    declare(project, "{path: run, metrics: log.csv}")
    assert "but that stores 0.91" in project.failure()


@pytest.mark.parametrize("metrics", ["[first.csv, second.csv]", "[second.csv, first.csv]", "'*.csv'"])
def test_the_log_of_a_resumed_run_overrules_once_it_is_listed(project, metrics):
    save(project, numbered("run/step-{}", STEPS))
    table(project, "step", STEPS[:4], [0.91, 0.55, 0.66, 0.01], "first.csv")
    table(project, "step", STEPS[2:], SCORES[2:], "second.csv")
    declare(project, f"{{path: run, metrics: {metrics}}}")
    assert winner(project, paste(project, suggestions(project.failure())[0]) if "*" in metrics else None) == 3


def test_a_training_log_does_not_overrule_a_validation_log(project):
    save(project, numbered("run/step-{}", STEPS))
    table(project, "step", STEPS, name="val.csv")
    table(project, "step", range(50, 550, 50), range(10, 0, -1), "train.csv")
    declare(project, "{path: run, metrics: [val.csv, train.csv]}")
    assert [winner(project, paste(project, line)) for line in suggestions(project.failure())] == [3, 5]


def test_tensorboards_folders_are_part_of_a_name(project):
    save(project, numbered("run/step-{}", STEPS))
    board(project, "tb/train", STEPS, [5, 4, 3, 2, 1])
    board(project, "tb/validation", STEPS)
    declare(project, "{path: run, metrics: tb}")
    assert [winner(project, paste(project, line)) for line in suggestions(project.failure())] == [5, 3]
    declare(project, "{path: run, metrics: tb}", "validation/loss")
    assert winner(project) == 3


@pytest.mark.parametrize("order", [lambda row: row[0], lambda row: row[1], lambda row: row[1][::-1]])
@pytest.mark.parametrize("form", ["{},{},{}", '{{"epoch": {}, "phase": "{}", "loss": {}}}'])
def test_a_column_that_says_train_or_val_is_part_of_a_name(project, order, form):
    save(project, numbered("run/epoch_{}", range(1, 6)))
    rows = [(n, "train", 0.1 / n) for n in range(1, 6)] + [(n, "val", SCORES[n - 1]) for n in (1, 3, 5)]
    lines = ["epoch,phase,loss"] * ("epoch" not in form) + [form.format(*row) for row in sorted(rows, key=order)]
    project.write("log", "\n".join(lines) + "\n")
    declare(project, "{path: run, metrics: log}")
    assert "did you mean 'val/loss'" in project.failure()
    declare(project, "{path: run, metrics: log}", "val/loss")
    assert winner(project) == 3


@either
def test_two_kinds_of_row_that_nothing_tells_apart_are_refused(project, kind):
    save(project, numbered("run/epoch_{}", range(1, 6)))
    log(project, kind, "epoch", [1, 2, 2, 3, 4, 4, 5], [0.5, 0.4, 0.9, 0.3, 0.2, 0.8, 0.1])
    assert "several values of 'loss'" in project.failure()


@pytest.mark.parametrize("header", ["step,loss", "loss,step", "step,loss,lr"])
def test_a_last_line_cut_anywhere_never_wins(project, header):
    steps = [5, 50, 150, 250, 500]
    save(project, numbered("run/step-{}", steps))
    cells = [
        {"step": step, "loss": s, "lr": 0.01} for step, s in zip(steps, [0.5, 0.912, 0.123, 0.345, 0.129], strict=True)
    ]
    cells[-1]["loss"] = 0.011 if header == "loss,step" else 0.129
    *whole, last = [header, *(",".join(str(row[name]) for name in header.split(",")) for row in cells)]
    declare(project, "{path: run, metrics: log.csv}")
    for end in range(len(last)):
        project.write("log.csv", "\n".join([*whole, last[:end]]))
        target = project.build(code=None)["a"]
        assert "may be unfinished" in (target["error"] or "") or tiny.steps(target) == [150]


@pytest.mark.parametrize(
    ("place", "metrics"),
    [
        ("runs/{}/log.csv", "'runs/*/log.csv'"),
        ("runs/{}/log.csv", "[runs/a/log.csv, runs/b/log.csv]"),
        ("logs/{}.csv", "'logs/*.csv'"),
        ("logs/{}", "logs"),
        ("runs/{}/tb", None),
    ],
)
@pytest.mark.parametrize("logged", ["ab", "a"])
def test_each_run_of_a_glob_has_its_own_log(project, place, metrics, logged):
    """Run c has no log, and must not take another's."""
    for index, run in enumerate("abc"):
        save(project, numbered(f"runs/{run}/step-{{}}", STEPS[index : index + 3]))
    logs = {"a": [0.5, 0.4, 0.3, 0.01, 0.01], "b": [0.01, 0.6, 0.2, 0.7, 0.01]}
    for run in logged:
        if place.endswith(".csv"):
            table(project, "step", STEPS, logs[run], place.format(run))
        else:
            board(project, place.format(run), STEPS, logs[run])
    declare(project, f"{{path: 'runs/*/step-*', metrics: {metrics}}}" if metrics else "'runs/*/step-*'")
    if metrics and metrics.startswith("[") and logged == "a":
        assert "runs/b/log.csv: no such metrics file" in project.failure()
    else:
        assert [row["path"] for row in project.build()["a"]["inputs"]] == [f"runs/{logged[-1]}/step-300.safetensors"]


@pytest.mark.parametrize("folder", ["", "checkpoints/"])
def test_each_runs_log_may_name_its_files(project, folder):
    for run, scores in (("a", SCORES[::-1]), ("b", [1, 0.1, 2, 3, 4])):
        save(project, numbered(f"runs/{run}/checkpoints/step-{{}}", STEPS))
        table(project, "file", numbered(folder + "step-{}", STEPS), scores, f"runs/{run}/log.csv")
    declare(project, "{path: 'runs/*/checkpoints/*', metrics: 'runs/*/log.csv'}")
    assert project.build()["a"]["inputs"][0]["path"] == "runs/b/checkpoints/step-200.safetensors"


def test_a_table_of_files_follows_a_moved_run_but_not_to_another(project):
    save(project, numbered("run/step-{}", STEPS))
    table(project, "file", numbered("other/step-{}", STEPS))
    declare(project, "{path: run, metrics: log.csv}")
    assert winner(project) == 3
    save(project, numbered("other/step-{}", STEPS))
    assert "no checkpoint has a score" in project.failure("-B")


@pytest.mark.parametrize("matrix", [False, True])
def test_a_command_may_compute_the_scores(project, matrix):
    runs = "ab" if matrix else "a"
    for run in runs:
        save(project, numbered(f"runs/{run}/step-{{}}", STEPS[:3]))
    project.write(
        "score.sh",
        """\
        echo file,loss
        for path in "$1"/step-*; do echo "$path,$(echo "${path#*/}" | tr -dc 0-9ab | tr ab 21)"; done
        """,
    )
    project.manifest(f"""
        sources:
          run: {{path: 'runs/*/step-*', metrics: scores}}
          files: 'runs/*/step-*'
        commands:
          scores:
            needs: [files]
            run: bash score.sh runs/${{exp}} > ${{output}}
            output: build/${{exp}}.csv
            matrix: {{exp: [{", ".join(runs)}]}}
        averages:
          a: {{from: run, best: {{metric: loss, mode: max}}}}
        """)
    assert [row["path"] for row in project.build("a")["a"]["inputs"]] == ["runs/a/step-300.safetensors"]
    assert set(project.states().values()) == {"fresh"}
    tiny.save(project, "runs/a/step-400.safetensors", 4)
    assert [row["path"] for row in project.build("a")["a"]["inputs"]] == ["runs/a/step-400.safetensors"]
