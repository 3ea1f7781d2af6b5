from ckptbuild.methods.base import Cumulative


class Mean(Cumulative):
    """Every input has the weight 1."""

    @property
    def ordered(self) -> bool:
        return False
