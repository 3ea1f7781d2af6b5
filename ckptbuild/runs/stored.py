"""Reads the numbers that a checkpoint stores beside its weights."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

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
