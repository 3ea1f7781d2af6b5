import math
from collections.abc import Sequence

from ckptbuild.errors import Error, TooFew
from ckptbuild.methods.base import Method
from ckptbuild.options import BadOption, option


class Weighted(Method):
    """Each input has the weight that `weights` gives it, which may be negative."""

    weights_: Sequence[float] = option("One weight for each input, oldest first.", required=True)
    normalize: bool = option("False skips the division by the sum of the weights.", True)

    def check(self) -> None:
        if not all(abs(weight) < 1e300 for weight in self.weights_):
            raise BadOption("weights", "a weight is too large")
        if self.normalize and abs(math.fsum(self.weights_)) <= 1e-6 * math.fsum(map(abs, self.weights_)):
            raise BadOption("weights", "they sum to about zero", "to use them as they are, set 'normalize: false'")

    def weights(self, count: int) -> list[float]:
        if len(self.weights_) != count:
            problem = TooFew if count < len(self.weights_) else Error
            raise problem(f"there are {len(self.weights_)} weights for {count} checkpoints", "give one for each")
        return list(map(float, self.weights_))

    def divisor(self, weights: Sequence[float]) -> float:
        return math.fsum(weights) if self.normalize else 1.0

    @property
    def keeps_equal_values(self) -> bool:
        return self.normalize
