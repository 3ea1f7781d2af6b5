"""PEFT adapters: joined with each other, or folded into their base. Importing this loads no tensor code."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint
    from ckptbuild.tensors.dtypes import DType


def is_adapter(checkpoint: "Checkpoint") -> bool:
    """Whether it is a PEFT folder, or the file of weights from one."""
    from ckptbuild.adapters.peft import FACTOR
    from ckptbuild.formats import configs

    factors = (key for key in checkpoint.items if key.startswith("base_model.") and FACTOR.fullmatch(key))
    return configs.is_adapter(checkpoint) or any(factors)


def folded(
    base: "Checkpoint",
    adapter: "Checkpoint",
    dtype: "DType | None" = None,
    *,
    rename: Mapping[str, str] | None = None,
    allow_nonfinite: bool = False,
) -> "Checkpoint":
    """The base plus the adapter's update, read lazily. Changed weights have `dtype`, or else the base's type."""
    from ckptbuild.adapters.fold import Fold
    from ckptbuild.adapters.placement import Placement

    return Fold(Placement(base, adapter, rename or {}), allow_nonfinite).result(dtype)
