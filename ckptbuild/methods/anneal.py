import math
from itertools import pairwise
from typing import Literal

from ckptbuild.methods.base import Method
from ckptbuild.options import option


class Anneal(Method):
    """Input i of N has the weight `f((i-1)/N) - f(i/N)`, which imitates a learning-rate decay f."""

    curve: Literal["sqrt", "cosine"] = option("The learning-rate decay to imitate: 1-sqrt(t), or a cosine.", "sqrt")

    def weights(self, count: int) -> list[float]:
        return [before - after for before, after in pairwise(self._rate(place / count) for place in range(count + 1))]

    def _rate(self, time: float) -> float:
        return 1.0 - math.sqrt(time) if self.curve == "sqrt" else 0.5 * (1.0 + math.cos(math.pi * time))
