"""How deep in its model a tensor lies, by its name."""

import re
from collections.abc import Iterable

_LAYER = re.compile(r"(.*?(?:^|[./_-]))(\d{1,9})[./]")


def depths(names: Iterable[str]) -> dict[str, float]:
    """From 0 in the first layer to 1 in the last, for the names that have a layer: the first number that ends a part.

    What comes before it names a stack, such as an encoder, and each stack runs from 0 to 1.
    """
    layers = {name: (found[1], int(found[2])) for name in names if (found := _LAYER.match(name))}
    last = dict(sorted(layers.values()))
    return {name: layer / last[stack] for name, (stack, layer) in layers.items() if last[stack]}
