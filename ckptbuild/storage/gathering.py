"""Lets jobs that run side by side each hand in a piece of work, so that all the pieces are done in one go."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_seat: ContextVar[list[Gathering] | None] = ContextVar("gathering", default=None)


class Gathering:
    def __init__(self, jobs: int) -> None:
        self.awaited = jobs
        self.pieces: list[Any] = []
        self.changed = threading.Condition()
        self.done = threading.Event()

    @contextmanager
    def attended(self) -> Iterator[None]:
        """Around each job. One that ends without handing anything in is no longer waited for."""
        token = _seat.set([self])
        try:
            yield
        finally:
            withdraw()
            _seat.reset(token)

    def _arrive(self, *pieces: object) -> bool:
        with self.changed:
            self.pieces += pieces
            self.awaited -= 1
            self.changed.notify_all()
            return len(self.pieces) == 1


def withdraw() -> None:
    if seat := _seat.get():
        seat.pop()._arrive()


def join[T](piece: T, perform: Callable[[Sequence[T]], None]) -> None:
    """Returns once `perform` has been called with this piece and those of the other jobs, if there are any."""
    if not (seat := _seat.get()):
        return perform([piece])
    gathering = seat.pop()
    if not gathering._arrive(piece):
        gathering.done.wait()
        return None
    try:
        with gathering.changed:
            gathering.changed.wait_for(lambda: not gathering.awaited)
        return perform(gathering.pieces)
    finally:
        gathering.pieces = []
        gathering.done.set()
