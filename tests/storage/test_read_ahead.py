"""The reading ahead of remote files, against an origin in memory."""

import itertools
import random
import threading
import time

import pytest

from ckptbuild.errors import Error
from ckptbuild.storage.base import Stamp
from ckptbuild.storage.remote import reading
from ckptbuild.storage.threads import spread

MIB = 1 << 20
_numbers = itertools.count()


class Origin:
    """Files whose bytes come from memory, for what the read-ahead does at sizes that moto is too slow for."""

    pattern = random.Random(0).randbytes(MIB - 3) * 7

    def __init__(self, count, size):
        self.requests, self.peak = [], 0
        stamp = Stamp(False, size, 0, 0, next(_numbers))
        self.files = [reading.RemoteFile(str(index), stamp, "", self.fetch) for index in range(count)]

    def at(self, offset, size):
        return memoryview(self.pattern)[offset % (MIB - 3) :][:size]

    def fetch(self, buffer, offset):
        self.requests.append(len(buffer))
        self.peak = max(self.peak, reading._shared.held)
        time.sleep(0.001)
        buffer[:] = self.at(offset, len(buffer))

    def read(self, spans):
        """As an average does: block by block, the same block of every file."""

        def work(block, scratch):
            buffer = scratch.take(block[1])
            for file in self.files:
                file.read_into(buffer, block[0])
                assert bytes(buffer) == bytes(self.at(*block))

        blocks = [(at, min(MIB, start + size - at)) for start, size in spans for at in range(start, start + size, MIB)]
        spread(blocks, work, len(blocks))

    def expect(self, spans):
        for span in spans:
            for file in self.files:
                file.expect(*span)


@pytest.fixture
def fresh_budget(monkeypatch):
    monkeypatch.setattr(reading, "_shared", reading._Shared())
    yield
    reading.in_order.clear()


@pytest.mark.usefixtures("fresh_budget")
@pytest.mark.parametrize(("count", "size"), [(1, 200 * MIB), (8, 40 * MIB), (100, 4 * MIB), (400, MIB)])
def test_little_is_fetched_twice_and_all_within_the_budget(count, size):
    origin = Origin(count, size)
    origin.expect([(0, size)])
    origin.read([(0, size)])
    assert sum(origin.requests) <= 1.1 * count * size  # a thread that falls far behind fetches its block again
    assert 0 < origin.peak <= reading.BUDGET
    assert count > 8 or len(origin.requests) < count * size // MIB


@pytest.mark.usefixtures("fresh_budget")
@pytest.mark.parametrize("seed", range(6))
def test_a_wrong_plan_gives_the_right_bytes(seed):
    chance, origin = random.Random(seed), Origin(3, 64 * MIB)
    for _ in range(2):
        spans = [(chance.randrange(60 * MIB), int(2 ** chance.uniform(0, 22))) for _ in range(40)]
        origin.expect(chance.choices(spans, k=40) if seed % 2 else spans)
        origin.read(chance.sample(spans, 30))
    assert origin.peak <= reading.BUDGET


@pytest.mark.usefixtures("fresh_budget")
def test_reading_ahead_recovers_from_what_is_announced_and_never_read():
    abandoned, origin = Origin(1, 1 << 40), Origin(1, 1 << 40)
    abandoned.expect([(0, 1 << 40)])
    abandoned.read([(0, 32 * MIB)])
    origin.expect([(0, 1 << 30), (1 << 31, 400 * MIB)])
    origin.read([(1 << 31, 400 * MIB)])
    assert len(origin.requests) < 300 and sum(origin.requests) < 1.2 * 400 * MIB
    assert not abandoned.files[0].window


@pytest.mark.usefixtures("fresh_budget")
def test_a_failure_ends_the_requests_that_are_queued():
    def fail(buffer, offset):
        raise Error("refused")

    file = reading.RemoteFile("", Stamp(False, 1 << 30, 0, 0, ""), "", fail)
    file.expect(0, file.size)
    with pytest.raises(Error, match="refused"):
        file.read(0, MIB)
    assert not file.window


@pytest.mark.usefixtures("fresh_budget")
def test_forty_files_are_all_read_ahead():
    origin, waited = Origin(40, 16 * MIB), []

    def fetch(buffer, offset):
        waited.append(not threading.current_thread().name.startswith("ThreadPoolExecutor"))
        origin.fetch(buffer, offset)

    for file in origin.files:
        file.fetch = fetch
    origin.expect([(0, 15 * MIB)])
    origin.read([(0, 1000), (1000, 15 * MIB - 1000)])
    assert sum(waited) < 0.1 * len(waited)
    assert not reading.in_order.is_set()
