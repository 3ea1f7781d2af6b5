"""Which leaves of a tree are weights, and which are Optax's state."""

import re
from collections.abc import Mapping
from typing import Protocol

from ckptbuild.formats.orbax.arrays import Path
from ckptbuild.tensors.checkpoint import Role
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.tensor import Shape

# The fields of Optax's named tuples.
_SLOTS = {"mu", "nu", "nu_max", "trace", "sum_of_squares", "e_g", "e_x", "v_row", "v_col", "v", "ema", "m", "n", "t"}
_UNCOUNTED = ({"count"}, {"trace"}, {"nu"}, {"mu", "nu"}, {"sum_of_squares"}, {"e_g", "e_x"})
_WRAPPED = {"inner_state", "inner_states", "inner_opt_state"}
_COLLECTION = re.compile("params|batch_stats")
_RANDOM = re.compile("rng|key|seed")
KERAS_METRICS = "metrics_variables"  # running totals and counts, which are not scores
_KERAS = {
    "trainable_variables": Role.WEIGHT,
    "non_trainable_variables": Role.WEIGHT,
    "optimizer_variables": Role.OPTIMIZER,
    KERAS_METRICS: Role.OTHER,
}


class TreeLeaf(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def plain(self) -> bool:
        """Whether it was saved as a number, and not as an array."""


def roles(leaves: Mapping[Path, TreeLeaf]) -> dict[Path, Role]:
    fields: dict[Path, set[str]] = {}
    for path in leaves:
        for depth, key in enumerate(path):
            fields.setdefault(path[:depth], set()).add(key)
    optimizers = {node for node, keys in fields.items() if _is_optimizer(node, keys)}
    slots = {path for path in leaves if any(path[:depth] in optimizers for depth in range(len(path)))}
    has_collections = any(_COLLECTION.search(key) for path in leaves.keys() - slots for key in path)
    learnt = {  # the paths of the scalars inside a collection
        path[depth + 1 :]
        for path in leaves.keys() - slots
        for depth, key in enumerate(path[:-1])
        if not leaves[path].shape and _COLLECTION.search(key)
    }

    def role(path: Path, array: TreeLeaf) -> Role:
        name = ".".join(path)
        keras = next((_KERAS[key] for key in path if key in _KERAS), None)
        if keras is Role.OPTIMIZER or (not keras and path in slots):
            return Role.OPTIMIZER
        if array.dtype.name == "uint32" and _RANDOM.search(name):
            return Role.OTHER
        if keras:
            return keras
        if array.dtype.floating and not array.plain and any(path[depth:] in learnt for depth in range(1, len(path))):
            return Role.WEIGHT  # in a copy of the parameters, such as `ema` or `target`
        # A lone number outside the parameters is a step or a score. In a tree of bare parameters it may be learnt.
        loose = not array.shape and not _COLLECTION.search(name)
        return Role.OTHER if loose and (has_collections or array.plain or not array.dtype.floating) else Role.WEIGHT

    return {path: role(path, array) for path, array in leaves.items()}


def _is_optimizer(node: Path, keys: set[str]) -> bool:
    """Orbax keeps no class names, so a state is known by its fields, or as the field that Flax keeps any state in."""
    place = node[-1] if node else ""
    counted = "count" in keys and len(keys) > 1 and keys - {"count"} <= _SLOTS
    return counted or (place.isdigit() and keys in _UNCOUNTED) or bool(keys & _WRAPPED) or place == "opt_state"
