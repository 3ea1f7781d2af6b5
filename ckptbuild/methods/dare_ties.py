from ckptbuild.methods.dare import Dare


class DareTies(Dare):
    """As `dare`, with only the terms that have the sign of the sum."""

    elects = True
