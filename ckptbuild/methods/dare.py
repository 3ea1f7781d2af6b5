from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptbuild.methods.task_arithmetic import Thinned
from ckptbuild.options import option

if TYPE_CHECKING:
    from ckptbuild.tensors.merges import Thinning
    from ckptbuild.tensors.tensor import Tensor


class Dare(Thinned):
    """Task arithmetic in which each element of a difference is kept with the chance `density`, and divided by it."""

    seed: int = option("Another seed keeps other elements.", 0)

    def thinning(self, name: str, tensors: Sequence[Tensor]) -> Thinning:
        from ckptbuild.tensors.merges import Drawn

        return Drawn(name, self.densities(len(tensors) - 1), self.seed)
