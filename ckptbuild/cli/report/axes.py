"""Where a chart draws a value, and which values it labels."""

import math
from collections.abc import Callable, Sequence

PLOT = 190  # the height of a chart's scores


def score_axis(low: float, high: float, steep: float = 30) -> tuple[Callable[[float], float], list[float]]:
    """Where a score is drawn, and the scores to label. Past a ratio of `steep` the scale is logarithmic."""
    if not 0 < steep * low < high:
        return scale([low, high], PLOT - 14, 14), ticks(low, high, 5)
    # A loss's first values would flatten the rest.
    first, last = math.log10(low), math.log10(high)
    linear = scale([first, last], PLOT - 14, 14)
    factors = (1, 3) if high > 30 * low else (1, 2, 3, 5)
    rounds = (factor * 10.0**power for power in range(math.floor(first), math.floor(last) + 1) for factor in factors)
    marks = [tick for tick in rounds if low <= tick <= high]
    return lambda score: linear(math.log10(score)), marks[:: math.ceil(len(marks) / 6)]


def scale(values: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    low, span = min(values) / 2, max(values) / 2 - min(values) / 2  # halved, so that no span overflows
    return lambda value: start + (end - start) * ((value / 2 - low) / span if span else 0.5)


def ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers within a range."""
    least = high / most - low / most
    if least <= max(abs(high) * 1e-7, 1e-300):
        return [low]
    power = 10.0 ** math.floor(math.log10(least))
    stride = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    return [stride * count for count in range(math.ceil(low / stride), math.floor(high / stride) + 1)]
