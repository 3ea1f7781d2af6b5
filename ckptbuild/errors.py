"""What can go wrong. A message gives the place, the fact and the remedy."""

from collections.abc import Iterable


class Error(Exception):
    """A failure that the user can act on: `Error(place, fact, remedy)`, or `Error(fact, remedy)` within a target."""

    exit_code = 1

    def __init__(self, *parts: object) -> None:
        super().__init__(*map(str, parts))
        self.place, self.fact, self.remedy = (*[""] * (len(parts) < 3), *self.args, "", "")[:3]

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.problem, self.remedy]))

    @property
    def problem(self) -> str:
        return f"{self.place}: {self.fact}" if self.place else str(self.fact)

    def about(self, place: object) -> str:
        """The problem, for a text that has already named a place."""
        return str(self.fact) if self.place == str(place) else self.problem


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


class InputChanged(Error):
    """An input that changed or vanished while it was being read."""

    def __init__(self, place: str, *_: str) -> None:
        super().__init__(place, "changed or vanished while it was being read", "build again once it is written")


class Unavailable(Error):
    """A store or a cluster that fails or refuses now. The same build may succeed later."""


class Cancelled(Exception):
    """Raised inside a job to unwind it after an interrupt."""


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
