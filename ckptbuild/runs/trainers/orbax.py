"""Orbax's CheckpointManager: a folder named by its step, with the scores that it was given in `metrics/metrics`."""

from collections.abc import Sequence

from ckptbuild.runs.stored import numbers
from ckptbuild.runs.trainers.base import Facts, Opened, Trainer, beside, finite

_METADATA = "_CHECKPOINT_METADATA"


class Orbax(Trainer):
    name, evidence = "Orbax", _METADATA

    def recognise(self, saved: Opened) -> bool:
        return saved.entry.is_folder() and beside(saved.entry, _METADATA) is not None

    def describe(self, saved: Opened) -> Facts:
        facts, file = super().describe(saved), beside(saved.entry, "metrics/metrics")
        given = file.json() if file else {}
        scores = finite(dict(numbers(given, "metrics."))) if isinstance(given, dict) else {}
        return facts._replace(metrics={**facts.metrics, **scores})

    def spellings(self, metric: str) -> Sequence[str]:
        return [f"metrics.{metric}", metric]

    def typed(self, name: str) -> str:
        return name.removeprefix("metrics.")
