"""A file that is written in any order has the right bytes, and the digest that reading it back gives."""

import errno
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from ckptbuild.progress import Progress
from ckptbuild.storage import digests, sink, system
from ckptbuild.storage.digests import LEAF
from ckptbuild.storage.direct import DirectWriter
from ckptbuild.storage.entries import Entry

DATA = random.Random(0).randbytes(20 * LEAF + 12345)


def write(folder, data=DATA, cut=0, shuffled=False, seed=0, **options):
    """Returns the digests that were found on the way, after checking them and the bytes."""
    choose, job = random.Random(seed), Progress()
    edges = sorted({0, len(data), *(choose.randrange(len(data) + 1) for _ in range(200))})
    pieces = list(pairwise(edges))
    if shuffled:
        choose.shuffle(pieces)
    paths = [folder / f"{seed}-{index}" for index in range(-(-len(data) // cut) if cut else 1)]
    with (
        job.active(),
        sink.Sink(list(map(str, paths)), len(data), cut, **options) as out,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(lambda piece: out.write(memoryview(data)[piece[0] : piece[1]], piece[0]), pieces))
    assert b"".join(path.read_bytes() for path in paths) == data
    assert job.digests == {key: digests.of_file(Entry(key[0]).open()) for key in job.digests}
    return job.digests


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("size", [0, 1, LEAF, 17 * LEAF, len(DATA)])
def test_one_file(tmp_path, size, shuffled, direct):
    assert len(write(tmp_path, DATA[:size], shuffled=shuffled, direct=direct)) == 1


@pytest.mark.parametrize("cut", [700_001, 4 * LEAF])
def test_several_files(tmp_path, cut):
    assert len(write(tmp_path, cut=cut, direct=True)) == -(-len(DATA) // cut)


def test_with_too_few_buffers_the_bytes_are_right_and_the_buffers_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "_free", sink._free[:3])
    for seed in range(3):
        assert not write(tmp_path, shuffled=True, seed=seed, direct=True)
    assert len(sink._free) == 3


@pytest.fixture
def direct(monkeypatch):
    """The descriptors for direct writes. They are ordinary ones, which every filesystem has."""
    opened = []
    monkeypatch.setattr(
        system, "open_direct", lambda path, size: opened.append(os.open(path, os.O_WRONLY)) or opened[-1]
    )
    return opened


@pytest.mark.parametrize("fault", ["refused", "short"])
def test_a_direct_write_that_fails_is_done_again_the_usual_way(tmp_path, monkeypatch, direct, fault):
    def pwritev(descriptor, buffers, offset):
        if fault == "refused":
            raise OSError(errno.EINVAL, "Invalid argument")
        return os.pwrite(descriptor, buffers[0][:4096], offset)

    monkeypatch.setattr(os, "pwritev", pwritev)
    assert write(tmp_path, direct=True)
    assert direct


def test_a_disk_that_fails_under_a_direct_write_fails_the_file(tmp_path, monkeypatch, direct):
    def write_at(descriptor, data, offset, real=system.write_at):
        if offset == 0:
            raise OSError(errno.EIO, "Input/output error")
        return real(descriptor, data, offset)

    monkeypatch.setattr(system, "write_at", write_at)
    monkeypatch.setattr(
        os, "pwritev", lambda descriptor, buffers, offset: write_at(descriptor, b"".join(buffers), offset)
    )
    with pytest.raises(OSError, match="Input/output"):
        write(tmp_path, direct=True)
    assert len(sink._free) == sink._BUFFERS


def test_a_process_that_can_have_no_more_threads_writes_the_usual_way(tmp_path, monkeypatch, direct):
    def start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)
    with sink.Sink([str(tmp_path / "out")], len(DATA), direct=True) as out:
        out.write(memoryview(DATA), 0)
    assert (tmp_path / "out").read_bytes() == DATA
    assert len(sink._free) == sink._BUFFERS


def test_a_flush_that_cannot_start_loses_no_refused_direct_write(tmp_path, monkeypatch, direct):
    def start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(os, "pwritev", lambda *_: 0)
    monkeypatch.setattr(DirectWriter, "worthwhile", True)  # as if the refusals came after the last leaf
    with sink.Sink([str(tmp_path / "out")], 20 * LEAF, direct=True) as out:
        monkeypatch.setattr(threading.Thread, "start", start)
        out.write(memoryview(DATA)[: 20 * LEAF], 0)
    assert (tmp_path / "out").read_bytes() == DATA[: 20 * LEAF]


def test_only_an_output_that_the_build_does_not_read_again_bypasses_the_page_cache(project, monkeypatch):
    opened, hashed, open_direct, of_file = [], [], system.open_direct, digests.of_file
    monkeypatch.setattr(system, "open_direct", lambda path, size: opened.append(path) or open_direct(path, size))
    monkeypatch.setattr(digests, "of_file", lambda file: hashed.append(file.path) or of_file(file))
    for step in (1, 2):
        state = {f"w{index}": torch.full((90_001,), float(step + index)) for index in range(60)}
        torch.save(state, project.path(f"run/step-{step}.pt"))
    project.manifest("sources: {run: run}\naverages: {mean: {from: run}}\nexports: {last: {from: mean, format: torch}}")
    project.build()
    assert [os.path.basename(path) for path in opened] == ["last.pt"]
    assert not [path for path in hashed if ".ckptbuild" in path]
    assert all(
        (value == 1.5 + index).all() for index, value in enumerate(torch.load(project / "build/last.pt").values())
    )
    os.utime(project / "build/last.pt")  # so it is hashed again, from the disk
    assert set(project.states().values()) == {"fresh"}
