"""Full disks, read-only folders, signals, and builds that run at once."""

import errno
import gc
import json
import os
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import faults
import pytest
from conftest import Project
from faults import assert_mean, content, copy_of, litter, save

from ckptbuild.storage import durable

pytestmark = pytest.mark.slow

MANIFEST = """
sources: {run: run}
averages: {mean: {from: run, last: 2}, all: {from: run, running: true}}
exports: {web: {from: mean, format: tfjs, shard_size: 4096}}
"""
NOBODY = 65534
PAGE = resource.getpagesize()


def outdated(folder, size=6):
    """A project whose outputs are one checkpoint behind."""
    project = Project(folder)
    project.manifest(MANIFEST)
    save(project, 1, 2, size=size)
    project.run()
    (project / "run/step-1.safetensors").unlink()
    save(project, 3, size=size)
    return project


def result(project):
    return content(project / "build"), content(project / "ckptbuild.lock")


def assert_whole(project, old, new):
    assert not litter(project.root)
    outputs = content(project / "build")
    assert outputs.keys() == new[0].keys()
    assert all(outputs[name] in (old[0][name], new[0][name]) for name in outputs)
    assert json.loads(content(project / "ckptbuild.lock"))


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={64 * PAGE}", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_disk_that_fills_at_every_page(tmp_path, small_disk):
    start = outdated(tmp_path / "start", size=PAGE // 2)
    (clean := copy_of(start, tmp_path / "clean")).run()
    for pages in range(40):
        project = copy_of(start, small_disk / "project")
        (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - pages * PAGE))
        outcome = project.run("-k", code=None)
        assert_whole(project, result(start), result(clean))
        (small_disk / "filler").unlink()
        project.run()
        assert result(project) == result(clean)
        if not outcome.code:
            break
        assert outcome.code == 1 and "No space left on device" in outcome.err and faults.LITTER not in outcome.err
    assert pages > 4 and not outcome.code


def test_a_full_cache_fails_no_build(project, small_disk):
    project.manifest(MANIFEST)
    save(project, 1, 2, size=32 * PAGE)
    assert "No space left" in project.build("--cache", small_disk)["mean"]["notices"][0]
    assert not litter(small_disk)
    assert set(project.states().values()) == {"fresh"}


def test_a_limit_on_the_size_of_a_file(tmp_path):
    start = outdated(tmp_path / "start", size=2000)
    (clean := copy_of(start, tmp_path / "clean")).run()
    for limit in (0, 100, 1000, 5000, 10_000, 16_200):
        project = copy_of(start, tmp_path / "limited")

        def work(project=project, limit=limit):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            return project.run("-k", code=1).err

        assert "File too large" in faults.forked(work)()
        assert_whole(project, result(start), result(clean))
        project.run()
        assert result(project) == result(clean)


@pytest.fixture
def open_folder():
    """A folder that another user can reach, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def as_a_user(project, *args):
    """Run a command in a child that permissions apply to. All that it imports must have been imported already."""

    def work():
        os.chdir(project.root)
        if not os.getuid():
            for path in (project.root, *project.root.rglob("*")):
                os.chown(path, NOBODY, NOBODY)
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        return project.run(*args, code=None)

    code, _, complaint = faults.forked(work)()
    return code, complaint


@pytest.mark.parametrize("folder", ["build", ".", ".ckptbuild"])
def test_a_read_only_folder(open_folder, folder):
    project = outdated(open_folder / "project")
    (clean := copy_of(project, open_folder / "clean")).run()
    project.run("status")
    old = result(project)
    if folder == ".ckptbuild":
        (project / ".ckptbuild/ledger").chmod(0o444)
    (project / folder).chmod(0o555)
    code, complaint = as_a_user(project)
    assert code == 1 and "Permission denied" in complaint and faults.LITTER not in complaint
    assert as_a_user(project, "status")[0] == 0
    assert_whole(project, old, result(clean))
    (project / folder).chmod(0o755)
    (project / ".ckptbuild/ledger").chmod(0o644)
    assert as_a_user(project)[0] == 0
    assert result(project) == result(clean)


def test_read_only_inputs_and_a_read_only_cache(open_folder):
    project = outdated(open_folder / "project")
    copy_of(project, open_folder / "peer").run("--cache", project / "cache", "mean")
    for path in (project / "run", project / "cache", *project.root.glob("run/*"), *project.root.glob("cache/**/*")):
        path.chmod(0o555)
    code, complaint = as_a_user(project, "--cache", "cache")
    assert code == 0 and "web: not stored in the cache" in complaint and "mean:" not in complaint
    assert_mean(project / "build/mean.safetensors", 2, 3)


def test_read_only_folders_in_an_output_leave_no_litter(open_folder):
    project = Project(open_folder / "project")
    project.manifest(
        "commands: {out: {run: 'mkdir -p ${output}/in; echo $RANDOM > ${output}/in/x; chmod 555 ${output}/in'}}"
    )
    project.run()
    for command in ("-B", "clean"):
        copy_of(project, open_folder / "warm").run(command)
        assert as_a_user(project, command) == (0, "")
        assert not litter(project.root)
    assert content(project / "build") == {}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


@contextmanager
def started(project, *args):
    with project.spawn(*args) as build:
        try:
            yield build
        finally:
            build.kill()


@contextmanager
def stalled(project, prelude=""):
    """A build in the middle of its second command, and the process id of that command's own child."""
    project.write("slow.sh", prelude + "\ntest -e go || { sleep 100 & echo $! > pid.new; mv pid.new pid; wait; }")
    project.manifest("""
        commands:
          quick: {run: 'echo quick > ${output}'}
          slow: {needs: quick, run: 'echo begun > ${output}; . ./slow.sh; echo ended >> ${output}'}
    """)
    with started(project, "--json") as build:
        wait_for((project / "pid").exists)
        pid = int((project / "pid").read_text())
        try:
            yield build, pid
        finally:
            if is_running(pid):
                os.kill(pid, signal.SIGKILL)


