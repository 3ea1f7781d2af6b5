"""Orbax's CheckpointManager: a folder named by its step, with the scores that it was given in `metrics/metrics`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptbuild.runs.trainers.base import Facts, Trainer, beside, finite
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint

_METADATA = "_CHECKPOINT_METADATA"


class Orbax(Trainer):
    name, evidence = "Orbax", _METADATA

    def recognise(self, checkpoint: "Checkpoint", entry: Entry) -> bool:
        return entry.is_folder() and beside(entry, _METADATA) is not None

    def describe(self, checkpoint: "Checkpoint", entry: Entry) -> Facts:
        from ckptbuild.runs.stored import numbers

        facts, file = super().describe(checkpoint, entry), beside(entry, "metrics/metrics")
        given = file.json() if file else {}
        scores = finite(dict(numbers(given, "metrics."))) if isinstance(given, dict) else {}
        return facts._replace(metrics={**facts.metrics, **scores})

    def spellings(self, metric: str) -> Sequence[str]:
        return [f"metrics.{metric}", metric]

    def typed(self, name: str) -> str:
        return name.removeprefix("metrics.")
