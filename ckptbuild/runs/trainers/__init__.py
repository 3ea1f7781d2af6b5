"""A module for each trainer, which knows its checkpoints by positive evidence and gives their clock and scores."""

from typing import TYPE_CHECKING

from ckptbuild.runs.trainers import (
    accelerate,
    huggingface,
    keras,
    lightning,
    orbax,
    speechbrain,
    tensorflow,
    ultralytics,
)
from ckptbuild.runs.trainers.base import Facts, Opened, Trainer
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint

# In the order in which they are asked. The last takes any checkpoint.
TRAINERS = (
    lightning.Lightning(),
    ultralytics.Ultralytics(),
    huggingface.HuggingFace(),
    accelerate.Diffusers(),
    accelerate.Accelerate(),
    speechbrain.SpeechBrain(),
    orbax.Orbax(),
    tensorflow.Manager(),
    keras.Keras(),
    Trainer(),
)
BY_NAME = {trainer.name: trainer for trainer in TRAINERS}


def describe(checkpoint: Checkpoint, entry: Entry) -> Facts:
    from ckptbuild.runs import likeness

    trainer = next(trainer for trainer in TRAINERS if trainer.recognise(Opened(checkpoint, entry)))
    return trainer.describe(Opened(checkpoint, entry))._replace(
        format=checkpoint.format,
        suffix=checkpoint.suffix,
        weights=any(item.tensor.dtype.kind not in ("int", "bool") for item in checkpoint.weights().values()),
        models=list(checkpoint.once(likeness.models)),
        trainer=trainer.name,
    )


def is_save_folder(folder: Entry) -> bool:
    return any(trainer.is_save_folder(folder.afresh()) for trainer in TRAINERS)
