"""Keras's `model.fit`. Its file names count epochs from 1, and its CSVLogger and TensorBoard callback from 0."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptbuild import formats
from ckptbuild.runs.member import Member
from ckptbuild.runs.trainers.base import Opened, Trainer

if TYPE_CHECKING:
    from ckptbuild.runs.scores.logs import Log


def _is_csv_logger(columns: Sequence[str]) -> bool:
    """It sorts its columns by code point, and appends the `val_` ones if the first epoch had none."""
    rest = list(columns[1:])
    appended = sorted(rest, key=lambda name: (name.startswith("val_"), name))
    return list(columns[:1]) == ["epoch"] and "loss" in rest and rest in (sorted(rest), appended)


class Keras(Trainer):
    name, evidence, first_epoch = "Keras", "its own file formats", 1

    def recognise(self, saved: Opened) -> bool:
        form = formats.named(saved.checkpoint.format)
        layers = (key.startswith(("layer_with_weights-", "_operations/")) for key in saved.checkpoint.items)
        return form.trainer == self.name or (form.object_graph and any(layers))

    def spellings(self, metric: str) -> Sequence[str]:
        folder = "validation" if metric.startswith("val_") else "train"
        return [metric, f"{folder}/epoch_{metric.removeprefix('val_')}"]

    def typed(self, name: str) -> str:
        return re.sub(r"^train/epoch_", "", re.sub(r"^validation/epoch_", "val_", name))

    def moment(self, member: Member, log: Log) -> tuple[str, int] | None:
        epoch = member.step if member.run.clock == "told" and member.epoch is None else member.number
        if not epoch:
            return None
        if not log.columns:  # TensorBoard's
            return ("step", epoch - 1) if log.name.startswith("epoch_") else None
        # A table of the user's own may have the logger's columns too, but then it starts at 1.
        return ("epoch", epoch - 1) if _is_csv_logger(log.columns) and log.ends["epoch"][0] != 1 else None
