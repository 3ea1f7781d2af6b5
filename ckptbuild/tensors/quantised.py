"""Finds quantised weights. Codes mean nothing without their own scales, so those of one module are one unit."""

import re
from collections.abc import Sequence

from ckptbuild.tensors import names
from ckptbuild.tensors.checkpoint import Checkpoint, Item

# A weight's own name, after which come its parts: `weight_scale`, `weight.absmax`, `weight_quantizer._amax`.
_LEAF = re.compile(r"(?<![^./])((weight|kernel|_packed_params)([._/].*)?|[^./]*)$")
# Integers under these names are weights, not counters or indices, whatever their width and their siblings.
_WEIGHT = re.compile(r"q?weight|kernel|qzeros|weight_packed|\w+_blocks|_packed_params.*")


def marked(checkpoint: Checkpoint, *, declared: bool) -> Checkpoint:
    """Give each part of a quantised or sparse weight its `unit`. `declared` is whether a config says it has some."""
    if not (units := checkpoint.once(_units, declared)):
        return checkpoint
    return checkpoint.with_items({key: i._replace(unit=units.get(key, "")) for key, i in checkpoint.items.items()})


def _units(checkpoint: Checkpoint, declared: bool) -> dict[str, str]:
    weights = checkpoint.weights()
    every = " ".join([item.name for item in weights.values()])
    hinted = "quant_state" in every or (declared and "_scale" in every)
    if not hinted and all(item.tensor.dtype.kind == "float" and not item.packed for item in weights.values()):
        return {}
    modules: dict[str, dict[str, Item]] = {}
    for key, item in weights.items():
        if not item.name.endswith("bias"):  # which is added after the codes are scaled
            modules.setdefault(f"{item.group}:{_LEAF.sub('', item.name, count=1)}", {})[key] = item
    units: dict[str, str] = {}
    for module, parts in modules.items():
        if _is_quantised(list(parts.values()), declared=declared):
            units |= dict.fromkeys(parts, module)
        else:
            units |= {key: re.sub(r"(\.\d+)+$", "", names.full_name(i)) for key, i in parts.items() if i.packed}
    return units


def _is_quantised(parts: Sequence[Item], *, declared: bool) -> bool:
    if len(parts) == 1 and parts[0].tensor.dtype.floating:
        return False
    leaves = [item.name[len(_LEAF.sub("", item.name, count=1)) :] for item in parts]
    # Codes may be stored as floats: bitsandbytes packs them into any type, and compressed-tensors may not pack them.
    if "weight" in leaves and any("quant_state" in leaf or (declared and "_scale" in leaf) for leaf in leaves):
        return True
    floats = {leaf: item.tensor.shape for leaf, item in zip(leaves, parts, strict=True) if item.tensor.dtype.floating}
    scaled = bool(floats) if declared else any("scale" in leaf for leaf in floats)
    for leaf, (tensor, *_) in zip(leaves, parts, strict=True):
        dtype = tensor.dtype
        if dtype.kind == "quantised" or (dtype.kind == "int" and _WEIGHT.fullmatch(leaf)):
            return True
        mask = "mask" in leaf or tensor.shape in floats.values()
        if dtype.kind == "int" and dtype.size < 8 and tensor.count > 1 and not mask:
            # Bytes in a matrix are codes. Wider integers may be indices, and bytes in a row an RNG's state.
            evidence = (dtype.size == 1, len(tensor.shape) > 1, scaled)
            if sum(evidence) > 1 and "index" not in leaf and not leaf.endswith("_ids"):
                return True
    return False
