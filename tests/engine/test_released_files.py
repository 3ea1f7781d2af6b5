"""The lock, ledger, running sums and cache that release 0.1.0 wrote open whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from faults import content

RELEASED = Path(__file__).parents[1] / "released/project"


@pytest.fixture(params=["with its ledger", "as a clone has it"])
def project(project, request, monkeypatch):
    """Step 1 is the best, and is gone. Steps 2 to 4 remain, and the sums have all four."""
    shutil.copytree(RELEASED, project.root, dirs_exist_ok=True)
    (project / "out").rename(project / "build")
    if request.param == "with its ledger":
        (project / "state").rename(project / ".ckptbuild")
    monkeypatch.setenv("RUN", "run")
    return project


def values(project, *names):
    return [tiny.value(project, f"build/{name}.safetensors") for name in names]


def test_nothing_is_built_again(project):
    project.run("status", "--check")
    project.run("status", "--check", "--lock-only")
    states = project.states()
    assert len(states) == 9 and set(states.values()) == {"fresh"}
    assert content(project / "build") == content(RELEASED / "out")


@pytest.mark.parametrize(("built_first", "backups"), [(True, set()), (False, {"mean.safetensors.bak", "web.bak"})])
def test_the_sums_go_on_and_the_best_is_kept(project, built_first, backups):
    if built_first:  # the release did not record which run a window from ${env...} came from
        project.run()
    tiny.save(project, "run/step-5-loss0.2.safetensors", 5)
    for name in ("step-2-loss0.5", "step-3-loss0.4"):
        (project / f"run/{name}.safetensors").unlink()
    project.run()
    ema = np.float32(np.average([1, 2, 3, 4, 5], weights=[1, 2, 4, 8, 16]))
    assert values(project, "swa", "ema", "best", "mean") == [3, ema, 1, 4.5]
    assert content(project / "build/soup.safetensors") == content(RELEASED / "out/soup.safetensors")
    assert {path.name for path in project.root.glob("build/*.bak*")} == backups


def test_a_better_checkpoint_succeeds_the_best(project):
    tiny.save(project, "run/step-5-loss0.05.safetensors", 5)
    project.run()
    assert values(project, "best") == [5] and np.load(project / "build/small.npz")["w"][0, 0] == 5
    assert not list(project.root.glob("build/*.bak*"))


def test_clean_spares_the_best_and_the_cache_restores_the_rest(project):
    project.run("clean")
    states = project.states("--cache", "cache")
    assert {name for name, state in states.items() if state != "restored"} == {"best", "swa", "ema"}
    assert states["best"] == "fresh" and content(project / "build") == content(RELEASED / "out")
    assert (project / "build/bundle/card.sh").stat().st_mode & 0o100


def test_a_sum_gives_its_output_back(project):
    (project / "build/swa.safetensors").unlink()
    assert project.states("swa") == {"swa": "built"}
    assert content(project / "build/swa.safetensors") == content(RELEASED / "out/swa.safetensors")


def test_a_sum_alone_gives_its_weights(project):
    shutil.rmtree(project / "run")
    for name, mean in (("swa", 2.5), ("ema", np.average([1, 2, 3, 4], weights=[1, 2, 4, 8]))):
        project.run("export", f"build/{name}.safetensors.state", "-o", f"{name}.safetensors")
        assert tiny.value(project, f"{name}.safetensors") == pytest.approx(mean, rel=1e-12)
