"""Joins LoRA adapters from different runs.

An adapter's update is `scale * B @ A`. The mean of such products is not the product of the means, so the factors are
set side by side instead: the rank is the sum of the ranks, and each B carries its input's weight.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ckptbuild.errors import Error
from ckptbuild.formats.huggingface.side_files import as_file, parsed
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.pieces import Assembled, Piece
from ckptbuild.tensors.sums import Formula, Sum
from ckptbuild.tensors.tensor import Tensor

CONFIG = "adapter_config.json"
FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.*)\.lora_(?:embedding_)?(?P<side>[AB])(\.weight)?")


def join(inputs: Sequence[Checkpoint], average: Checkpoint, formula: Formula) -> Checkpoint:
    """`average` holds the newest's factors, and all else already combined."""
    configs = [parsed(checkpoint.files, CONFIG) for checkpoint in inputs]
    for checkpoint, config in zip(inputs, configs, strict=True):
        if config.get("peft_type") != "LORA" or config.get("use_dora") or config.get("lora_bias"):
            raise Error(
                f"{checkpoint.label}: only plain LoRA adapters from different runs can be joined; merge it first"
            )
        if odd := checkpoint.items.keys() ^ average.items.keys():
            raise Error(f"{checkpoint.label}: '{min(odd)}' is not in every adapter; they must adapt the same modules")

    # The new scale is the largest share, so that equal adapters with equal weights keep their bits.
    shares = [weight / formula.divisor for weight in formula.weights]
    scale = max(abs(share * _scale(config, "")) for share, config in zip(shares, configs, strict=True)) or 1.0
    items, ranks = dict(average.items), {}
    for key, item in average.items.items():
        if factor := FACTOR.fullmatch(key):
            axis, module = "AB".index(factor["side"]), factor["module"]
            parts = []
            for checkpoint, share, config in zip(inputs, shares, configs, strict=True):
                weight = share * _scale(config, module) / scale if axis else 1.0
                single = replace(formula, labels=[checkpoint.label], weights=[weight], divisor=1.0, keeps=False)
                parts.append(Sum(key, [checkpoint.items[key].tensor], single, item.tensor.dtype))
            items[key] = item._replace(tensor=_side_by_side(key, parts, axis, item.tensor.dtype))
            ranks[module] = items[key].tensor.shape[axis]

    def alpha(rank: int) -> float:
        return whole if math.isclose(whole := round(scale * rank), scale * rank, rel_tol=1e-12) else scale * rank

    usual = sum(config["r"] for config in configs)
    unusual = {re.escape(module): rank for module, rank in sorted(ranks.items()) if rank != usual}
    config = configs[-1] | {"r": usual, "lora_alpha": alpha(usual), "use_rslora": False, "rank_pattern": unusual}
    config["alpha_pattern"] = {module: alpha(rank) for module, rank in unusual.items()}
    return replace(average, items=items, files={**average.files, CONFIG: as_file(config)})


def _scale(config: dict[str, Any], module: str) -> float:
    def setting(name: str, patterns: str) -> float:
        matches = (
            value for key, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module)
        )
        return float(next(matches, config[name]))

    rank = setting("r", "rank_pattern")
    return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _side_by_side(name: str, parts: Sequence[Sum], axis: int, dtype: DType) -> Tensor:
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
