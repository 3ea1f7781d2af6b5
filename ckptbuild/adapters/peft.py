"""What a PEFT adapter's config and the names of its tensors say, for the join and the fold alike.

With `target_parameters`, PEFT wraps a module once for each of its adapted parameters, the first innermost
(`experts.base_layer`, then `experts`). Rank and alpha go by the parameter's name, which the tensors' names lack.
A stack of experts has stacked factors, stored as matrices: A is [experts, rank, in] and B is [out, rank, experts].
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptbuild.errors import BadFile
from ckptbuild.formats import configs
from ckptbuild.formats.configs import ADAPTER_CONFIG
from ckptbuild.tensors.checkpoint import Checkpoint

FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.*)\.lora_(?:embedding_)?(?P<side>[AB])(\.weight)?")

# With these, the update is more than `scale * B @ A`.
_VARIANTS = ("use_dora", "lora_bias", "use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config")
# Others, such as PiSSA, change the base model as they are loaded, by an amount that depends on the rank.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# The order in which the experts of transformers' models declare their parameters.
_DECLARED = ("gate_up_proj", "up_proj", "down_proj")
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj")}  # the stored matrices of one parameter in memory
MOST_ORDERS = 720  # of one module's parameters, that are tried


class Setting(NamedTuple):
    rank: int
    scale: float  # what PEFT multiplies the product by


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Whether it is a PEFT folder, or the file of weights from one."""
    factors = (key for key in checkpoint.items if key.startswith("base_model.") and FACTOR.fullmatch(key))
    return configs.is_adapter(checkpoint) or any(factors)


def unusual_keys(config: dict[str, Any]) -> list[str]:
    """The keys that make it other than plain LoRA on an unchanged base."""
    keys = ["peft_type"] * (config.get("peft_type") != "LORA")
    keys += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    return keys + [key for key in _VARIANTS if config.get(key)]


def stated(config: dict[str, Any], key: str) -> str:
    return f"its '{key}' is {config.get(key)}" if config else f"it has no {ADAPTER_CONFIG}"


def depth(key: str) -> int:
    """How many of its module's wrappers lie around this factor's."""
    return len(re.findall(r"\.base_layer(?=(?:\.base_layer)*\.lora_)", key))


def parameters(config: dict[str, Any]) -> set[str]:
    targets = config.get("target_parameters")
    return set(map(str, targets)) if isinstance(targets, list) else set()


def stacks_of(matrix: str) -> list[str]:
    """The parameters that an expert's stored matrix may be part of."""
    return [*(name for name, parts in EXPERT_PARTS.items() if matrix in parts), matrix]


def _names(setting: Any, path: str) -> bool:
    """A text is a regex for a whole path, and a list has ends of paths."""
    if isinstance(setting, str):
        return bool(re.fullmatch(setting, path))
    return any(f".{path}".endswith(f".{end}") for end in setting or ())


def adapts_parameter(config: dict[str, Any], path: str) -> bool:
    return _names(parameters(config), path) and not _names(config.get("exclude_modules"), path.rpartition(".")[0])


def adapts_module(config: dict[str, Any], path: str) -> bool:
    targets, layers = config.get("target_modules") or (), config.get("layers_to_transform")
    if not _names(targets, path) or _names(config.get("exclude_modules"), path):
        return False
    if any(f".{saved}." in f".{path}." for saved in config.get("modules_to_save") or ()):
        return False
    if isinstance(targets, str) or path in targets or layers in (None, []):
        return True
    stacks = config.get("layers_pattern") or r"[^.]+\.[^.]+"
    found = re.search(rf"(?:^|\.)(?:{stacks if isinstance(stacks, str) else '|'.join(stacks)})\.(?P<layer>\d+)\.", path)
    return found is not None and int(found["layer"]) in (layers if isinstance(layers, list) else [layers])


def targets_of(owner: str, keys: Sequence[str], config: dict[str, Any]) -> list[str]:
    """What a module's factors may adapt, as the config's patterns see it: some of its parameters, or itself."""
    named = [target.rpartition(".") for target in parameters(config)]
    own = {f"{owner}.{name}" for module, _, name in named if module and _names([module], owner)}
    if len(own) <= max(map(depth, keys)) and named and not _names(config.get("target_modules"), owner):
        own |= {f"{owner}.{name}" for module, _, name in named if not module}
    return sorted(own) or [owner]


def setting(checkpoint: Checkpoint, config: dict[str, Any], target: str) -> Setting:
    def find(name: str, patterns: str) -> float:
        fits = (value for key, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", target))
        return float(next(fits, config.get(name, 8)))

    try:
        rank, alpha = find("r", "rank_pattern"), find("lora_alpha", "alpha_pattern")
        if rank < 1 or rank != int(rank) or not math.isfinite(alpha):
            raise ValueError(f"rank {rank:g} and alpha {alpha:g}, for '{target}'")
        return Setting(int(rank), alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    except (ValueError, TypeError, AttributeError, ArithmeticError, re.error) as error:
        raise misfit(checkpoint, str(error)) from error


def misfit(checkpoint: Checkpoint, detail: str) -> BadFile:
    return BadFile(
        f"{checkpoint.label}/{ADAPTER_CONFIG}: it does not describe plain factors ({detail})",
        "restore it from a copy, or merge the adapter into its base model first",
    )


def is_declared(targets: Sequence[str]) -> bool:
    names = [target.rpartition(".")[2] for target in targets]
    return names == [name for name in _DECLARED if name in names]
