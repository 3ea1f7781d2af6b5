"""What a method is. Its module is imported by every build, so it imports tensor code only inside `combine`."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ckptbuild.options import Mode, Options, option

if TYPE_CHECKING:
    from ckptbuild.tensors.dtypes import DType
    from ckptbuild.tensors.sums import Formula
    from ckptbuild.tensors.tensor import Tensor


class Method(Options):
    """Its docstring's first line is its entry in the reference. As it stands, it is a weighted mean."""

    needs_base: ClassVar[bool] = False  # then the base's tensor comes first among those that it combines
    compares_updates: ClassVar[bool] = False  # then the base, which has none, cannot be an input too
    rereads: ClassVar[bool] = False  # whether it passes over a whole tensor before it gives a part of the result
    is_weighted_sum: ClassVar[bool] = True  # of the inputs, with the weights below

    @property
    def ordered(self) -> bool:
        """Whether the order of the inputs matters."""
        return True

    @property
    def patterns(self) -> Sequence[str]:
        """For the tensors that have numbers of their own."""
        return ()

    @property
    def by_layer(self) -> bool:
        return False

    def at(self, names: Sequence[str], depth: float) -> Self:
        """The method for the tensor with these names, at a depth from 0 in the first layer to 1 in the last."""
        return self

    def check_numbers(self) -> None:
        """Raise `BadOption` if what `at` returned makes no sense."""

    def shares(self, count: int) -> list[float]:
        """Each input's part in the result, for the record."""
        weights = self.weights(count)
        divisor = self.divisor(weights)
        return [weight / divisor for weight in weights]

    def weights(self, count: int) -> list[float]:
        """Each input's, oldest first."""
        return [1.0] * count

    def divisor(self, weights: Sequence[float]) -> float:
        return math.fsum(weights)

    @property
    def keeps_equal_values(self) -> bool:
        """Whether an element that is the same in every input stays so."""
        return True

    def combine(self, name: str, tensors: Sequence[Tensor], dtype: DType, formula: Formula) -> Tensor:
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

    evaluate: str = option(
        "A shell command that is given ${checkpoint} and prints a score last.", required=True, script="checkpoint"
    )
    mode: Mode = option("Whether a lower or a higher score is better.", required=True)

    @property
    def ordered(self) -> bool:
        return False

    def search(self, count: int, loss: Callable[[list[int]], float], keep: Callable[[list[int]], None]) -> None:
        """Call `keep` with each better choice of inputs, by their indices. `loss` scores the mean of a choice."""
        raise NotImplementedError
