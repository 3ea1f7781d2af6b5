"""Joins LoRA adapters from different runs.

An adapter's update is `scale * B @ A`. The mean of such products is not the product of the means, so the factors are
set side by side instead: the rank is the sum of the ranks, and each B carries its input's weight.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

from ckptbuild.adapters import peft
from ckptbuild.errors import Error, listing
from ckptbuild.formats.configs import ADAPTER_CONFIG, as_file, is_adapter, parsed
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.sums import Formula, Sum
from ckptbuild.tensors.tensor import Shape, Tensor
from ckptbuild.tensors.views import View, row_major

# Kinds of adapter that store no product, so that their tensors can be averaged as any weights are.
_UNFACTORED = ("IA3", "LN_TUNING", "PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "TRAINABLE_TOKENS")
# These say where an update applies, which the tensors' names do not show.
_PLACES = ("alora_invocation_tokens", "layer_replication", "trainable_token_indices")


def is_factored(checkpoint: Checkpoint) -> bool:
    """Whether it is an adapter that cannot be averaged tensor by tensor with one of another run."""
    return is_adapter(checkpoint) and parsed(checkpoint.files, ADAPTER_CONFIG).get("peft_type") not in _UNFACTORED


def join(inputs: Sequence[Checkpoint], average: Checkpoint, formula: Formula) -> Checkpoint:
    """`average` holds the newest's factors, and all else already combined."""
    configs = [parsed(checkpoint.files, ADAPTER_CONFIG) for checkpoint in inputs]
    for checkpoint, config in zip(inputs, configs, strict=True):
        if odd := checkpoint.items.keys() ^ average.items.keys():
            raise Error(checkpoint.label, f"'{min(odd)}' is not in every adapter", "they must adapt the same modules")
        if peft.parameters(config) != peft.parameters(configs[-1]):
            fact = f"its 'target_parameters' are not those of {average.label}"
            raise Error(checkpoint.label, fact, "leave one of them out")
        if key := next((key for key in _PLACES if config.get(key) != configs[-1].get(key)), None):
            raise Error(checkpoint.label, f"its '{key}' is not that of {average.label}", "leave one of them out")
    owners: dict[str, list[str]] = {}
    for factor in filter(None, map(peft.FACTOR.fullmatch, average.items)):
        owners.setdefault(factor["module"].replace(".base_layer", ""), []).append(factor.string)
    try:
        targets = {owner: peft.targets_of(owner, keys, configs[-1]) for owner, keys in owners.items()}
    except (TypeError, re.error) as error:
        raise peft.misfit(inputs[-1], str(error)) from error
    settings = [
        {name: peft.setting(checkpoint, config, name) for own in targets.values() for name in own}
        for checkpoint, config in zip(inputs, configs, strict=True)
    ]
    ranks = {name: sum(own[name].rank for own in settings) for name in settings[-1]}
    shares = {
        name: [
            weight / formula.divisor * own[name].scale for weight, own in zip(formula.weights, settings, strict=True)
        ]
        for name in ranks
    }
    # The new scale is the largest share, so that equal adapters with equal weights keep their bits. A parameter has
    # its own, so that adapters with one config can be joined without knowing which wrapper is whose.
    modules = [name for name in ranks if name in owners]
    common = _largest([share for name in modules for share in shares[name]])
    scales = {name: common if name in owners else _largest(shares[name]) for name in ranks}
    weights = {name: tuple(share / scales[name] for share in own) for name, own in shares.items()}

    items = dict(average.items)
    for owner, keys in owners.items():
        found = _identify(inputs, keys, targets[owner], settings, weights, stacked=owner not in targets[owner])
        for key, (experts, name) in found.items():
            axis, dtype, parts = _axis(key), items[key].tensor.dtype, []
            for checkpoint, weight in zip(inputs, weights[name], strict=True):
                single = replace(
                    formula, labels=[checkpoint.label], weights=[weight if axis else 1.0], divisor=1.0, keeps=False
                )
                parts.append(Sum(key, [checkpoint.items[key].tensor], single, dtype))
            items[key] = items[key]._replace(tensor=_side_by_side(key, parts, axis, experts))

    def alpha(product: float) -> float:
        return whole if math.isclose(whole := round(product), product, rel_tol=1e-12) else product

    usual = max(plain := [ranks[name] for name in modules], key=plain.count, default=1)
    # Without the anchor, a pattern also fits every module whose name ends in this one.
    unusual = {f"^{re.escape(name)}": name for name in sorted(ranks) if ranks[name] != usual or name not in owners}
    config = configs[-1] | {"r": usual, "lora_alpha": alpha(common * usual), "use_rslora": False}
    config["rank_pattern"] = {pattern: ranks[name] for pattern, name in unusual.items()}
    config["alpha_pattern"] = {pattern: alpha(scales[name] * ranks[name]) for pattern, name in unusual.items()}
    return replace(average, items=items, files={**average.files, ADAPTER_CONFIG: as_file(config)})


