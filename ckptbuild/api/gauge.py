"""How far an input lies from its average."""

import math
from collections.abc import Sequence

from ckptbuild import formats
from ckptbuild.errors import Error
from ckptbuild.rules.actions.averaging import Averaging
from ckptbuild.rules.base import Rule
from ckptbuild.rules.options import AverageOptions
from ckptbuild.storage.entries import Entry, is_url
from ckptbuild.tensors.distance import distances, total
from ckptbuild.tensors.tensor import Tensor


class Gauge:
    """Measures checkpoints against an average, over the floating weights that it combined."""

    def __init__(self, rule: Rule, average: Entry, keys: Sequence[str]) -> None:
        self.rule = rule
        self.average = self._weights(average, keys)

    def _weights(self, entry: Entry, keys: Sequence[str]) -> dict[str, Tensor]:
        work = Averaging(AverageOptions(self.rule.options.given, optimizer="keep"), formats.FORMATS[0], [keys])
        combined = work.reads(formats.read(entry), keys, whole=False)
        return {name: tensor for name, tensor in combined.items() if tensor.dtype.floating}

    def distance(self, entry: Entry, keys: Sequence[str]) -> tuple[float | None, str]:
        """The L2 distance as a share of the average's norm, or why there is none."""
        if is_url(entry.path):
            return None, "remote, not fetched"
        try:
            if not formats.identify(entry) and not entry.exists():
                return None, "gone"
            own = self._weights(entry, keys)
            pairs = [(own[name], tensor) for name, tensor in self.average.items() if name in own]
            if not pairs or any(first.shape != second.shape for first, second in pairs):
                return None, "has other names or shapes"
            l2, norm, *_ = total(distances(pairs))
        except Error, OSError:
            return None, "unreadable"
        if not math.isfinite(l2 + norm):
            return None, "not finite"
        return (l2 / norm, "") if norm else (None, "the average is zero")
