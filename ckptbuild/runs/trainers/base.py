"""What a trainer's module says about its runs. As it stands, this class is the rule for a trainer that is not known."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.runs.member import LeftOut, Member
    from ckptbuild.runs.scores.logs import Log
    from ckptbuild.tensors.checkpoint import Checkpoint

_STEPS = (
    *("global_step", "global_steps", "step", "steps", "iteration", "iterations", "iter", "iter_num", "num_updates"),
    *("batch_idx_train", "optimizer_history.-1.num_updates", "meta.iter", "state.timestamp.Timestamp.batch"),
    *(
        "optimizer/iterations",
        "optimizer/_iterations",
        "optimizer/iter",
        "ss_steps",
        "num_timesteps",
        "train_state.step",
    ),
)
_EPOCHS = ("epoch", "cur_epoch", "current_epoch", "extra_state.train_iterator.epoch", "meta.epoch")
_MOST_METRICS = 200


class Facts(NamedTuple):
    """What a checkpoint says about itself."""

    format: str = ""
    suffix: str = ""
    weights: bool = True  # whether it has any
    models: Sequence[str] = ()  # for each state dict, a digest of its names and shapes
    trainer: str = ""
    step: int | None = None
    epoch: int | None = None
    counter: int | None = None  # it orders saves, but is no step to join scores by
    names_tell_time: bool = True
    keys: Mapping[str, str] = {}  # the paths at which the step and the epoch are stored
    metrics: Mapping[str, float] = {}
    lagging: bool = False  # whether those may be from the evaluation before
    more: Mapping[str, Any] = {}  # for its trainer's module


class Trainer:
    name = ""
    evidence = ""  # what shows that it wrote a checkpoint, for the user
    first_epoch: int | None = None  # in its checkpoints

    def recognise(self, checkpoint: "Checkpoint", entry: Entry) -> bool:
        return True

    def is_save_folder(self, folder: Entry) -> bool:
        """Whether all that is in a folder is one checkpoint, whatever its name."""
        return False

    def check_finished(self, entry: Entry) -> None:
        """Raise `Unfinished` for a save of its own that is still in progress."""

    def values(self, checkpoint: "Checkpoint", entry: Entry) -> Mapping[Any, Any]:
        """Where its step and scores are stored."""
        return checkpoint.values

    def describe(self, checkpoint: "Checkpoint", entry: Entry) -> Facts:
        from ckptbuild.runs.stored import lookup, numbers, whole

        values = self.values(checkpoint, entry)
        found: dict[str, tuple[str, int]] = {}
        for field, paths in (("step", _STEPS), ("epoch", _EPOCHS)):
            for path in paths:
                if (number := whole(lookup(values, path))) is not None and number >= 0:
                    found.setdefault(field, (path, number))
        return Facts(
            step=found["step"][1] if "step" in found else None,
            epoch=found["epoch"][1] if "epoch" in found else None,
            keys={field: path for field, (path, _) in found.items()},
            metrics=finite(dict(islice(numbers(values), _MOST_METRICS))),
        )

    def live(self, runs: "list[list[Member]]", left_out: "list[LeftOut]") -> "list[list[Member]]":
        """The runs with each resumed one joined, and what it abandoned left out."""
        return runs

    def spellings(self, metric: str) -> Sequence[str]:
        """The names that it gives what the user calls `metric`, the likeliest first."""
        return [metric]

    def typed(self, name: str) -> str:
        """What a user would call a metric that it stores or logs under this name."""
        return name

    def logs(self, member: "Member") -> Sequence[Entry] | None:
        """The files or folders in which it logs, or None to look for TensorBoard's beside the run."""
        return None

    def logged(self, member: "Member", metric: str) -> Iterator[tuple[int, float]]:
        """The steps and scores of the run so far, where a checkpoint has them."""
        yield from ()

    def moment(self, member: "Member", log: "Log") -> tuple[str, int] | None:
        """The column of a log that has its clock, and the checkpoint's value in it. None if it cannot tell."""
        return None


def finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: score for name, score in metrics.items() if math.isfinite(score)}


def beside(entry: Entry, name: str) -> Entry | None:
    """A trainer's file in a checkpoint's folder, or in the folder around the weights."""
    places = (entry / name, entry.parent / name) if entry.is_folder() else (entry.parent / name,)
    return next((place for place in places if place.exists()), None)
