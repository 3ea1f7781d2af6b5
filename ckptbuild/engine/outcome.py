"""What a build says about itself. It is data: the command line draws it."""

from collections.abc import Sequence
from typing import Any, Literal

from ckptbuild.progress import Progress

type State = Literal["built", "fresh", "restored", "stale", "failed", "skipped"]


class Outcome:
    """How one target stands."""

    def __init__(self, name: str, state: State, output: str | None = None, reasons: Sequence[str] = ()) -> None:
        self.name = name
        self.state: State = state
        self.output = output  # relative to the manifest
        self.reasons = list(reasons)
        self.inputs: list[dict[str, Any]] = []  # path, step, weight and perhaps score; oldest first
        self.error: str | None = None
        self.notices: list[str] = []
        self.summary = ""
        self.size: int | None = None
        self.seconds = 0.0
        self.details: dict[str, Any] = {}
        self.scores: list[dict[str, Any]] = []  # an evaluation's: candidate, step and each score, best first
        self.ranked_by: dict[str, str] | None = None  # the metric and the mode of that order
        self.published: str | None = None  # the URL that this build copied it to
        self.recalled: list[str] = []  # the notices that an earlier build gave
        self.cause: Exception | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Outcome) and self.as_json() == other.as_json()

    def __repr__(self) -> str:
        return f"Outcome({', '.join(f'{key}={value!r}' for key, value in self.as_json().items())})"

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("cause", "recalled")}


class Listener:
    """Hears of a build as it goes, always on the thread that started it."""

    def waiting(self) -> None:
        """Another build holds the mutex."""

    def started(self, name: str, progress: Progress) -> None:
        """`progress` goes on changing until the target is finished."""

    def finished(self, outcome: Outcome) -> None:
        """A target has its final state."""
