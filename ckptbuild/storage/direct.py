"""Writes past the page cache, on other threads. That saves the processor a copy, and leaves the inputs in the cache."""

import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_THREADS = 2
_RUN = 4  # buffers to a write, since waking a thread costs as much as copying one
# Once the disk has held the work up for this many seconds, it is the limit, and there is nothing left to gain.
_PATIENCE = 0.2

_in_flight = threading.Semaphore(4 * _RUN)  # buffers, of all files
_sending = threading.Lock()


class DirectWriter:
    """Takes aligned buffers. `done(buffer, offset, written)` gives each back, and must not raise."""

    def __init__(self, descriptor: int, done: Callable[[memoryview, int, bool], None]) -> None:
        self.descriptor, self.done = descriptor, done
        self.lock, self.waited = threading.Lock(), 0.0
        self.ready: dict[int, memoryview] = {}  # by offset
        self.queued: queue.SimpleQueue[dict[int, memoryview] | None] = queue.SimpleQueue()
        self.threads: list[threading.Thread] = []
        with suppress(RuntimeError):  # the process can have no more threads
            for _ in range(_THREADS):
                (thread := threading.Thread(target=self._serve, daemon=True)).start()
                self.threads.append(thread)

    @property
    def worthwhile(self) -> bool:
        return bool(self.threads) and self.waited < _PATIENCE

    def write(self, buffer: memoryview, offset: int, *, urgent: bool) -> None:
        with self.lock:
            self.ready[offset] = buffer
            if len(self.ready) < _RUN and not urgent:
                return
            ready, self.ready = self.ready, {}
        self._send(ready)

    def close(self) -> None:
        if self.ready:
            self._send(self.ready)
        for _ in self.threads:
            self.queued.put(None)
        for thread in self.threads:
            thread.join()
        os.close(self.descriptor)

    def _send(self, buffers: dict[int, memoryview]) -> None:
        with _sending:
            for _ in buffers:
                if not _in_flight.acquire(blocking=False):
                    began = time.monotonic()
                    _in_flight.acquire()
                    self.waited += time.monotonic() - began
        self.queued.put(buffers)

    def _serve(self) -> None:
        for buffers in iter(self.queued.get, None):
            while buffers:
                start = stop = min(buffers)
                run = []
                while stop in buffers:
                    run.append(buffers.pop(stop))
                    stop += len(run[-1])
                self._write_run(run, start, stop)

    def _write_run(self, run: list[memoryview], start: int, stop: int) -> None:
        written = False
        with suppress(OSError):  # some filesystems refuse only now, and any other fault will show again
            written = os.pwritev(self.descriptor, run, start) == stop - start
        if not written:
            self.waited = _PATIENCE
        for buffer in run:
            self.done(buffer, start, written)
            _in_flight.release()
            start += len(buffer)
