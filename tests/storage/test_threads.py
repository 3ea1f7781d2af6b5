"""No task outlives `spread`, whose caller goes on to close the files and give up the buffers that tasks write to."""

import gc
import threading
import weakref
from functools import partial

import pytest

from ckptbuild.storage import threads


@pytest.mark.parametrize(("call", "error"), [("start", RuntimeError), ("join", KeyboardInterrupt)])
def test_a_failure_between_tasks_waits_for_those_that_have_begun(monkeypatch, call, error):
    monkeypatch.setattr(threads, "THREADS", 3)
    monkeypatch.setattr(threads, "_slots", threading.Semaphore(3))
    begun, returned, ended, real = threading.Event(), threading.Event(), [], getattr(threading.Thread, call)

    def work(task, scratch):
        if threading.current_thread() is not threading.main_thread():
            begun.set()
            returned.wait(0.2)
            ended.append(returned.is_set())
        begun.wait()

    def failing(thread):
        if begun.is_set():
            raise error
        real(thread)
        begun.wait()

    monkeypatch.setattr(threading.Thread, call, failing)
    with pytest.raises(error):
        threads.spread(range(3), work, 3)
    returned.set()
    assert ended and not any(ended)


def test_a_failure_frees_what_its_tasks_held_without_a_collection():
    def work(task, scratch, buffer):
        raise OSError

    held = weakref.ref(buffer := memoryview(bytes(8)))
    gc.disable()
    try:
        with pytest.raises(OSError):
            threads.spread(range(3), partial(work, buffer=buffer), 3)
        del buffer
        assert held() is None
    finally:
        gc.enable()


def test_a_helper_that_begins_after_an_interrupt_does_nothing(monkeypatch):
    late, done = [], []

    def interrupted(thread):
        late.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threads, "THREADS", 2)
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        threads.spread(range(3), lambda task, scratch: done.append(task), 3)
    late[0].run()
    assert not done
