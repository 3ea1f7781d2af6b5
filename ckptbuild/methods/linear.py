from ckptbuild.methods.base import Method


class Linear(Method):
    """Input i has the weight i."""

    def weights(self, count: int) -> list[float]:
        return [float(place) for place in range(1, count + 1)]
