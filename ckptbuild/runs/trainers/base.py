"""What a trainer's module says about its runs. As it stands, this class is the rule for a trainer that is not known."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptbuild.runs.member import LeftOut, Member
from ckptbuild.runs.stored import lookup, numbers, whole
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.runs.scores.logs import Log
    from ckptbuild.tensors.checkpoint import Checkpoint

_STEPS = (
    *("global_step", "global_steps", "step", "steps", "iteration", "iterations", "iter", "iter_num", "num_updates"),
    *("batch_idx_train", "optimizer_history.-1.num_updates", "meta.iter", "state.timestamp.Timestamp.batch"),
    *("optimizer/iterations", "optimizer/_iterations", "optimizer/iter", "ss_steps", "num_timesteps"),
    "train_state.step",
)
_EPOCHS = ("epoch", "cur_epoch", "current_epoch", "extra_state.train_iterator.epoch", "meta.epoch")
_MOST_METRICS = 200


class Opened(NamedTuple):
    checkpoint: Checkpoint
    entry: Entry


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

    def recognise(self, saved: Opened) -> bool:
        return True

    def is_save_folder(self, folder: Entry) -> bool:
        """Whether all that is in a folder is one checkpoint, whatever its name."""
        return False

    def values(self, saved: Opened) -> Mapping[Any, Any]:
        """Where its step and scores are stored."""
        return saved.checkpoint.values

    def describe(self, saved: Opened) -> Facts:
        values = self.values(saved)
        (step_key, step), (epoch_key, epoch) = _count(values, _STEPS), _count(values, _EPOCHS)
        keys = {field: key for field, key in (("step", step_key), ("epoch", epoch_key)) if key}
        return Facts(step=step, epoch=epoch, keys=keys, metrics=finite(dict(islice(numbers(values), _MOST_METRICS))))

    def live(self, runs: list[list[Member]], left_out: list[LeftOut]) -> list[list[Member]]:
        """The runs with each resumed one joined, and what it abandoned left out."""
        return runs

    def spellings(self, metric: str) -> Sequence[str]:
        """The names that it gives what the user calls `metric`, the likeliest first."""
        return [metric]

    def typed(self, name: str) -> str:
        """What a user would call a metric that it stores or logs under this name."""
        return name

    def logs(self, member: Member) -> Sequence[Entry] | None:
        """The files or folders in which it logs, or None to look for TensorBoard's beside the run."""
        return None

    def logged(self, member: Member, metric: str) -> Sequence[tuple[int, float]]:
        """The steps and scores of the run so far, where a checkpoint has them."""
        return ()

    def moment(self, member: Member, log: Log) -> tuple[str, int] | None:
        """The column of a log that has its clock, and the checkpoint's value in it. None if it cannot tell."""
        return None


def _count(values: Mapping[Any, Any], keys: Sequence[str]) -> tuple[str, int | None]:
    return next(((key, n) for key in keys if (n := whole(lookup(values, key))) is not None and n >= 0), ("", None))


def finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: score for name, score in metrics.items() if math.isfinite(score)}


def beside(entry: Entry, name: str) -> Entry | None:
    """A trainer's file in a checkpoint's folder, or in the folder around the weights."""
    places = (entry / name, entry.parent / name) if entry.is_folder() else (entry.parent / name,)
    return next((place for place in places if place.exists()), None)