def _largest(shares: Sequence[float]) -> float:
    return max(map(abs, shares), default=0.0) or 1.0


def _axis(key: str) -> int:
    """Where a factor has its rank."""
    return int(key.removesuffix(".weight").endswith("B"))


def refuse_variants(inputs: Sequence[Checkpoint]) -> None:
    for checkpoint in inputs:
        config = parsed(checkpoint.files, ADAPTER_CONFIG)
        for key in peft.unusual_keys(config):
            raise Error(
                checkpoint.label,
                f"{peft.stated(config, key)}, and only plain LoRA adapters from different runs can be joined",
                "merge each into its base model with 'base', and average those",
            )


def _identify(
    inputs: Sequence[Checkpoint],
    keys: Sequence[str],
    targets: Sequence[str],
    settings: Sequence[dict[str, peft.Setting]],
    weights: dict[str, tuple[float, ...]],
    *,
    stacked: bool,
) -> dict[str, tuple[int, str]]:
    """For each factor of one module, its number of experts and its target. Orders that fit must give one result."""
    wrappers = 1 + max(map(peft.depth, keys))
    orders = list(permutations(targets, wrappers)) if math.perm(len(targets), wrappers) <= peft.MOST_ORDERS else []
    counts = {order: set[float]() for order in orders}  # of experts; a module's parameters all have as many
    for checkpoint, own in zip(inputs, settings, strict=True):
        sizes = {key: (*checkpoint.items[key].tensor.shape, 0, 0)[_axis(key)] for key in keys}
        counts = {o: seen | {sizes[key] / own[o[peft.depth(key)]].rank for key in keys} for o, seen in counts.items()}
        counts = {o: seen for o, seen in counts.items() if seen == {max(1, int(max(seen))) if stacked else 1}}
        if not counts:
            shape = list(checkpoint.items[keys[0]].tensor.shape)
            raise peft.misfit(checkpoint, f"rank {own[targets[0]].rank}, for '{keys[0]}' of shape {shape}")
    fitting = {order: int(min(seen)) for order, seen in counts.items()}
    declared = {order: experts for order, experts in fitting.items() if peft.is_declared(order[::-1])}
    for choice in (fitting, declared):
        if len({(experts, *(weights[target] for target in order)) for order, experts in choice.items()}) == 1:
            order, experts = min(choice.items())
            return {key: (experts, order[peft.depth(key)]) for key in keys}
    raise Error(
        inputs[-1].label,
        f"nothing says which of {listing(targets)} '{keys[0]}' adapts, and the adapters scale them differently",
        "merge each into its base model, and average those",
    )


def _side_by_side(name: str, parts: Sequence[Sum], axis: int, experts: int) -> Tensor:
    from ckptbuild.tensors.pieces import Assembled, Piece

    def along(shape: Shape, size: int) -> Shape:
        return (*shape[:axis], size, *shape[axis + 1 :])

    last = parts[-1]
    for part in parts:
        if along(part.shape, 0) != along(last.shape, 0):
            raise Error(
                part.formula.labels[0],
                f"'{name}' is {list(part.shape)}, but {list(last.shape)} in {last.formula.labels[0]}",
                "the adapters must be for the same base model",
            )
    # Seen as one row for each expert's A, or for each of B's outputs, the parts follow each other in every row.
    rows = last.shape[0] if axis else experts
    pieces, width = [], 0
    for part in parts:
        pieces.append(Piece((0, width), _reshaped(part, (rows, part.count // rows))))
        width += part.count // rows
    shape = along(last.shape, sum(part.shape[axis] for part in parts))
    return _reshaped(Assembled(last.dtype, (rows, width), pieces), shape)


def _reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    return View(tensor, shape, 0, row_major(shape))
