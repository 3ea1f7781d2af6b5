"""What a method is. Its module is imported by every build, so it imports tensor code only inside `combine`."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ckptbuild.options import Mode, Options, option

if TYPE_CHECKING:
    from ckptbuild.tensors.dtypes import DType
    from ckptbuild.tensors.sums import Formula
    from ckptbuild.tensors.tensor import Tensor


class Method(Options):
    """Its docstring's first line is its entry in the reference. As it stands, it is a weighted mean."""

    ordered: ClassVar[bool] = True  # whether the order of the inputs matters

    def weights(self, count: int) -> list[float]:
        """Each input's, oldest first."""
        return [1.0] * count

    def divisor(self, weights: Sequence[float]) -> float:
        return math.fsum(weights)

    @property
    def keeps_equal_values(self) -> bool:
        """Whether an element that is the same in every input stays so."""
        return True

    def combine(self, name: str, tensors: "Sequence[Tensor]", dtype: "DType", formula: "Formula") -> "Tensor":
        """One tensor of the result. `formula` has the weights and the divisor."""
        from ckptbuild.tensors.sums import Sum

        return Sum(name, tensors, formula, dtype)


class Cumulative(Method):
    """A method whose sum can take in one checkpoint after another."""

    running: bool = option(
        "Include every checkpoint ever seen, also those since deleted. The sum is kept in <output>.state.", False
    )

    def fading(self, count: int) -> float:
        """What the stored sum is multiplied by as this many checkpoints join it."""
        return 1.0

    def terms(self) -> Any:
        """Those of its settings that a stored sum depends on."""
        return None


class Search(Method):
    """A method that picks its inputs by trying them."""

    ordered = False

    evaluate: str = option(
        "A shell command that is given ${checkpoint} and prints a score last.", required=True, script="checkpoint"
    )
    mode: Mode = option("Whether a lower or a higher score is better.", required=True)

    def search(self, count: int, loss: Callable[[list[int]], float], keep: Callable[[list[int]], None]) -> None:
        """Call `keep` with each better choice of inputs, by their indices. `loss` scores the mean of a choice."""
        raise NotImplementedError
