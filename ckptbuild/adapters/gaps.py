"""Finds the weights of a base that an adapter's config adapts, and for which it has no factors.

PEFT warns of those, and loads the model with a part of its training lost. It matches the config against the modules in
memory, which may be fewer than a base stores: a head for another task, a tower that was not loaded.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckptbuild.adapters import peft
from ckptbuild.adapters.spellings import InMemory

_LAYER = re.compile(r"(.*?\.|)(\d+)\.")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")
_WEIGHT = re.compile(r"\.(in_proj_)?weight$")


class Gaps(NamedTuple):
    certain: list[str]
    possible: list[str]  # which the model may have lacked as it was trained


def find(config: dict[str, Any], bare: Collection[str], adapted: Mapping[str, str], layers: int) -> Gaps:
    """`bare` are the base's matrices with no update. `adapted` has the base's name for each adapted one in memory."""
    spell, gaps = InMemory(adapted), Gaps([], [])
    stacks = {found[1] for place in adapted.values() if (found := _LAYER.match(place))}
    kinds = {_kind(name) for name in adapted}
    for place in bare:
        name, layer, expert = spell(place), _LAYER.match(place), _EXPERT.fullmatch(spell(place))
        stacked = [f"{expert[1]}.{own}" for own in peft.stacks_of(expert[2])] if expert else []
        if any(peft.adapts_parameter(config, own) for own in (name, *stacked)):
            in_memory = True
        elif _WEIGHT.search(name) and peft.adapts_module(config, _WEIGHT.sub("", name)):
            in_memory = not expert or any(map(_EXPERT.fullmatch, adapted))  # or else the experts were one module
        else:
            continue
        if layer and layer[1] in stacks:  # layers past the config's count predict further tokens, and are not loaded
            in_memory &= not layers or int(layer[2]) < layers
        else:
            in_memory &= _kind(name) not in kinds
        (gaps.certain if in_memory else gaps.possible).append(place)
    return gaps


def _kind(name: str) -> str:
    """The last part of its module's path, or its own name in a stack of experts."""
    expert = _EXPERT.fullmatch(name)
    return peft.stacks_of(expert[2])[0] if expert else _WEIGHT.sub("", name).rpartition(".")[2]
