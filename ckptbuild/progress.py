"""How work at any depth reports its bytes and notices, and learns that it should stop."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ckptbuild.errors import Cancelled


class Progress:
    """The running account of one job. It is data: the command line draws it."""

    def __init__(self) -> None:
        self.total = 0
        self.done = 0
        self.notices: list[str] = []
        self.passing: set[str] = set()  # the notices that are about this build, and not about its result
        self.cancelled = False
        self.digests: dict[object, str] = {}  # of the files that it hashed as it wrote them, by path and stamp
        self.read_soon = True  # whether this build goes on to read its output

    def advance(self, size: int) -> None:
        if self.cancelled:
            raise Cancelled
        self.done += size

    def lasting(self) -> list[str]:
        return [text for text in self.notices if text not in self.passing]

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Progress | None] = ContextVar("progress", default=None)


def current() -> Progress:
    return _current.get() or Progress()


def notice(text: str, *, passing: bool = False) -> None:
    """Tell the user of a decision that they might not expect. An action's notice is kept in the output's record."""
    job = current()
    if text not in job.notices:
        job.notices.append(text)
    if passing:
        job.passing.add(text)
