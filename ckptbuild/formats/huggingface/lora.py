"""Joins LoRA adapters from different runs.

An adapter's update is `scale * B @ A`. The mean of such products is not the product of the means, so the factors are
set side by side instead: the rank is the sum of the ranks, and each B carries its input's weight.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ckptbuild.errors import BadFile, Error
from ckptbuild.formats.huggingface.side_files import ADAPTER_CONFIG, as_file, is_adapter, parsed
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.sums import Formula, Sum
from ckptbuild.tensors.tensor import Tensor

FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.*)\.lora_(?:embedding_)?(?P<side>[AB])(\.weight)?")
# The factor that starts at random, as PEFT, diffusers and kohya's scripts name it.
_RANDOM = re.compile(r"lora[._](A|down)\b")

# Kinds of adapter that store no product, so that their tensors can be averaged as any weights are.
_UNFACTORED = ("IA3", "LN_TUNING", "PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "TRAINABLE_TOKENS")
# With these, the update is more than `scale * B @ A`.
_VARIANTS = ("use_dora", "lora_bias", "use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config")
# Others, such as PiSSA, change the base model as they are loaded, by an amount that depends on the rank.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# These say where an update applies, which the tensors' names do not show.
_PLACES = ("alora_invocation_tokens", "layer_replication", "trainable_token_indices")


def is_factored(checkpoint: Checkpoint) -> bool:
    """Whether it is an adapter that cannot be averaged tensor by tensor with one of another run."""
    return is_adapter(checkpoint) and parsed(checkpoint.files, ADAPTER_CONFIG).get("peft_type") not in _UNFACTORED


def refuse_unrelated(terms: Mapping[str, Sequence[Tensor]], labels: Sequence[str]) -> None:
    """Without a config, factors can only be averaged, which is sound only where they grew from one random start."""
    factors = [tensors for name, tensors in terms.items() if _RANDOM.search(name)]
    if not factors:
        return
    from ckptbuild.tensors import distance

    for index, (first, second) in enumerate(pairwise(labels)):
        gap = distance.total(distance.distances([(tensors[index], tensors[index + 1]) for tensors in factors]))
        if gap.l2 > gap.norm:  # independent starts are about 1.4 norms apart
            raise Error(
                f"{first} and {second} hold LoRA factors of different runs, whose mean is not the mean update; "
                "name their PEFT folders to have them joined, or merge each into its base model first"
            )


def join(inputs: Sequence[Checkpoint], average: Checkpoint, formula: Formula) -> Checkpoint:
    """`average` holds the newest's factors, and all else already combined."""
    configs = [parsed(checkpoint.files, ADAPTER_CONFIG) for checkpoint in inputs]
    for checkpoint, config in zip(inputs, configs, strict=True):
        if odd := checkpoint.items.keys() ^ average.items.keys():
            raise Error(f"{checkpoint.label}: '{min(odd)}' is not in every adapter; they must adapt the same modules")
        if key := next((key for key in _PLACES if config.get(key) != configs[-1].get(key)), None):
            raise Error(f"{checkpoint.label}: its '{key}' is not that of {average.label}; leave one of them out")
    scales = [_scales(checkpoint, config) for checkpoint, config in zip(inputs, configs, strict=True)]

    # The new scale is the largest share, so that equal adapters with equal weights keep their bits.
    shares = [
        {module: weight / formula.divisor * scale for module, scale in own.items()}
        for weight, own in zip(formula.weights, scales, strict=True)
    ]
    scale = max((abs(share) for own in shares for share in own.values()), default=0.0) or 1.0
    items, ranks = dict(average.items), {}
    for key, item in average.items.items():
        if factor := FACTOR.fullmatch(key):
            axis, module = "AB".index(factor["side"]), factor["module"]
            parts = []
            for checkpoint, own in zip(inputs, shares, strict=True):
                weight = own[module] / scale if axis else 1.0
                single = replace(formula, labels=[checkpoint.label], weights=[weight], divisor=1.0, keeps=False)
                parts.append(Sum(key, [checkpoint.items[key].tensor], single, item.tensor.dtype))
            items[key] = item._replace(tensor=_side_by_side(key, parts, axis, item.tensor.dtype))
            ranks[module] = items[key].tensor.shape[axis]

    def alpha(rank: int) -> float:
        return whole if math.isclose(whole := round(scale * rank), scale * rank, rel_tol=1e-12) else scale * rank

    usual = max(ranks.values(), key=list(ranks.values()).count, default=1)
    # Without the anchor, a pattern also fits every module whose name ends in this one.
    unusual = {f"^{re.escape(module)}": rank for module, rank in sorted(ranks.items()) if rank != usual}
    config = configs[-1] | {"r": usual, "lora_alpha": alpha(usual), "use_rslora": False, "rank_pattern": unusual}
    config["alpha_pattern"] = {module: alpha(rank) for module, rank in unusual.items()}
    return replace(average, items=items, files={**average.files, ADAPTER_CONFIG: as_file(config)})


def refuse_variants(inputs: Sequence[Checkpoint]) -> None:
    for checkpoint in inputs:
        config = parsed(checkpoint.files, ADAPTER_CONFIG)
        unusual = [key for key in _VARIANTS if config.get(key)]
        unusual += ["peft_type"] * (config.get("peft_type") != "LORA")
        unusual += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
        if unusual:
            fact = f"its '{unusual[0]}' is {config.get(unusual[0])}" if config else f"it has no {ADAPTER_CONFIG}"
            raise Error(
                f"{checkpoint.label}: {fact}, and only plain LoRA adapters from different runs can be joined; "
                "merge each into its base model, and average those"
            )


def _scales(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, float]:
    """What PEFT multiplies each module's product by."""

    def setting(module: str, name: str, patterns: str) -> float:
        fits = (value for key, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module))
        return float(next(fits, config.get(name, 8)))

    scales = {}
    try:
        for factor in filter(None, map(FACTOR.fullmatch, checkpoint.items)):
            module, shape = factor["module"], checkpoint.items[factor.string].tensor.shape
            rank, alpha = setting(module, "r", "rank_pattern"), setting(module, "lora_alpha", "alpha_pattern")
            if rank != shape["AB".index(factor["side"])] or not math.isfinite(alpha):
                raise ValueError(f"rank {rank:g} and alpha {alpha:g}, for '{factor.string}' of shape {list(shape)}")
            scales[module] = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError, re.error) as error:
        raise BadFile(
            f"{checkpoint.label}/{ADAPTER_CONFIG}: it does not describe plain factors ({error}); "
            "restore it from a copy, or merge the adapter into its base model first"
        ) from error
    return scales


def _side_by_side(name: str, parts: Sequence[Sum], axis: int, dtype: DType) -> Tensor:
    from ckptbuild.tensors.pieces import Assembled, Piece

    def along(shape: Sequence[int], size: int) -> tuple[int, ...]:
        return (*shape[:axis], size, *shape[axis + 1 :])

    pieces, rank = [], 0
    for part in parts:
        if along(part.shape, 0) != along(parts[-1].shape, 0):
            raise Error(
                f"{part.formula.labels[0]}: '{name}' is {list(part.shape)}, but {list(parts[-1].shape)} in "
                f"{parts[-1].formula.labels[0]}; the adapters must be for the same base model"
            )
        pieces.append(Piece(along([0] * len(part.shape), rank), part))
        rank += part.shape[axis]
    return Assembled(dtype, along(parts[-1].shape, rank), pieces)
