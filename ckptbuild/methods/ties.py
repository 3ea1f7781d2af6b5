from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptbuild.methods.task_arithmetic import Thinned

if TYPE_CHECKING:
    from ckptbuild.tensors.merges import Thinning
    from ckptbuild.tensors.tensor import Tensor


class Ties(Thinned):
    """Task arithmetic on the largest elements of each difference, with only the terms that have the sign of the sum."""

    normalizes_by_default = True
    elects = True
    rereads = True

    def thinning(self, name: str, tensors: Sequence[Tensor]) -> Thinning | None:
        from ckptbuild.tensors.merges import Largest

        densities = self.densities(len(tensors) - 1)
        return Largest(tensors, densities) if min(densities) < 1 else None
