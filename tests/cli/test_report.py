"""`ckptbuild report`, as Chromium shows it."""

import json
import shutil
import sys

import numpy as np
import pytest
from pages import AWKWARD
from safetensors.numpy import load_file, save_file

LOSSES = {100: 0.9, 200: 0.5, 300: 0.3, 400: 0.7, 500: 0.2, 600: 0.4}
OUTLIER = 400
MANIFEST = """
    sources: {run: run}
    averages:
      last5: {from: run, last: 5}
      best2: {from: run, best: {count: 2, metric: val_loss, mode: min}}
      ramp: {from: run, last: 4, method: linear}
    exports:
      web: {from: last5, format: tfjs, quantize: uint8}
"""


def save(project, name, weights, **metadata):
    save_file({"w": np.asarray(weights, np.float32)}, project.path(name), {k: str(v) for k, v in metadata.items()})


@pytest.fixture
def trained(project):
    random = np.random.default_rng(0)
    base = random.normal(size=500)
    for step, loss in LOSSES.items():
        noise = random.normal(size=500) * (0.2 if step == OUTLIER else 0.01)
        save(project, f"run/step-{step}.safetensors", base + noise, val_loss=loss)
    project.manifest(MANIFEST)
    return project


def show(project, page, *args):
    project.run("report", *args)
    page.goto((project / "ckptbuild-report.html").as_uri())
    return page


def rows(holder):
    return [[cell.strip() for cell in row.split("\t")] for row in holder.locator("tbody tr").all_inner_texts()]


def card(page, name):
    return page.locator("#averages article").filter(has=page.locator("h3", has_text=name))


def states(page):
    nodes = page.locator(".node:not(.source):visible").all()
    return {node.locator("title").text_content(): node.locator(".status").text_content() for node in nodes}


def titles(holder, selector):
    return holder.locator(f"{selector} > title").all_text_contents()


def test_the_graph_has_each_targets_state(trained, page):
    trained.manifest(
        MANIFEST + "      broken: {from: best2, format: npz}\n      later: {from: broken, format: torch}\n"
    )
    trained.build()
    edited = MANIFEST.replace("last: 4", "last: 3").replace("count: 2", "count: 9")
    trained.manifest(edited + "      broken: {from: best2, format: npz}\n")
    expected = {"last5": "fresh", "web": "fresh", "ramp": "stale", "best2": "failed", "broken": "skipped"}
    assert states(show(trained, page)) == expected
    assert "'last' changed from 4 to 3" in page.inner_text("#artifacts")


def test_the_curve_marks_the_chosen_checkpoints_and_their_weights(trained, page):
    trained.build()
    show(trained, page)
    heights = {}
    for step, loss in LOSSES.items():
        dot = page.locator("circle", has_text=f"run/step-{step}.safetensors: val_loss {loss}")
        heights[step] = float(dot.get_attribute("cy"))
        assert (dot.get_attribute("class") == "chosen") == (step != 100)
    assert np.corrcoef(list(heights.values()), list(LOSSES.values()))[0, 1] == pytest.approx(-1, abs=1e-4)
    lanes = {titles(lane, "text")[0]: sorted(titles(lane, "rect")) for lane in page.locator(".lane").all()}
    assert lanes["best2"] == ["run/step-300.safetensors: 50%", "run/step-500.safetensors: 50%"]
    assert lanes["ramp"] == [f"run/step-{n + 2}00.safetensors: {n}0%" for n in (1, 2, 3, 4)]
    bar, dot = (page.locator(shape, has_text="step-500").first.bounding_box() for shape in (".lane rect", "circle"))
    assert bar["x"] + bar["width"] / 2 == pytest.approx(dot["x"] + dot["width"] / 2, abs=1)


@pytest.mark.parametrize("source", ["run", "{path: run, metrics: logs/scores.csv}"])
def test_a_metric_is_found_without_being_named(project, page, source):
    for step in (1, 2, 3):
        save(project, f"run/step-{step}.safetensors", [step])
    project.write("run/log.csv" if source == "run" else "logs/scores.csv", "step,lr,wer\n1,1,30\n2,1,20\n3,1,25\n")
    project.manifest(f"sources: {{run: {source}}}\naverages: {{mean: {{from: run}}}}")
    assert [title.split(": ")[1] for title in titles(show(project, page), "circle")] == ["wer 30", "wer 20", "wer 25"]


