"""Reads the numbers that a checkpoint stores beside its weights, and tells copies apart."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ckptbuild.storage import digests
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import names, pipeline
from ckptbuild.tensors.checkpoint import Checkpoint

_NOT_SCORES = {"loops", "callbacks", "log_history", "stateful_callbacks", "lr_schedulers", "param_groups", "state"}
_LARGEST_MAPPING = 200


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


def numbers(values: Mapping[Any, Any], prefix: str = "", depth: int = 3) -> Iterator[tuple[str, float]]:
    inner = []
    for name, value in values.items():
        if isinstance(value, Mapping):
            if depth > 1 and name not in _NOT_SCORES and len(value) <= _LARGEST_MAPPING:
                inner.append((f"{prefix}{name}.", value))
        elif not str(name).endswith("num_batches_tracked") and (found := number(value)) is not None:
            yield f"{prefix}{name}", found
    for path, value in inner:
        yield from numbers(value, path, depth - 1)


def models(checkpoint: Checkpoint) -> list[str]:
    weights = names.unwrapped(checkpoint.weights()).values()
    shapes = (
        [(i.name, i.tensor.shape) for i in weights if i.group == group] for group in names.model_groups(checkpoint)
    )
    return [digests.of_value(sorted(own)) for own in shapes]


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
