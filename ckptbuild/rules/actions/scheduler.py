"""Runs functions on a Dask cluster. The workers need ckptbuild, and the scheduler does not."""

import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ckptbuild import progress, version
from ckptbuild.errors import Error, Unavailable
from ckptbuild.extras import require

CONNECT_SECONDS = 15
WORKERLESS_SECONDS = 60


class _Connection:
    """The targets of a build share one, and ask in turn, since each request at a time takes a socket."""

    def __init__(self, address: str) -> None:
        self.address, self.users, self.lock = address, 0, threading.Lock()
        self.client: Any = None
        self.failed = False

    def open(self) -> Any:
        distributed = require("distributed", "dask")
        with self.lock:
            if not (self.client or self.failed):
                try:
                    self.client = distributed.Client(self.address, timeout=CONNECT_SECONDS, set_as_default=False)
                except OSError, ValueError:
                    self.failed = True
            if self.failed:
                raise Unavailable(self.address, "no Dask scheduler answers there", "check --scheduler")
            for worker, theirs in self.client.run(_release, on_error="return").items():
                if not isinstance(theirs, OSError):  # a worker that has just died will get no task
                    _check_release(f"the worker at {worker}", theirs, version.__version__)
        return self.client


_connections: dict[str, _Connection] = {}
_counting = threading.Lock()


@contextmanager
def _connected(address: str) -> Iterator[_Connection]:
    with _counting:
        connection = _connections.setdefault(address, _Connection(address))
        connection.users += 1
    try:
        yield connection
    finally:
        with _counting:
            connection.users -= 1
            if not connection.users and _connections.pop(address).client:
                connection.client.close()


class _Call(NamedTuple):
    """Unpickling it makes the call. A scheduler unpickles each task, and so finds only `pickle.loads` and bytes."""

    release: str
    task: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _perform, tuple(self)


def run[T](address: str, tasks: Sequence[Callable[[], T]]) -> list[T]:
    distributed, futures = require("distributed", "dask"), []
    with _connected(address) as connection:
        try:
            client = connection.open()
            for task in tasks:
                call = pickle.dumps(_Call(version.__version__, pickle.dumps(task)))
                futures.append(client.submit(pickle.loads, call, pure=False))
            _wait(connection, futures)
            with connection.lock:
                return [pickle.loads(result) for result in client.gather(futures)]
        except ModuleNotFoundError as error:
            raise Unavailable(f"a worker lacks {error.name}", "install the same packages on every worker") from error
        except distributed.KilledWorker as error:
            fact = "each worker that took the task died"
            raise Error(address, fact, "see their logs, and their memory") from error
        except (distributed.CancelledError, distributed.comm.CommClosedError) as error:
            fact = "the connection to the scheduler was lost"
            raise Unavailable(address, fact, "build again once it is back") from error
        finally:
            for future in futures:
                future.release()


def _wait(connection: _Connection, futures: Sequence[Any]) -> None:
    staffed = asked = time.monotonic()
    while not all(future.done() for future in futures):
        progress.current().advance(0)
        for future in futures:
            if future.status in ("error", "cancelled"):
                future.result()
        time.sleep(0.05)
        if (now := time.monotonic()) - asked > 1:
            with connection.lock:
                asked, staffed = now, now if connection.client.nthreads() else staffed
            if now - staffed > WORKERLESS_SECONDS:
                fact = f"the cluster has had no worker for {WORKERLESS_SECONDS} s"
                raise Unavailable(connection.address, fact, "start one")


def _release() -> str:
    return version.__version__


def _check_release(worker: str, theirs: object, ours: str) -> None:
    if theirs != ours:
        has = f"ckptbuild {theirs}" if isinstance(theirs, str) else "no working ckptbuild"
        raise Unavailable(f"{worker} has {has}, and the build has {ours}", "install the same version on every worker")


def _perform(release: str, task: bytes) -> bytes:
    """Runs on a worker, which may have joined since the check. The task stays packed until the versions agree."""
    _check_release("a worker", version.__version__, release)
    return pickle.dumps(pickle.loads(task)())
