"""Watches the calls that a build makes on the disk, and makes any one of them fail, kill, or meet a changed input."""

import builtins
import errno
import io
import itertools
import json
import os
import shutil
import signal
import threading
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file

CHANGES = ("create", "write", "fsync", "rename", "delete")
LITTER = ".ckptbuild-tmp-"


def weights(step, size=6):
    random = np.random.default_rng(step)
    return {"w": random.normal(size=size).astype("float32"), "b": random.normal(size=3).astype("float32")}


def save(project, *steps, name="run/step-{}.safetensors", size=6):
    for step in steps:
        save_file(weights(step, size), project.path(name.format(step)))


def assert_mean(path, *steps):
    """By the formula, to the bit."""
    for name, values in load_file(path).items():
        total = sum(weights(step)[name].astype("float64") for step in steps)
        assert np.array_equal(values, (total / len(steps)).astype("float32")), f"{path} is not the mean of {steps}"


def content(path):
    """A file's bytes, a folder's files by name, or None."""
    path = Path(path)
    if path.is_dir():
        return {child.name: content(child) for child in path.iterdir()}
    return path.read_bytes() if path.exists() else None


def litter(folder):
    return [str(path) for path in Path(folder).rglob(f"{LITTER}*")]


def copy_of(project, folder):
    shutil.rmtree(folder, ignore_errors=True)
    return type(project)(shutil.copytree(project.root, folder))


class Call(NamedTuple):
    kind: str  # one of CHANGES, "read" or "look"
    path: str
    to: str = ""  # of a rename


@contextmanager
def watching(hear):
    """Call `hear(call)` before each call on a file. A write is heard half way through, so that a fault tears it.

    No test can see what an fsync does, so it is heard and then left out.
    """
    from ckptbuild.storage import system

    real, real_open = dict(vars(os)), open
    paths = {}
    turn = threading.RLock()
    busy = []

    def tell(kind, *places):
        with turn:
            if not busy and all(isinstance(place, str | os.PathLike) for place in places):
                busy.append(True)  # what `hear` itself does is not heard
                try:
                    hear(Call(kind, *map(os.path.abspath, places)))
                finally:
                    busy.clear()

    def before(kind, function, places=lambda path, *_: [path]):
        def call(*args, **options):
            tell(kind, *places(*args))
            return function(*args, **options)

        return call

    def of_descriptor(descriptor, *_):
        return [paths.get(descriptor)]

    def open_descriptor(path, flags, *args, **options):
        tell("create" if flags & os.O_CREAT else "look", path)
        descriptor = real["open"](path, flags, *args, **options)
        paths[descriptor] = path
        return descriptor

    def close(descriptor):
        paths.pop(descriptor, None)
        real["close"](descriptor)

    def write(descriptor, data):
        count = real["write"](descriptor, data[: len(data) // 2])
        tell("write", paths.get(descriptor))
        return count + real["write"](descriptor, data[count:])

    def pwrite(descriptor, data, offset):
        count = real["pwrite"](descriptor, data[: len(data) // 2], offset)
        tell("write", paths.get(descriptor))
        return count + real["pwrite"](descriptor, data[count:], offset + count)

    def sendfile(descriptor, source, offset, count):
        count = real["sendfile"](descriptor, source, offset, -(-os.fstat(source).st_size // 2))
        tell("write", paths.get(descriptor) if count else None)
        return count

    class Raw(io.FileIO):
        def write(self, data):
            return write(self.fileno(), data)

        def close(self):
            if not self.closed:
                paths.pop(self.fileno(), None)
            super().close()

    def open_file(path, mode="r", *args, **options):
        if mode.startswith("r"):
            return real_open(path, mode, *args, **options)
        file = io.BufferedWriter(Raw(path, mode.replace("b", ""), opener=lambda *args: open_descriptor(*args, 0o666)))
        return file if "b" in mode else io.TextIOWrapper(file, "utf-8")

    stand_ins = {
        "open": open_descriptor,
        "close": close,
        "write": write,
        "pwrite": pwrite,
        "sendfile": sendfile,
        "fsync": before("fsync", lambda descriptor: None, of_descriptor),
        "mkdir": before("create", os.mkdir),
        **{name: before("rename", real[name], lambda *pair: pair) for name in ("rename", "replace")},
        **{name: before("delete", real[name]) for name in ("unlink", "rmdir")},
        **{name: before("read", real[name], of_descriptor) for name in ("read", "preadv")},
        **{name: before("look", real[name]) for name in ("stat", "listdir")},
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(os, **stand_ins))
        stack.enter_context(mock.patch.object(builtins, "open", open_file))
        if system.LINUX:
            exchange = before("rename", system.exchange, lambda *pair: pair)
            stack.enter_context(mock.patch.object(system, "exchange", exchange))
        yield


def traced(project, *args, code=0):
    """The calls that one command makes."""
    calls = []
    with watching(calls.append):
        project.run(*args, code=code)
    return calls


def at(number, counts, act):
    """A listener that does `act()` at the call with this number, among those that `counts(call)` picks."""
    counter = itertools.count()

    def hear(call):
        if counts(call) and next(counter) == number:
            act()

    return hear


def is_change(call):
    return call.kind in CHANGES


def fail():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def forked(work):
    """Start `work()` in a child. The function returned waits for its result, which is None if it was killed."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writing, "w") as pipe:
                json.dump(work(), pipe)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writing)

    def result():
        with open(reading) as pipe:
            text = pipe.read()
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL), "the child raised an exception"
        return json.loads(text) if text else None

    return result


def killed(project, hear, *args):
    """Run a command in a child under a listener that may `die`, and say whether it did."""

    def work():
        with watching(hear):
            return project.run(*args, code=None).code

    return forked(work)() is None


def assert_durable(calls, root):
    """A power cut at any moment of these calls leaves only whole files, and none that looks like a stranger's."""
    ledger = str(root / ".ckptbuild" / "ledger")
    dirty = set()  # files with bytes, and folders with names, that may not be on the disk
    owed = set()  # folders that something was renamed into
    noted = False
    for call in calls:
        if call.kind == "create":
            dirty.add(os.path.dirname(call.path))
        elif call.kind == "write":
            dirty.add(call.path)
        elif call.kind == "fsync":
            dirty.discard(call.path)
            owed.discard(call.path)
            noted |= call.path == ledger
        elif call.kind == "rename" and LITTER not in call.to:
            unflushed = [path for path in dirty if f"{path}/".startswith(f"{call.path}/")]
            assert not unflushed, f"{call} comes before the fsync of {unflushed}"
            assert not owed, f"{call} comes before the fsync of {owed}"
            if os.path.dirname(call.to) == str(root / "build") and not call.to.endswith(".state"):
                assert noted and ledger not in dirty, f"{call} comes before the fsync of the ledger"
            owed.add(os.path.dirname(call.to))
    assert not owed, f"{owed} is never flushed"
