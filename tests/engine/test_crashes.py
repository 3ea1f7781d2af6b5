"""Each call that changes the disk is made to fail, and then to kill. `pytest -s` prints how many there are."""

import multiprocessing
import os
import shutil
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import faults
import pytest
from conftest import Project
from faults import assert_durable, assert_mean, content, copy_of, litter, save, traced

pytestmark = pytest.mark.slow


class Scenario(NamedTuple):
    manifest: str
    outputs: tuple[str, ...]
    flags: tuple[str, ...] = ()


FILE = "sources: {run: run}\naverages: {out: {from: run, last: 2}}"
FOLDER = "sources: {run: run}\nexports: {out: {from: run, format: tfjs, shard_size: 24}}"
RUNNING = "sources: {run: run}\naverages: {out: {from: run, running: true}}"
SCENARIOS = {
    "file": Scenario(FILE, ("build/out.safetensors",)),
    "folder": Scenario(FOLDER, ("build/out",)),
    "running": Scenario(RUNNING, ("build/out.safetensors", "build/out.safetensors.state")),
    "cache write": Scenario(FILE, ("build/out.safetensors",), ("--cache", "cache")),
    "cache read": Scenario(FOLDER, ("build/out",), ("--cache", "cache")),
}


@pytest.fixture(scope="module", params=["native", "portable"])
def worker(request):
    """A process that is small enough to fork quickly, and takes the portable paths if asked."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as pool:
        with mock.patch.dict(os.environ, CKPTBUILD_PORTABLE="1" * (request.param == "portable")):
            assert pool.submit(set_up).result() == (request.param == "portable")
        yield lambda function, *args: pool.submit(function, *args).result()


def set_up():
    from ckptbuild.storage import memo, system

    memo.SETTLING_NS = -(10**12)  # so that whether the memo is written does not depend on the clock
    return system.PORTABLE


def prepared(folder, name, rebuild):
    """A project with work to do. For a rebuild, the trainer has saved a checkpoint and deleted one since the last."""
    scenario, project = SCENARIOS[name], Project(folder)
    project.manifest(scenario.manifest)
    save(project, 1, 2)
    if rebuild:
        project.run(*scenario.flags)
        save(project, 3)
        (project / "run/step-1.safetensors").unlink()
    if name == "cache read":
        copy_of(project, f"{folder}-peer").run("--cache", project / "cache")
    return project


def lasting(project):
    """All but `.ckptbuild`, whose files hold stamps."""
    return {name: value for name, value in content(project.root).items() if name != ".ckptbuild"}


def sweep(folder, name, rebuild):
    from ckptbuild.storage import system

    scenario, start = SCENARIOS[name], prepared(folder / "start", name, rebuild)
    clean = copy_of(start, folder / "clean")
    calls = list(filter(faults.is_change, traced(clean, *scenario.flags)))
    assert_durable(calls, clean.root)
    if name == "running":
        assert_mean(clean / scenario.outputs[0], *((1, 2, 3) if rebuild else (1, 2)))

    def fail(project, number):
        with faults.watching(faults.at(number, faults.is_change, faults.fail)):
            outcome = project.run(*scenario.flags, code=None)
        if outcome.code:
            assert outcome.code == 1 and "No space left" in outcome.err, outcome
        else:  # the call was one that a build can do without
            assert all(content(project / path) == content(clean / path) for path in scenario.outputs), "a false success"
        assert calls[number].kind == "delete" or not litter(project.root), "litter after a failure"

    def kill(project, number):
        assert faults.killed(project, faults.at(number, faults.is_change, faults.die), *scenario.flags)

    for number, call in enumerate(calls):
        for strike in (fail, kill):
            project = copy_of(start, folder / "struck")
            try:
                strike(project, number)
                for path in scenario.outputs:
                    whole = [content(start / path), content(clean / path)]
                    # With no exchange, there is a moment between two renames at which a folder is absent.
                    whole += [None] * (strike is kill and system.PORTABLE and call.to == str(clean / "build/out"))
                    assert content(project / path) in whole, f"{path} is partial"
                assert_durable(traced(project, *scenario.flags), project.root)
                assert not litter(project.root), litter(project.root)
                assert content(project / ".ckptbuild/.gitignore") == b"*\n"
                ours, theirs = lasting(project), lasting(clean)
                if strike is fail and name == "cache write":  # a build succeeds without its cache
                    for kind in ("cache/v1/files", "cache/v1/results"):
                        assert (content(project / kind) or {}).items() <= content(clean / kind).items(), kind
                    ours["cache"] = theirs["cache"]
                assert ours == theirs, [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
            except AssertionError as error:
                raise AssertionError(f"{strike.__name__} at call {number}, {call}: {error}") from error
    return Counter(call.kind for call in calls)


@pytest.mark.parametrize("build", ["first", "again"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_fault_at_every_point(worker, tmp_path, request, name, build):
    counts = worker(sweep, tmp_path, name, build == "again")
    assert counts.keys() == set(faults.CHANGES)
    print(f"\n{request.node.callspec.id}: {counts.total()} points:", *(f"{counts[k]} {k}" for k in faults.CHANGES))


def sweep_with_a_trainer(folder):
    start = prepared(folder / "start", "running", rebuild=True)
    calls = list(filter(faults.is_change, traced(copy_of(start, folder / "clean"))))
    stored = next(number for number, call in enumerate(calls) if call.to.endswith(".state"))
    for number in range(len(calls)):
        project = copy_of(start, folder / "struck")
        assert faults.killed(project, faults.at(number, faults.is_change, faults.die))
        (project / "run/step-3.safetensors").unlink()
        project.run()
        assert not litter(project.root), (calls[number], litter(project.root))
        save(project, 4)
        project.run()
        assert_mean(project / "build/out.safetensors", *((1, 2, 3, 4) if number > stored else (1, 2, 4)))


def test_a_sum_keeps_a_checkpoint_from_the_rename_of_its_state(worker, tmp_path):
    worker(sweep_with_a_trainer, tmp_path)


def sweep_beside_an_edit(folder, name):
    (output,), start = SCENARIOS[name].outputs, prepared(folder / "start", name, rebuild=True)
    start.write(f"{output}/notes" if name == "folder" else output, "mine")
    clean = copy_of(start, folder / "clean")
    calls = list(filter(faults.is_change, traced(clean)))
    assert content(clean / f"{output}.bak") == content(start / output)
    for number, call in enumerate(calls):
        project = copy_of(start, folder / "struck")
        assert faults.killed(project, faults.at(number, faults.is_change, faults.die))
        project.run()
        assert lasting(project) == lasting(clean), call


@pytest.mark.parametrize("name", ["file", "folder"])
def test_an_edit_outlasts_a_kill_at_every_point(worker, tmp_path, name):
    worker(sweep_beside_an_edit, tmp_path, name)


def sweep_of_clean(folder):
    start = prepared(folder / "start", "folder", rebuild=True)
    calls = list(filter(faults.is_change, traced(copy_of(start, folder / "clean"), "clean")))
    for number, call in enumerate(calls):
        project = copy_of(start, folder / "struck")
        assert faults.killed(project, faults.at(number, faults.is_change, faults.die), "clean")
        assert content(project / "build/out") in (None, content(start / "build/out")), call
        project.run("clean")
        assert content(project / "build") == {}, call


def test_clean_removes_a_folder_whole_or_not_at_all(worker, tmp_path):
    worker(sweep_of_clean, tmp_path)


def race_for_a_cache(folder):
    start = prepared(folder / "start", "folder", rebuild=False)
    alone = copy_of(start, folder / "alone")
    alone.run("--cache", folder / "quiet")
    for _ in range(3):
        shutil.rmtree(cache := folder / "cache", ignore_errors=True)
        runners = [copy_of(start, folder / f"runner-{number}") for number in range(8)]
        for result in [faults.forked(partial(runner.build, "--cache", cache)) for runner in runners]:
            assert not any("not stored" in notice for notice in result()["out"]["notices"])
        assert all(lasting(runner) == lasting(alone) for runner in runners)
        assert content(cache) == content(folder / "quiet")


def test_many_runners_share_one_cache(worker, tmp_path):
    worker(race_for_a_cache, tmp_path)


def overtake_at_every_point(folder):
    start, cache = prepared(folder / "start", "folder", rebuild=False), folder / "cache"

    def in_cache(call):
        return call.path.startswith(str(cache)) and faults.is_change(call)

    clean = copy_of(start, folder / "clean")
    calls, stored = list(filter(in_cache, traced(clean, "--cache", cache))), content(cache)
    for number, call in enumerate(calls):
        shutil.rmtree(cache)
        slow, quick = (copy_of(start, folder / name) for name in ("slow", "quick"))
        go, going = os.pipe()
        result = faults.forked(lambda go=go, quick=quick: os.read(go, 1) and quick.build("--cache", cache))

        def overtake(going=going, result=result):
            os.write(going, b".")
            assert not result()["out"]["notices"]

        with faults.watching(faults.at(number, in_cache, overtake)):
            assert not slow.build("--cache", cache)["out"]["notices"], call
        assert content(cache) == stored and lasting(slow) == lasting(quick) == lasting(clean), call
        os.close(go)
        os.close(going)


def test_a_runner_may_be_overtaken_anywhere_in_a_cache_write(worker, tmp_path):
    worker(overtake_at_every_point, tmp_path)


def test_a_flush_that_fails_in_the_background_fails_the_build(project, monkeypatch):
    """The system reports such a failure once, so the last flush succeeds."""
    monkeypatch.setattr("ckptbuild.storage.sink._FLUSH_BYTES", 1)
    project.manifest(FILE)
    save(project, 1, 2)

    def in_background(call):
        return call.kind == "fsync" and "(_flush)" in threading.current_thread().name

    with faults.watching(faults.at(0, in_background, faults.fail)):
        assert "No space left" in project.failure()
    assert content(project / "build") == {}


def test_the_check_of_the_order_misses_no_fsync(tmp_path):
    project = prepared(tmp_path, "folder", rebuild=True)
    calls = traced(project)
    flushes = [call for call in calls if call.kind == "fsync" and not call.path.endswith("/.ckptbuild")]
    assert len(flushes) >= 8
    for flush in flushes:
        with pytest.raises(AssertionError):
            assert_durable([call for call in calls if call is not flush], project.root)


CHOOSING = """
averages: {lawa: {from: run/, last: 2, sliding: true, keep: false}}
evaluations: {val: {from: lawa, run: 'cksum < ${checkpoint} | cut -c1-5'}}
exports: {ship: {from: val, best: {metric: score, mode: MODE}, format: safetensors}}
"""


def sweep_of_choosing(folder, mode):
    """Two new windows are made in one pass and scored. Under one mode or the other, a new one wins."""
    start = Project(folder / "start")
    start.manifest(CHOOSING.replace("MODE", mode))
    save(start, 1, 2)
    start.run()
    save(start, 3, 4)
    (start / "run/step-1.safetensors").unlink()
    clean = copy_of(start, folder / "clean")
    calls = list(filter(faults.is_change, traced(clean)))
    assert len(content(clean / "build/val.csv").splitlines()) == 4
    for number, call in enumerate(calls):
        project = copy_of(start, folder / "struck")
        faults.killed(project, faults.at(number, faults.is_change, faults.die))
        for name in ("build/ship.safetensors", "build/val.csv"):
            assert content(project / name) in (content(start / name), content(clean / name)), call
        project.run()
        assert content(project / "build") == content(clean / "build"), (number, call, os.listdir(project / "build"))
        assert set(project.states().values()) == {"fresh"}, call


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_winner_and_the_scores_outlast_a_kill_at_every_point(worker, tmp_path, mode):
    worker(sweep_of_choosing, tmp_path, mode)
