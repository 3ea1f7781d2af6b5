"""What a build says about itself. It is data: the command line draws it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ckptbuild.progress import Progress

State = Literal["built", "fresh", "restored", "stale", "failed", "skipped"]


@dataclass
class Outcome:
    """How one target stands."""

    name: str
    state: State
    output: str | None = None  # relative to the manifest
    reasons: list[str] = field(default_factory=list)
    inputs: list[dict[str, Any]] = field(default_factory=list)  # path, step, weight and perhaps score; oldest first
    error: str | None = None
    notices: list[str] = field(default_factory=list)
    summary: str = ""
    size: int | None = None
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)
    scores: list[dict[str, Any]] = field(
        default_factory=list
    )  # an evaluation's: candidate, step and each score, best first
    ranked_by: dict[str, str] | None = None  # the metric and the mode of that order
    published: str | None = None  # the URL that this build copied it to
    recalled: list[str] = field(default_factory=list, repr=False)  # the notices that an earlier build gave
    cause: Exception | None = field(default=None, repr=False, compare=False)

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
