"""How the weights of two checkpoints differ."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ckptbuild import formats, progress
from ckptbuild.api.checkpoints import TensorInfo, info_of
from ckptbuild.api.runs import Inspection
from ckptbuild.errors import listing
from ckptbuild.rules.actions.averaging import Averaging
from ckptbuild.rules.options import AverageOptions
from ckptbuild.storage import entries
from ckptbuild.tensors import distance, names
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.distance import Distance

type State = Literal["equal", "different", "reshaped", "only_first", "only_second"]


class Difference(NamedTuple):
    name: str
    state: State  # "equal" is about the values, whatever their types
    first: TensorInfo | None
    second: TensorInfo | None
    differing: int | None = None  # elements
    distance: Distance | None = None  # where both are plain numbers of one shape


class Comparison(NamedTuple):
    first: str
    second: str
    tensors: list[Difference]
    total: Distance


def compare(first: str, second: str, keys: Sequence[str] = ()) -> Comparison:
    """A run stands for its newest checkpoint. Weights are found and matched as an average's inputs are."""
    members = [Inspection(path).newest() for path in (first, second)]
    checkpoints = Averaging(AverageOptions(), formats.FORMATS[0], [keys, keys]).keyed(
        [member.save.open() for member in members]
    )
    ours, theirs = map(_weights, checkpoints)
    shared = [name for name in ours if name in theirs]
    if not shared and (groups := max(map(names.groups, checkpoints), key=len))[1:]:
        progress.notice(f"no name is in both; choose one of the state dicts {listing(groups, 20)} with --key")
    pairs = {name: (ours[name].tensor, theirs[name].tensor) for name in shared}
    measured = dict(zip(pairs, distance.distances(list(pairs.values())), strict=True))
    entries.verify(member.entry for member in members)

    def difference(name: str) -> Difference:
        one, other = (info_of(side[name]) if name in side else None for side in (ours, theirs))
        if one is None or other is None:
            return Difference(name, "only_first" if one else "only_second", one, other)
        if one.shape != other.shape:
            return Difference(name, "reshaped", one, other)
        found = measured[name]
        known = found if distance.measurable(*pairs[name]) else None
        return Difference(name, "different" if found.differing else "equal", one, other, found.differing, known)

    tensors = [difference(name) for name in ours | theirs]
    # A counter's distance would drown that of the weights.
    total = distance.total([t.distance for t in tensors if t.distance and theirs[t.name].tensor.dtype.floating])
    return Comparison(members[0].entry.label, members[1].entry.label, tensors, total)


def _weights(checkpoint: Checkpoint) -> dict[str, Item]:
    items = {name: checkpoint.items[key] for name, key in names.matching_names(checkpoint).items()}
    return {name: item for name, item in items.items() if item.role is Role.WEIGHT}
