"""A live trainer: an input is truncated, rewritten or deleted at each call that a build makes on the disk."""

import os
from pathlib import Path

import faults
import pytest
from conftest import Project
from faults import assert_mean, content, copy_of, litter, save, traced, weights
from safetensors.numpy import save as serialise

pytestmark = pytest.mark.slow

MANIFESTS = {
    "average": "sources: {run: run}\naverages: {out: {from: run, last: 2}}",
    "folder": "sources: {run: run}\nexports: {out: {from: run, format: tfjs}}",
    "running": "sources: {run: run}\naverages: {out: {from: run, running: true}}",
    "command": "commands: {out: {needs: run/step-3.safetensors, run: 'cat run/step-3.safetensors > ${output}'}}",
}
VICTIM = "run/step-3.safetensors"


def truncate(path):
    os.truncate(path, os.path.getsize(path) - 10)


def rewrite(path):
    """In place, to the same size and the same modification time."""
    status = os.stat(path)
    while os.stat(path).st_ctime_ns == status.st_ctime_ns:
        with open(path, "r+b") as file:
            file.write(serialise(weights(99)))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {"truncate": truncate, "rewrite": rewrite, "delete": os.unlink}


@pytest.fixture(autouse=True)
def trusting_memo(monkeypatch):
    """The worst case, in which even the newest stamps are remembered. It also makes the calls repeatable."""
    monkeypatch.setattr("ckptbuild.storage.memo.SETTLING_NS", -(10**12))


def build(project, *flags, hear=lambda call: None):
    with faults.watching(hear):
        outcome = project.run(*flags, code=None)
    assert outcome.code in (0, 1) and "a fault in ckptbuild" not in outcome.err, outcome.err
    return outcome


def result(project):
    return content(project / "build") or {}, content(project / "ckptbuild.lock")


def counts(call):
    """Between two calls that neither concern an input nor move data, a change would be no different."""
    return call.kind in ("read", "write", "rename") or Path(call.path).parent.name == "run"


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", MANIFESTS)
def test_a_change_at_every_point(tmp_path, request, name, change):
    start = Project(tmp_path / "start")
    start.manifest(MANIFESTS[name])
    save(start, 1, 2)
    build(start)
    save(start, 3)
    flags = ("--cache", "cache")

    # The two right answers: the change came after the build, or before it.
    before, after = (copy_of(start, tmp_path / folder) for folder in ("before", "after"))
    calls = list(filter(counts, traced(before, *flags)))
    CHANGES[change](after / VICTIM)
    build(after, *flags)
    late = copy_of(before, tmp_path / "late")
    CHANGES[change](late / VICTIM)
    build(late, *flags)
    stored = [content(project / "cache/v1/results") or {} for project in (before, after)]

    for number, call in enumerate(calls):
        project = copy_of(start, tmp_path / "struck")
        struck = []

        def strike(project=project, struck=struck):
            struck.append(CHANGES[change](project / VICTIM))

        first = build(project, *flags, hear=faults.at(number, counts, strike))
        assert struck and not litter(project.root), call
        ours = result(project)
        if name == "running" and ours not in (result(before), result(after)):
            assert ours == result(late) or first.code, call  # the sum had taken the checkpoint whole
        else:
            assert ours in (result(before), result(after)), call
        assert (content(project / "cache/v1/results") or {}).items() <= (stored[0] | stored[1]).items(), call
        build(project, *flags)
        assert result(project) in (result(after), result(late)), call
    print(f"\n{request.node.callspec.id}: {len(calls)} points")


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_the_blocks_of_a_tensor(tmp_path, monkeypatch, change, portable):
    """Of an older input, with several threads at work."""
    if portable:
        monkeypatch.setattr("ckptbuild.storage.system.POSITIONAL", False)
    start, size = Project(tmp_path / "start"), 600_000
    start.manifest(MANIFESTS["average"])
    save(start, 1, 2, 3, size=size)

    def act(project):
        path = project / "run/step-2.safetensors"
        if change == "rewrite":
            with open(path, "r+b") as file:
                file.write(serialise(weights(99, size)))
        else:
            CHANGES[change](path)

    def reads(call):
        return call.kind == "read" and "/run/" in call.path

    calls = list(filter(reads, traced(copy_of(start, tmp_path / "before"))))
    act(after := copy_of(start, tmp_path / "after"))
    code = build(after).code
    for number in range(len(calls)):
        project = copy_of(start, tmp_path / "struck")
        outcome = build(project, hear=faults.at(number, reads, lambda project=project: act(project)))
        assert outcome.code == code and not litter(project.root)
        assert result(project) == result(after)


def test_an_input_that_never_settles_fails_the_target(project):
    project.write("data", "")
    project.manifest("commands: {out: {needs: data, run: 'cat data > ${output}; echo more >> data'}}")
    assert project.failure().startswith("data: changed or vanished")
    assert result(project) == ({}, None)


def test_a_checkpoint_that_arrives_meanwhile_waits_for_the_next_build(project):
    project.manifest(MANIFESTS["average"])
    save(project, 1, 2)
    build(project, hear=faults.at(0, lambda call: "/build/" in call.path, lambda: save(project, 3)))
    assert_mean(project / "build/out.safetensors", 1, 2)
    project.run()
    assert_mean(project / "build/out.safetensors", 2, 3)


def test_a_command_gets_the_checkpoints_that_are_recorded(project):
    project.manifest("sources: {run: run}\ncommands: {out: {run: 'echo ${run} > ${output}'}}")
    save(project, 1)
    with faults.watching(
        faults.at(0, lambda call: call.kind == "create" and "/build" in call.path, lambda: save(project, 2))
    ):
        inputs = project.build()["out"]["inputs"]
    assert (project / "build/out").read_text().split() == [row["path"] for row in inputs]


def test_inputs_are_only_read(project):
    project.manifest(MANIFESTS["running"])
    save(project, 1, 2)
    run = str(project / "run")
    touched = {call.kind for call in traced(project) if call.path.startswith(run) or call.to.startswith(run)}
    assert touched == {"look", "read"}