def assert_stopped(project, build, pid):
    out, err = build.communicate(timeout=60)
    assert (build.returncode, json.loads(out)["error"]) == (130, "interrupted") and "Traceback" not in err
    wait_for(lambda: not is_running(pid))
    assert content(project / "build") == {"quick": b"quick\n"}
    project.write("go", "")
    assert project.states() == {"quick": "fresh", "slow": "built"}


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_stops_a_command_and_its_children(project, name):
    with stalled(project) as (build, pid):
        build.send_signal(getattr(signal, name))
        assert_stopped(project, build, pid)


def test_an_impatient_user_and_a_stubborn_command(project):
    with stalled(project, "trap '' TERM INT") as (build, pid):
        for _ in range(3):
            build.send_signal(signal.SIGINT)
            time.sleep(0.1)
        assert_stopped(project, build, pid)


def test_the_orphan_of_a_killed_build_does_not_reach_the_next(project):
    with stalled(project) as (build, pid):
        build.kill()
        build.wait()
        project.write("go", "")
        project.run()
        os.kill(pid, signal.SIGKILL)  # its shell goes on, to append to its own staging path
        wait_for(lambda: not is_running(pid))
    assert content(project / "build") == {"quick": b"quick\n", "slow": b"begun\nended\n"}


def test_an_interrupt_at_every_point(tmp_path):
    start = outdated(tmp_path / "start")
    calls = list(filter(faults.is_change, faults.traced(clean := copy_of(start, tmp_path / "clean"), "-j1")))
    last = max(number for number, call in enumerate(calls) if call.to.endswith(".lock"))
    for number in range(last + 1):
        project = copy_of(start, tmp_path / "struck")

        def work(project=project, number=number):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with faults.watching(faults.at(number, faults.is_change, lambda: os.kill(os.getpid(), signal.SIGINT))):
                return project.run("-j1", code=None).code

        assert faults.forked(work)() == 130, calls[number]
        assert_whole(project, result(start), result(clean))
        project.run()
        assert result(project) == result(clean)


def test_four_builds_at_once(tmp_path):
    project = outdated(tmp_path / "project")
    (clean := copy_of(project, tmp_path / "clean")).run()
    with durable.locked(str(project / ".ckptbuild/ckptbuild.mutex")):
        builds = [project.spawn("--json") for _ in range(4)]
        said = [build.stderr.readline() for build in builds]
    replies = [json.loads(build.communicate()[0])["targets"] for build in builds]
    assert said == ["another build is running here; waiting for it\n"] * 4
    assert sorted({target["state"] for target in reply}.pop() for reply in replies) == ["built", *["fresh"] * 3]
    assert result(project) == result(clean) and not litter(project.root)


def test_two_manifests_with_one_output_take_turns(project):
    steps = "mkdir ${output}; touch ${output}/a begun; until test -e go; do sleep 0.01; done; mkdir -p ${output}"
    project.manifest(f"commands: {{out: {{run: '{steps}; touch ${{output}}/b'}}}}")
    project.write("other.yaml", "commands: {out: {run: 'mkdir ${output}; touch ${output}/a ${output}/b'}}")
    with started(project) as first:
        wait_for((project / "begun").exists)
        with started(project, "-f", "other.yaml") as second:
            wait_for((project / ".ckptbuild/other.mutex").exists)
            with suppress(subprocess.TimeoutExpired):
                second.wait(0.5)
            project.write("go", "")
            assert (first.wait(), second.wait()) == (0, 0)
    assert content(project / "build") == {"out": {"a": b"", "b": b""}}


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="it lists open files as Linux does")
def test_a_failed_build_leaves_no_checkpoint_open(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    project = outdated(tmp_path / "project")
    monkeypatch.setattr("ckptbuild.storage.system.write_at", full)
    gc.disable()
    try:
        project.run("-k", code=1)
        held = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    finally:
        gc.enable()
    assert not [path for path in held if path.startswith(str(project.root))]
