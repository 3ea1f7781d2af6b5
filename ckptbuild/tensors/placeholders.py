"""Refuses a model that was saved without its values."""

from collections.abc import Iterable

from ckptbuild.errors import Error, listing
from ckptbuild.tensors.checkpoint import Item, Role


def refuse(label: str, items: Iterable[Item]) -> None:
    """DeepSpeed ZeRO-3 leaves the shape [0] in place of each parameter but the smallest. Some buffers are empty too."""
    items = list(items)
    if all(item.tensor.count for item in items):
        return
    weights = [item for item in items if item.role is Role.WEIGHT and item.tensor.dtype.floating]
    empty = [item for item in weights if not item.tensor.count]
    placeholders = [item.name for item in empty if item.tensor.shape == (0,)]
    most = len(empty) == len(weights) or 2 * len(placeholders) > len(weights)
    if empty and (most or any(name.endswith(("weight", "kernel")) for name in placeholders)):
        raise Error(
            label,
            f"{len(empty)} of its {len(weights)} weights are empty ({listing(item.name for item in empty)}), as "
            "DeepSpeed ZeRO-3 leaves them",
            "name the global_step folder that holds its shards, or save the model whole",
        )
