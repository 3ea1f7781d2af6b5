"""Where trainers keep a checkpoint's step and scores."""

import math
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from ckptbuild.errors import BadFile
from ckptbuild.runs.member import TRAINER_STATE, Facts
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import pipeline
from ckptbuild.tensors.checkpoint import Checkpoint

_STEPS = (
    *("global_step", "global_steps", "step", "steps", "iteration", "iterations", "iter", "iter_num", "num_updates"),
    *(
        "optimizer_history.-1.num_updates",
        "meta.iter",
        "optimizer/iterations",
        "optimizer/_iterations",
        "optimizer/iter",
    ),
)
_EPOCHS = ("epoch", "extra_state.train_iterator.epoch", "meta.epoch")
_NOT_SCORES = {"loops", "callbacks", "log_history", "stateful_callbacks", "lr_schedulers", "param_groups", "state"}
_MOST_METRICS = 200


def facts(checkpoint: Checkpoint, entry: Entry) -> Facts:
    values = stored_values(checkpoint, entry)
    step, epoch = (
        next((n for p in paths if (n := whole(lookup(values, p))) is not None), None) for paths in (_STEPS, _EPOCHS)
    )
    if "log_history" in values:  # the Trainer's other numbers, such as best_metric, are about the run
        metrics = {name: score for at, name, score in history(values) if at == step}
    else:
        metrics = dict(islice(_numbers(values, "", 3), _MOST_METRICS)) | dict(_monitored(values, entry))
    return Facts(
        format=checkpoint.format,
        written_as=checkpoint.written_as or checkpoint.format,
        suffix=checkpoint.suffix,
        weights=any(item.tensor.dtype.kind not in ("int", "bool") for item in checkpoint.weights().values()),
        trainer="lightning" if "pytorch-lightning_version" in values else "",
        step=step,
        epoch=epoch,
        metrics={name: score for name, score in metrics.items() if math.isfinite(score)},
    )


def stored_values(checkpoint: Checkpoint, entry: Entry) -> Mapping[Any, Any]:
    if not (entry.is_folder() and (entry / TRAINER_STATE).exists()):
        return checkpoint.values
    state = (entry / TRAINER_STATE).json()
    if not isinstance(state, dict):
        raise BadFile(f"{entry / TRAINER_STATE}: not a JSON object; restore it from a copy")
    return state


def history(values: Mapping[Any, Any]) -> Iterator[tuple[int, str, float]]:
    """The step, name and value of each score that the Hugging Face Trainer has logged."""
    rows = values.get("log_history")
    for row in rows if isinstance(rows, list) else ():
        if isinstance(row, dict) and (step := whole(row.get("step"))) is not None:
            yield from ((step, name, score) for name, score in _numbers(row, "", 1) if name not in ("step", "epoch"))


def lookup(value: Any, path: str) -> Any:
    """The value at a dotted path, whose keys may hold dots themselves."""
    if isinstance(value, list):
        value = {str(index): value[index] for index in range(-len(value), len(value))}
    if not isinstance(value, Mapping):
        return None
    if path in value:
        return value[path]
    splits = ((path[:index], path[index + 1 :]) for index, character in enumerate(path) if character == ".")
    return next((lookup(value[head], tail) for head, tail in splits if head in value), None)


def number(value: Any) -> float | None:
    if hasattr(value, "number"):  # a tensor
        value = value.number()
    elif isinstance(value, str):  # safetensors' metadata is all text
        try:
            value = float(value)
        except ValueError:
            return None
    return value if type(value) is float or (type(value) is int and abs(value) < 1 << 63) else None


def whole(value: Any) -> int | None:
    found = number(value)
    return int(found) if found is not None and math.isfinite(found) and found == int(found) else None


def _numbers(values: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    inner = []
    for name, value in values.items():
        if isinstance(value, Mapping):
            if depth > 1 and name not in _NOT_SCORES and len(value) <= _MOST_METRICS:
                inner.append((f"{prefix}{name}.", value))
        elif not str(name).endswith("num_batches_tracked") and (found := number(value)) is not None:
            yield f"{prefix}{name}", found
    for path, value in inner:
        yield from _numbers(value, path, depth - 1)


def _monitored(values: Mapping[Any, Any], entry: Entry) -> Iterator[tuple[str, float]]:
    """Lightning's scores, by file name. Its `current_score` can be another checkpoint's."""
    callbacks = values.get("callbacks")
    for state in callbacks.values() if isinstance(callbacks, dict) else ():
        if (
            isinstance(state, dict)
            and isinstance(state.get("monitor"), str)
            and isinstance(state.get("best_k_models"), dict)
        ):
            folder = str(state.get("dirpath"))
            for path, score in state["best_k_models"].items():
                name = (
                    str(path).removeprefix(folder)
                    if str(path).startswith(folder)
                    else "/" + os.path.basename(str(path))
                )
                if entry.path.endswith(name.replace("\\", "/")) and (found := number(score)) is not None:
                    yield state["monitor"], found


def sample(checkpoint: Checkpoint) -> str:
    """A digest of a few of the weights' values, to rule out that two checkpoints are copies."""
    tensors = [item.tensor for item in checkpoint.weights().values() if item.tensor.count]
    scratch = Scratch()
    picked = tensors[:: -max(1, len(tensors) // 16)]
    return digests.of_bytes(b"".join(tensor.read(0, min(tensor.count, 256), scratch) for tensor in picked))


def weights_digest(checkpoint: Checkpoint) -> str:
    weights = checkpoint.weights().values()
    pipeline.read_through(item.tensor for item in weights)
    return digests.of_value([(item.name, item.tensor.fingerprint()) for item in weights])