def test_distances_are_numpys_and_the_outlier_stands_out(trained, page):
    trained.build()
    average = load_file(trained / "build/last5.safetensors")["w"]
    shown = rows(card(show(trained, page), "last5"))
    assert len(shown) == 5
    for name, weight, distance, _ in shown:
        expected = np.linalg.norm(load_file(trained / "run" / name)["w"] - average) / np.linalg.norm(average)
        assert (weight, distance) == ("20%", f"{expected * 100:.3g}%")
    assert card(page, "last5").locator("tr.far .path").all_inner_texts() == [f"step-{OUTLIER}.safetensors"]


@pytest.mark.parametrize("output", ["mean.pt", "mean.safetensors"])
def test_distances_cover_only_the_weights_that_were_combined(project, page, output):
    import torch

    for step, value in ((1, 1.0), (2, 3.0)):
        model = {"module.w": torch.full([4], value), "module.stats": torch.full([4], 100.0 * step)}
        torch.save({"model": model, "ema": {"w": torch.full([4], 50.0 * step)}}, project.path(f"run/step-{step}.pt"))
    project.manifest(f"""
        sources: {{run: {{path: run, key: model}}}}
        averages: {{mean: {{from: run, copy: [stats], output: {output}}}}}
    """)
    project.build()
    assert [row[2] for row in rows(card(show(project, page), "mean"))] == ["50%", "50%"]


def test_an_average_of_tensorflow_checkpoints_is_measured(project, page):
    for step, value in ((1, 1), (2, 3)):
        save(project, "weights.safetensors", [value])
        project.run("export", "weights.safetensors", "--format", "tf_checkpoint", "-o", f"saved{step}")
        shutil.copytree(project / f"saved{step}", project / f"run/step-{step}")
    project.manifest("sources: {run: run}\naverages: {mean: {from: run}}")
    project.build()
    assert [row[2] for row in rows(card(show(project, page), "mean"))] == ["50%", "50%"]


def test_sizes_and_quantisation_error(trained, page):
    worst = trained.build()["web"]["details"]["quantization"]["worst_error"]
    shown = {row[0]: row for row in rows(show(trained, page).locator("#artifacts"))}
    assert shown["last5"][-2] == f"{(trained / 'build/last5.safetensors').stat().st_size / 1000:.3g} kB"
    assert f"worst quantisation error {worst:.3g}, in w" in " ".join(shown["web"])


def test_what_a_greedy_soup_tried(project, page):
    for step, value in enumerate([8, 1, -2, 3], 1):
        save(project, f"run/step-{step}.safetensors", [value])
    project.write(
        "score.py", "import struct, sys; print(abs(*struct.unpack('f', open(sys.argv[1], 'rb').read()[-4:])))"
    )
    soup = {
        "from": "run",
        "method": "greedy",
        "mode": "min",
        "evaluate": f"'{sys.executable}' score.py ${{checkpoint}}",
    }
    project.manifest(json.dumps({"sources": {"run": "run"}, "averages": {"soup": soup}}))
    project.build()
    assert rows(show(project, page).locator(".trials")) == [
        ["step-2.safetensors", "1", "1", "start"],
        ["step-3.safetensors", "2", "0.5", "kept"],
        ["step-4.safetensors", "3", "0.666667", "dropped"],
        ["step-1.safetensors", "8", "2.33333", "dropped"],
    ]
    assert sorted(titles(page, ".lane rect")) == ["run/step-2.safetensors: 50%", "run/step-3.safetensors: 50%"]


def test_inputs_that_the_trainer_has_deleted(trained, page):
    trained.manifest("sources: {run: run}\naverages: {all: {from: run, running: true}}")
    trained.build()
    (trained / "run/step-100.safetensors").unlink()
    assert rows(card(show(trained, page), "all"))[0] == ["step-100.safetensors", "16.7%", "gone"]
    assert titles(page, ".lane rect.gone") == ["run/step-100.safetensors: 16.7%"]


def test_a_clone_with_only_the_lock(trained, page):
    trained.build()
    for folder in ("run", "build", ".ckptbuild"):
        shutil.rmtree(trained / folder)
    assert "Not measured: output is missing" in card(show(trained, page), "best2").inner_text()
    assert len(titles(page, "circle.gone")) == 2


