"""Filesystems without `flock`, and systems whose `fstat` differs from `stat`."""

import errno
import fcntl
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ckptbuild.errors import Error, InputChanged
from ckptbuild.storage import durable, folder_lock
from ckptbuild.storage.entries import Entry


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_a_build_needs_no_flock(project, no_flock):
    project.manifest("commands: {note: {run: 'echo a > ${output}'}}")
    assert project.states() == {"note": "built"}
    assert not list(project.root.glob(".ckptbuild/*.held*"))


def test_without_flock_holders_still_take_turns(tmp_path, no_flock):
    def add(_):
        with durable.locked(str(tmp_path / "mutex")):
            before = count[0]
            time.sleep(0.001)
            count[0] = before + 1

    count = [0]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(30)))
    assert count == [30]


def test_the_lock_of_a_killed_holder_is_taken(tmp_path, no_flock):
    hold = (
        f"import os, ckptbuild.storage.folder_lock as f; f.FolderLock('{tmp_path}/mutex.held').attempt(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", hold], check=True)
    assert os.listdir(tmp_path / "mutex.held")
    with durable.locked(str(tmp_path / "mutex"), waiting=pytest.fail):
        assert f"+{os.getpid()}+" in os.listdir(tmp_path / "mutex.held")[0]


def test_a_silent_holder_on_another_host_is_named_and_keeps_the_lock(tmp_path, no_flock, monkeypatch):
    monkeypatch.setattr(folder_lock, "SILENT_SECONDS", 0.1)
    (holder := tmp_path / "mutex.held/node-7-0+99999999+a").mkdir(parents=True)
    with pytest.raises(Error, match="a build on node-7 holds"), durable.locked(str(tmp_path / "mutex")):
        pass
    assert holder.exists()


def test_fstat_may_give_another_ctime(tmp_path, monkeypatch):
    def as_on_windows(descriptor, fstat=os.fstat):
        fields = {name: getattr(fstat(descriptor), name) for name in dir(os.stat_result) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_ctime_ns": 1})

    (path := tmp_path / "file").write_bytes(b"old")
    entry = Entry(str(path))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", as_on_windows)
        assert entry.read() == b"old"
        entry.seen[entry.path] = entry.stamp._replace(ctime=entry.stamp.ctime - 1)
        with pytest.raises(InputChanged):
            entry.read()
