import math
from collections.abc import Callable

from ckptbuild.errors import Error
from ckptbuild.methods.base import Search


class Greedy(Search):
    """Each candidate, best first, joins the mean if the mean then scores better."""

    def search(self, count: int, loss: Callable[[list[int]], float], keep: Callable[[list[int]], None]) -> None:
        alone = [loss([index]) for index in range(count)]
        first, *rest = sorted(range(count), key=lambda index: (alone[index], -index))
        if math.isinf(best := alone[first]):
            raise Error("'evaluate' gave no finite score for any checkpoint", "run it by hand to see why")
        keep(soup := [first])
        for index in (index for index in rest if math.isfinite(alone[index])):
            if (tried := loss(trial := sorted([*soup, index]))) < best:
                keep(soup := trial)
                best = tried