def test_before_a_build_it_shows_the_plan_and_builds_nothing(trained, page):
    assert set(states(show(trained, page)).values()) == {"stale"}
    assert titles(page.locator(".lane", has_text="best2"), "rect") == [
        f"run/step-{n}.safetensors: 50%" for n in (300, 500)
    ]
    assert sorted(path.name for path in trained.root.iterdir()) == ["ckptbuild-report.html", "ckptbuild.yaml", "run"]


def test_names_stay_text(project, page):
    tensor, metric = "</td><script>alert(1)</script>", "<b>loss"
    for index, text in enumerate(AWKWARD):
        weights = {tensor: np.float32([index, 0.3, 1])}
        save_file(weights, project.path(f"run/step-{index} {text.replace('.', ' ')}.safetensors"), {metric: str(index)})
    source = {"path": "run", "step": r"step-(\d+)"}
    best = {"count": len(AWKWARD), "metric": metric, "mode": "min"}
    averages = {"mean": {"from": "run", "best": best, "matrix": {"n": AWKWARD[:1]}}}
    exports = {"web": {"from": "mean", "format": "tfjs", "quantize": "uint8"}}
    project.manifest(json.dumps({"sources": {"run": source}, "averages": averages, "exports": exports}))
    project.build()
    show(project, page)
    assert page.locator("script, img, b, a, [onerror]").count() == 0
    assert page.locator("#averages td.path").all_text_contents() == [
        f"step-{index} {text.replace('.', ' ')}.safetensors" for index, text in enumerate(AWKWARD)
    ]
    assert f"mean@{AWKWARD[0]}" in states(page)
    assert tensor in page.inner_text("#artifacts") and metric in page.inner_text("#checkpoints h3")


def test_it_holds_no_value_from_the_environment_and_not_its_own_folder(trained, page, tmp_path, monkeypatch):
    (trained / "run").rename(tmp_path / "dummy-secret")
    monkeypatch.setenv("RUN", str(tmp_path / "dummy-secret"))
    trained.manifest(MANIFEST.replace("run: run", "run: '${env.RUN}'"))
    trained.build()
    assert len(rows(card(show(trained, page), "last5").filter(has=page.locator(".far")))) == 5
    assert "${env.RUN}/step-600.safetensors" in page.content() and str(tmp_path) not in page.content()
    shutil.rmtree(tmp_path / "dummy-secret")  # now the notices name it
    assert set(states(show(trained, page)).values()) == {"fresh"} and "dummy-secret" not in page.content()
    shutil.rmtree(trained / "build")  # and now the errors
    assert "failed" in states(show(trained, page)).values() and "dummy-secret" not in page.content()


def test_a_large_project_stays_readable(project, page):
    for step in range(300):
        save(project, f"run/step-{step}.safetensors", [50 if step == 123 else 1 + step % 2], loss=1 / (step + 1))
    project.manifest(f"""
        sources: {{run: run}}
        averages:
          all: {{from: run}}
          last: {{from: run, matrix: {{n: {list(range(2, 42))}}}, last: '${{n}}'}}
    """)
    project.build("all", "last@2")
    show(project, page)
    assert page.locator(".node:visible").count() == 3
    assert page.locator(".node:visible", has_text="40 averages").locator(".status").text_content() == "39 stale"
    assert rows(card(page, "all"))[0][0] == "step-123.safetensors"
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("losses", [(1, 1), (0, 0), (-1e308, 1e308), (1e-300, 1e300), ("nan", 2), ("inf", "nan")])
def test_any_scores_can_be_drawn(project, page, losses):
    for step, loss in enumerate(losses):
        save(project, f"run/step-{step}.safetensors", [0], loss=loss)
    project.manifest("sources: {run: run}\naverages: {mean: {from: run}}")
    project.build()
    assert show(project, page).locator("circle").count() == np.isfinite(np.float64(losses)).sum()


