"""The weight of each input, oldest first, under each method."""

import math
from collections.abc import Mapping
from typing import Any

from ckptbuild.errors import Error, TooFew

DECAY = 0.99


def weights(options: Mapping[str, Any], count: int) -> list[float]:
    places = range(1, count + 1)
    match options.get("method", "mean"):
        case "ema":
            decay = float(options.get("decay", DECAY))
            share = 1.0 if options.get("debias", True) else 1.0 - decay
            return [decay ** (count - place) * (share if place > 1 else 1.0) for place in places]
        case "linear":
            return [float(place) for place in places]
        case "anneal":
            rates = [_rate(options.get("curve", "sqrt"), place / count) for place in range(count + 1)]
            return [rates[place - 1] - rates[place] for place in places]
        case "weighted":
            given = [float(weight) for weight in options["weights"]]
            if len(given) != count:
                problem = TooFew if count < len(given) else Error
                raise problem(f"there are {len(given)} weights for {count} checkpoints; give one for each")
            return given
    return [1.0] * count


def divisor(options: Mapping[str, Any], given: list[float]) -> float:
    return math.fsum(given) if options.get("normalize", True) else 1.0


def _rate(curve: str, time: float) -> float:
    return 1.0 - math.sqrt(time) if curve == "sqrt" else 0.5 * (1.0 + math.cos(math.pi * time))
