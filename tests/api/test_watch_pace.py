"""Beside a growing log, costly rounds of `watch` become rare. Nothing else waits for them. The clock is a mock."""

import itertools
from types import SimpleNamespace

import pytest
import tiny

from ckptbuild.api import watching
from ckptbuild.engine.outcome import Listener
from ckptbuild.engine.target import Settings
from ckptbuild.manifest.load import load

MANIFEST = """
sources: {run: {path: run, metrics: run/log.csv}}
averages: {a: {from: run, best: {metric: loss, mode: min}}}
"""


def log(project, line):
    with open(project / "run/log.csv", "a") as file:
        print(line, file=file)


@pytest.fixture
def wait(project, monkeypatch):
    """Returns the seconds until the next round. It has been idle for long, and each round costs a second."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, process_time=itertools.count().__next__)

    def sleep(seconds):
        clock.now += seconds
        log(project, f"{clock.now + 100},")

    def until_a_round():
        before = clock.now
        next(rounds)
        return clock.now - before

    clock.sleep = sleep
    monkeypatch.setattr(watching, "time", clock)
    monkeypatch.chdir(project.root)
    tiny.save_run(project, [1, 2])
    project.write("run/log.csv", "step,loss\n1,0.5\n")
    project.manifest(MANIFEST)
    project.build()
    rounds = watching.watch(lambda: load("ckptbuild.yaml", {}), [], Settings(), Listener(), 2, poll=True)
    assert [until_a_round() for _ in range(8)] == [0, 2, 2, 6, 14, 30, 60, 60]
    return until_a_round


def test_a_late_score_is_seen_within_a_minute(project, wait):
    log(project, "2,0.4")
    assert (wait(), tiny.value(project, "build/a.safetensors")) == (60, 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda project: tiny.save_run(project, [3]),
        lambda project: project.manifest(MANIFEST.replace("min", "max")),
        lambda project: (project / "build/a.safetensors").unlink(),
        lambda project: project.write("run/log.csv", "step,loss\n2,0.4\n"),
    ],
)
def test_any_other_change_is_seen_at_the_next_look_and_so_is_a_score_after_it(change, project, wait):
    change(project)
    assert [wait(), wait()] == [2, 2]