def evaluated(project, metric="loss", folder="run", *, choose=True):
    """A run whose weight is its step, of which three checkpoints are left. Its loss is the distance from 4.5."""
    project.write(
        "score.py",
        f"""
        import json, struct, sys
        print(json.dumps({{{metric!r}: abs(struct.unpack("f", open(sys.argv[1], "rb").read()[-4:])[0] - 4.5)}}))
        """,
    )
    ship = {"from": "val", "best": {"metric": metric, "mode": "min"}, "format": "npz"}
    manifest = {
        "averages": {"pair": {"from": f"{folder}/", "last": 2, "sliding": True, "keep": False}},
        "evaluations": {
            "val": {"from": [f"{folder}/", "pair"], "run": f"'{sys.executable}' -SE score.py ${{checkpoint}}"}
        },
        "exports": {"ship": ship} if choose else {},
    }
    project.manifest(json.dumps(manifest))
    for step in range(1, 9):
        save(project, f"{folder}/step-{step}.safetensors", [step])
        (project / f"{folder}/step-{step - 3}.safetensors").unlink(missing_ok=True)
        if step % 2 == 0:
            project.build()


def test_an_evaluation_shows_its_curves_its_ranking_and_its_winner(project, page):
    evaluated(project)
    shown = show(project, page).locator("#evaluations")
    assert shown.locator(".verdict").inner_text() == (
        "pair@5 is best, with loss 0. The best plain checkpoint, run/step-5.safetensors, has 0.5."
    )
    assert rows(shown)[:2] == [
        ["1", "pair@5 chosen by ship", "0", "5"],
        ["2", "run/step-5.safetensors deleted", "0.5", "5"],
    ]
    assert titles(shown, "circle.gone") == [
        f"run/step-{step}.safetensors at step {step}: loss {abs(step - 4.5)}" for step in range(1, 6)
    ]
    assert titles(shown, ".colour0 circle") == [f"pair@{s} at step {s}: loss {abs(s - 5)}" for s in range(2, 9)]
    assert [row[:4] for row in rows(page.locator("#artifacts"))[:2]] == [
        ["pair@…", "fresh", "6 targets", "not kept"],
        ["pair@5", "fresh", "mean of steps 4..5 (2)", "build/pair@5.safetensors"],
    ]
    for width in (1100, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        names = page.locator(".node:visible .name")
        assert names.all_text_contents() == ["run/", "pair@…", "val", "ship"]
        assert all(
            box["x"] + box["width"] < width and box["height"] > 11 for box in (n.bounding_box() for n in names.all())
        )
        dots = [dot.bounding_box() for dot in shown.locator(".colour0 circle").all()]
        line, ring = (shown.locator(shape).bounding_box() for shape in (".colour0 polyline", ".winner"))
        assert middle(ring) == pytest.approx(middle(dots[3]), abs=1) and middle(ring)[1] > middle(dots[2])[1]
        assert middle(line)[0] == pytest.approx(middle(dots[3])[0], abs=1)


def middle(box):
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_an_evaluations_names_stay_text_and_no_winner_is_guessed(project, page):
    evaluated(project, "<img src=x>.number", "<b>run", choose=False)
    shown = show(project, page).locator("#evaluations")
    assert page.locator("img, b, .winner").count() == 0
    assert "<img src=x>.number" in shown.locator("th").all_inner_texts() and "<b>run/step-8" in shown.text_content()


def test_paths_in_from_and_base_are_sources(project, page, monkeypatch):
    for name in ("base", "dummy-secret/a", "b"):
        save(project, f"models/{name}.safetensors", [1])
    monkeypatch.setenv("A", "models/dummy-secret/a.safetensors")
    project.manifest("""
        averages:
          mix:
            from: ['${env.A}', models/b.safetensors]
            base: models/base.safetensors
            method: task_arithmetic
            keep: false
    """)
    paths = ["${env.A}", "models/b.safetensors", "models/base.safetensors"]
    assert project.run("graph", "--json").json["nodes"][-1]["inputs"] == paths
    assert "mix  (average, not kept)" in project.run("graph").out
    assert titles(show(project, page), ".node.source:visible") == paths and "dummy-secret" not in page.content()


def test_it_replaces_only_an_earlier_report(trained):
    trained.build()
    for _ in range(2):
        assert trained.run("report", "-o", "out/page.html", "--json").json == {"output": "out/page.html"}
    for path in ("ckptbuild.yaml", "run/step-100.safetensors", "run"):
        assert "is not an earlier report" in trained.run("report", "-o", path, code=2).err
    assert "output of web" in trained.run("report", "-o", "build/web/page.html", code=2).err
    assert set(trained.states().values()) == {"fresh"}
