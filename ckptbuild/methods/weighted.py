from collections.abc import Sequence

from ckptbuild.methods.varying import Weighing


class Weighted(Weighing):
    """Each input has the weight that `weights` gives it, which may be negative."""

    weights_: Sequence[float] = Weighing.fields["weights"]._replace(required=True)  # type: ignore[assignment]

    @property
    def keeps_equal_values(self) -> bool:
        return self.normalizes
