"""What can go wrong. A message gives the place, the fact and the remedy."""

import importlib
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """A failure that the user can act on."""

    exit_code = 1


class UsageError(Error):
    """A mistake in the manifest or the arguments."""

    exit_code = 2


class BadFile(Error):
    """A file that is damaged, unsupported or past a limit."""


class Unfinished(BadFile):
    """A checkpoint that ends early or lacks a part, as one does while it is being written."""


class TooFew(Error):
    """A selection that more checkpoints would satisfy."""


class NoCheckpoints(TooFew):
    """A source with no checkpoint at all."""

    @property
    def fact(self) -> str:
        return str(self).partition(";")[0]


class InputChanged(Error):
    """An input that changed or vanished while it was being read."""

    def __init__(self, path: str) -> None:
        super().__init__(path)

    def __str__(self) -> str:
        return f"{self.args[0]}: changed or vanished while it was being read; build again once it is written"


class Cancelled(Exception):
    """Raised inside a job to unwind it after an interrupt."""


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Error(f"this needs {error.name}; in ckptbuild's folder, run: pip install '.[{extra}]'") from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest valid one, else a few of them."""
    import difflib

    names = sorted(choices)
    if near := difflib.get_close_matches(word, names, n=1):
        return f"did you mean '{near[0]}'?"
    return f"the choices are {listing(names, 20)}" if names else "there are none"


def listing(names: Iterable[str], most: int = 5) -> str:
    """Names for a message, cut short where there are many."""
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")
