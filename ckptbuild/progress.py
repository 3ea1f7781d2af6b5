"""How work at any depth reports its bytes and notices, and learns that it should stop."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ckptbuild.errors import Cancelled


class Progress:
    """The running account of one job. It is data: the command line draws it."""

    def __init__(self) -> None:
        self.total = 0
        self.done = 0
        self.notices: list[str] = []
        self.details: dict[str, Any] = {}  # findings to keep with the output's record, as JSON
        self.cancelled = False

    def advance(self, size: int) -> None:
        if self.cancelled:
            raise Cancelled
        self.done += size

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


def notice(text: str) -> None:
    """Tell the user of a decision that they might not expect."""
    notices = current().notices
    if text not in notices:
        notices.append(text)
