"""Work spread over the cores, each task with memory that is reused."""

import os
import threading
from collections.abc import Callable, Generator, Iterable
from contextvars import copy_context

from ckptbuild.storage import system

# More threads would add memory and no speed: reading saturates first.
THREADS = min(os.process_cpu_count() or 1, 8)
PAGE = 4096


class Scratch:
    """Hands out buffers from one region. Set `used` back to give up those taken since."""

    SIZE = 40 << 20

    def __init__(self) -> None:
        self.memory = system.memory(self.SIZE)
        self.used = 0
        self.held: dict[object, memoryview] = {}  # blocks that have been read or computed ahead

    def take(self, size: int, offset: int = 0) -> memoryview:
        """A buffer that lies in its page as the file `offset` does, which doubles the speed of a read on AMD."""
        start = self.used + (offset - self.used) % PAGE
        if start + size > self.SIZE:
            return memoryview(bytearray(size))
        self.used = start + size
        return self.memory[start : self.used]


# Shared by all jobs, so that targets built side by side cost no more threads or memory than one.
_slots = threading.Semaphore(THREADS)
_idle: list[Scratch] = []
_retired: list[None] = []
# While it is set, work goes on with one thread, so that files with little read-ahead are read strictly in order.
in_order = threading.Event()


def narrow(most: int) -> None:
    """Retire idle slots until `most` remain, so that their scratch memory is left for something else."""
    while THREADS - len(_retired) > most and _slots.acquire(blocking=False):
        _retired.append(None)


def spread[T](tasks: Iterable[T], work: Callable[[T, Scratch], None], count: int) -> None:
    """Do `work` on about `count` tasks, begun in order. After a failure, the earliest task's error is raised."""
    queue = enumerate(tasks)
    taking = threading.Lock()
    failures: list[tuple[int, BaseException]] = []
    stopped = threading.Event()  # also for a helper that begins after an interrupt has ended this call

    def serve(helping: bool = False) -> None:
        index = -1
        try:
            while not (stopped.is_set() or (helping and in_order.is_set())):
                with _slots:
                    with taking:
                        taken = next(queue, None)
                        if taken is None:
                            return
                    index, task = taken
                    _with_scratch(work, task)
        except BaseException as error:
            stopped.set()
            failures.append((index, error))

    def assist(busy: threading.Lock) -> None:
        with busy:
            serve(helping=True)

    locks = [threading.Lock() for _ in range(min(THREADS, count) - 1)]
    helpers = [threading.Thread(target=copy_context().run, args=(assist, busy)) for busy in locks]
    try:
        for helper in helpers:
            helper.start()
        serve()
        for helper in helpers:
            helper.join()
    except BaseException as error:  # an interrupt, or no more threads. The caller will free what the tasks write to.
        stopped.set()
        failures.append((-1, error))
        for busy in locks:  # a thread whose `join` was interrupted may pass for ended
            with busy:
                pass
    try:
        if failures:
            raise min(failures, key=lambda failure: (isinstance(failure[1], Exception), failure[0]))[1]
    finally:
        failures.clear()  # or their tracebacks make a cycle, which keeps the tasks' buffers until a collection


def ahead[T, R](work: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
    """`map`, on a thread that works on the next item while the caller has this one. Close it to wait for that."""
    from concurrent.futures import Future, ThreadPoolExecutor

    pending: list[Future[R]] = []
    with ThreadPoolExecutor(1) as pool:
        for item in items:
            pending.append(pool.submit(copy_context().run, work, item))
            if len(pending) > 1:
                yield pending.pop(0).result()
        if pending:
            yield pending.pop().result()


def _with_scratch[T](work: Callable[[T, Scratch], None], task: T) -> None:
    try:
        scratch = _idle.pop()
    except IndexError:
        scratch = Scratch()
    try:
        work(task, scratch)
    finally:
        scratch.used, scratch.held = 0, {}
        _idle.append(scratch)
