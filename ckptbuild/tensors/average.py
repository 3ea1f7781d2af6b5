"""Combines checkpoints into a drop-in for the newest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckptbuild import progress
from ckptbuild.errors import Error, listing
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import names, nans
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.sums import Combine, Formula, Sums, carry
from ckptbuild.tensors.tensor import Tensor


@dataclass(frozen=True)
class Policy:
    """Which tensors are combined."""

    optimizer: str = "keep"
    copy: Sequence[str] = ()
    dtype: DType | None = None
    keyed: bool = False  # whether the user named the weights

    def combined(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        """The keys of what an average needs from every input, by the names that match them."""
        return checkpoint.once(_combined, self.optimizer == "average", *self.copy)

    def carried(self, newest: Checkpoint) -> Checkpoint:
        return newest.without_optimizer() if self.optimizer == "drop" else newest


def _combined(checkpoint: Checkpoint, with_optimizer: bool, *copy: str) -> Mapping[str, str]:
    items, keys = checkpoint.items, names.matching_names(checkpoint)
    chosen = {name: key for name, key in keys.items() if _combines(items[key], with_optimizer)}
    if not copy:
        return keys if len(chosen) == len(keys) else chosen
    named = [items[key] for name, key in chosen.items() if names.matches(copy, *_spellings(name, key, items[key]))]
    units = {item.unit for item in named if item.unit}
    copied = {item.tensor for item in (*named, *(item for item in items.values() if item.unit in units))}
    return {name: key for name, key in chosen.items() if items[key].tensor not in copied}  # with their ties


def _combines(item: Item, with_optimizer: bool) -> bool:
    if nans.is_checked(item):
        return True
    if item.role is Role.WEIGHT:
        return item.packed or bool(item.unit)
    # An optimizer's scalars are step counts and rates, even where they are stored as floats.
    return item.role is Role.OPTIMIZER and with_optimizer and item.tensor.dtype.floating and item.tensor.shape != ()


def spellings(checkpoint: Checkpoint) -> list[str]:
    """All the names that the patterns of `copy` are tried on."""
    keys = names.matching_names(checkpoint)
    return [word for name, key in keys.items() for word in _spellings(name, key, checkpoint.items[key])]


def _spellings(name: str, key: str, item: Item) -> tuple[str, ...]:
    return name, item.name, key, item.alias


def terms(inputs: Sequence[Checkpoint], policy: Policy) -> dict[str, list[Tensor]]:
    """For each combined tensor, by its matching name, its counterpart in every input."""
    newest = inputs[-1]
    wanted = policy.combined(newest)
    models = [newest.items[key].tensor for key in wanted.values()]
    columns = []
    for checkpoint in inputs[:-1]:
        offered, items = policy.combined(checkpoint), checkpoint.items
        if offered is not wanted and offered.keys() != wanted.keys():
            offered = _across_ties(checkpoint, offered, newest, wanted)
            if offered.keys() != wanted.keys():
                _refuse_names(checkpoint, offered, newest, wanted)
        columns.append([items[offered[name]].tensor for name in wanted])
        for name, tensor, model in zip(wanted, columns[-1], models, strict=True):
            if tensor.shape != model.shape or tensor.dtype.kind != model.dtype.kind:
                ours, theirs = (t.dtype.name if tensor.shape == model.shape else list(t.shape) for t in (tensor, model))
                raise Error(
                    checkpoint.label,
                    f"'{name}' is {ours}, but {theirs} in {newest.label}",
                    "list it under 'copy' to take the newest",
                )
    return dict(zip(wanted, map(list, zip(*columns, models, strict=True)), strict=True))


def unsummed(newest: Checkpoint, policy: Policy) -> list[str]:
    """The matching names of the tensors that must be equal in every input."""
    return [name for name, key in policy.combined(newest).items() if not newest.items[key].summable]


def _across_ties(
    older: Checkpoint, offered: Mapping[str, str], newest: Checkpoint, wanted: Mapping[str, str]
) -> dict[str, str]:
    """PyTorch files give a tied weight under each of its names, and safetensors files under one."""
    shared = {newest.items[key].tensor: offered[name] for name, key in wanted.items() if name in offered}
    covered = {older.items[key].tensor for key in shared.values()}
    implied = {name: shared[tensor] for name, key in wanted.items() if (tensor := newest.items[key].tensor) in shared}
    return implied | {n: key for n, key in offered.items() if n in wanted or older.items[key].tensor not in covered}


def _refuse_names(older: Checkpoint, offered: Mapping[str, str], newest: Checkpoint, wanted: Mapping[str, str]) -> None:
    missing = [name for name in wanted if name not in offered]
    lacking, having = (older, newest) if missing else (newest, older)
    name = (missing or [name for name in offered if name not in wanted])[0]
    if other := names.matching_names(lacking).get(name):
        fact = f"'{name}' is {lacking.items[other].tensor.dtype.name} and is not combined, unlike that in"
    else:
        fact = f"it has no '{name}', which is in"
    alike = names.groups(older) == names.groups(newest) or len(names.groups(older)) == len(names.groups(newest)) == 1
    remedy = "leave that checkpoint out, or list the name under 'copy'" if alike else "name the weights with 'key'"
    raise Error(lacking.label, f"{fact} {having.label}", remedy)


def average(
    newest: Checkpoint,
    matched: dict[str, list[Tensor]],
    formula: Formula,
    policy: Policy,
    combine: Combine | None = None,
) -> Checkpoint:
    """The newest, with a sum in place of each tensor that has terms."""
    if not any(item.tensor.dtype.floating for item in newest.weights().values()):
        raise Error(newest.label, "it holds no floating weights", "check the path, or name them with 'key'")
    sums = Sums(formula, combine)
    keys = names.matching_names(newest)
    made: dict[str, Tensor] = {}
    tied: dict[Tensor, Tensor] = {}
    equal: dict[Tensor, Tensor] = {}
    for name, tensors in matched.items():
        item = newest.items[key := keys[name]]
        if item.summable:
            dtype = item.dtype_under(policy.dtype) if policy.dtype else item.tensor.dtype
            made[key] = tied[item.tensor] = sums.of(name, tensors, dtype)
        else:
            equal[item.tensor] = _Same(name, tensors, formula)

    result = policy.carried(newest)
    items, rest = {}, {}
    for key, item in result.items.items():
        if summed := made.get(key) or tied.get(item.tensor):
            items[key] = item.holding(summed)
        else:
            items[key] = rest[key] = item.holding(equal.get(item.tensor, item.tensor))
    items |= carry(newest.label, rest, policy.dtype, allow_nan=formula.allow_nonfinite)
    aside = [k for k, i in rest.items() if i.role is Role.OTHER and i.tensor.dtype.floating and i.tensor.count > 1]
    if aside and not policy.keyed:
        progress.notice(f"not in a state dict, so taken from the newest: {listing(aside)}; 'key' can name them")
    return result.with_items(items)


class _Same(Tensor):
    """Quantised weights cannot be averaged, so they must be equal in every input."""

    __slots__ = ("formula", "name")

    def __init__(self, name: str, inputs: Sequence[Tensor], formula: Formula) -> None:
        super().__init__(inputs[-1].dtype, inputs[-1].shape, inputs)
        self.name = name
        self.formula = formula

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        newest = self.inputs[-1].read(start, stop, scratch)
        reference, mark = bytes(newest), scratch.used
        for label, tensor in zip(self.formula.labels, self.inputs[:-1], strict=False):
            if bytes(tensor.read(start, stop, scratch)) != reference:
                raise Error(
                    label,
                    f"'{self.name}' is quantised or sparse ({self.dtype.name}) and differs from that in "
                    f"{self.formula.labels[-1]}",
                    "average before quantising, or list it under 'copy' to take the whole weight from the newest",
                )
            scratch.used = mark
        return newest
