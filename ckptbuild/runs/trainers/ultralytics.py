"""ultralytics: `weights/epochK.pt` counts from 0, and `results.csv` from 1. A finished run's files store epoch -1."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ckptbuild.runs.member import Member
from ckptbuild.runs.stored import numbers
from ckptbuild.runs.trainers.base import Facts, Opened, Trainer, finite
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.runs.scores.logs import Log


def _epoch_of(metrics: Mapping[str, float], results: Any) -> int | None:
    """The last row of the stored log that has these scores."""
    columns = {str(name).strip(): row for name, row in results.items()} if isinstance(results, dict) else {}
    shared = [name for name in metrics if isinstance(columns.get(name), list)]

    def fits(index: int, name: str) -> bool:
        logged = columns[name][index]
        return isinstance(logged, int | float) and math.isclose(logged, metrics[name], rel_tol=1e-4, abs_tol=2e-5)

    rows = range(min((len(columns[name]) for name in shared), default=0))
    return max((index for index in rows if all(fits(index, name) for name in shared)), default=None)


class Ultralytics(Trainer):
    name, evidence = "ultralytics", "stored train_metrics"

    def recognise(self, saved: Opened) -> bool:
        return {"train_metrics", "ema", "model", "epoch"} <= saved.checkpoint.values.keys()

    def describe(self, saved: Opened) -> Facts:
        """`best_fitness` and the settings are about the run."""
        facts, own = super().describe(saved), saved.checkpoint.values["train_metrics"]
        metrics = finite(dict(numbers(own if isinstance(own, dict) else {})))
        epoch = _epoch_of(metrics, saved.checkpoint.values.get("train_results")) if facts.epoch is None else facts.epoch
        return Facts(epoch=epoch, keys=facts.keys, metrics=metrics)

    def spellings(self, metric: str) -> Sequence[str]:
        return [metric, metric.removeprefix("train_metrics.")]

    def logs(self, member: Member) -> Sequence[Entry]:
        return [member.entry.afresh().parent.parent / "results.csv"]

    def moment(self, member: Member, log: Log) -> tuple[str, int] | None:
        epoch = member.save.stored().epoch
        return None if epoch is None else ("epoch" if log.columns else "step", epoch + 1)
