from typing import Any

from ckptbuild.methods.base import Cumulative
from ckptbuild.options import option


class Ema(Cumulative):
    """Input i of N has the weight `decay^(N-i)`."""

    decay: float = option("The weight of each checkpoint relative to the next.", 0.99, exclusiveMinimum=0, maximum=1)
    debias: bool = option("False gives the classic recurrence, in which the oldest keeps decay^(N-1).", True)

    def weights(self, count: int) -> list[float]:
        decay = float(self.decay)
        share = 1.0 if self.debias else 1.0 - decay
        return [decay ** (count - place) * (share if place > 1 else 1.0) for place in range(1, count + 1)]

    def fading(self, count: int) -> float:
        return self.decay**count

    def terms(self) -> Any:
        return [self.decay, self.debias]
