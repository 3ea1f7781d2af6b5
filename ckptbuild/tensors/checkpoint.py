"""A checkpoint: named tensors with their roles, and what its format needs to write it again."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.tensor import Tensor


class Role(StrEnum):
    WEIGHT = "weight"
    OPTIMIZER = "optimizer"
    OTHER = "other"  # counters, RNG state, stored scores


class Item(NamedTuple):
    """A tensor in its place."""

    tensor: Tensor
    role: Role
    name: str  # what an export calls it: its name in its state dict, or its shortest path in an object graph
    group: str = ""  # the dotted path of that state dict
    alias: str = ""  # another name that patterns are tried on, such as a TF2 variable's own
    packed: bool = False  # a part of a quantised or sparse weight, which means nothing alone
    unit: str = ""  # what a quantised weight's codes and scales share, once `quantised.marked` has looked
    loose: bool = False  # a weight in no state dict: it is averaged, and exported only where 'key' names it

    @property
    def summable(self) -> bool:
        return self.tensor.dtype.floating and not self.packed and not self.unit

    def holding(self, tensor: Tensor) -> Item:
        """As `_replace(tensor=tensor)`, in a third of the time."""
        return tuple.__new__(Item, (tensor, *self[1:]))

    def dtype_under(self, wanted: DType | None) -> DType:
        """Its type in an output whose floating weights are rounded to `wanted`."""
        own = self.tensor.dtype
        return wanted if wanted and self.role is Role.WEIGHT and own.kind == "float" and self.summable else own


class Need(NamedTuple):
    """What an average in a checkpoint's own format asks of it."""

    whole: bool = True  # whether the output takes its structure from this one
    optimizer: str = ""  # 'keep' or 'average', where the manifest says so outright


@dataclass(frozen=True)
class Checkpoint:
    label: str  # the path, as messages give it
    format: str
    items: Mapping[str, Item]  # by the format's own unique key
    native: Any = None  # for the writer of the same format: the pickle, the object graph, the shard map
    structure: str = ""  # a digest of all that `native` brings to an output
    values: Mapping[Any, Any] = field(default_factory=dict)  # nested dicts, lists, numbers, text and scalar tensors
    files: Mapping[str, Tensor] = field(default_factory=dict)  # side files that travel with the model, as bytes
    notices: Sequence[str] = ()  # about the rest of its folder, for an output that is a folder too
    suffix: str = ""  # of an output in this format; none for a folder
    has_optimizer: bool = True  # False once dropped: a writer then leaves out the optimizer's other state too
    omits_optimizer: bool = False  # whether it was joined from ranks, whose optimizer state no output can hold
    # What only an output in its own format needs. It is opened on demand, and is no part of any other output's recipe.
    rest: Callable[[Need], Checkpoint] | None = None
    around: Callable[..., Any] | None = None  # given the result, its layout and the options, adds the trainer's files
    # What `once` has worked out. A changed copy starts with none.
    _derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def once[T](self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """`compute(self, *arguments)`, which may look at the items' keys, fields, types, shapes and ties, and no more.

        The result is shared, so it must hold no tensor and must not be changed.
        """
        if (key := (compute, *arguments)) not in self._derived:
            self._derived[key] = compute(self, *arguments)
        result: T = self._derived[key]
        return result

    def filled(self, label: str, tensors: Mapping[Tensor, Tensor], values: Mapping[Any, Any]) -> Self:
        """That of another file with the same header. It has a tensor of the same type and shape for each of these."""
        items = {key: item.holding(tensors[item.tensor]) for key, item in self.items.items()}
        other = replace(self, label=label, items=items, values=values)
        object.__setattr__(other, "_derived", self._derived)
        return other

    def completed(self, need: Need) -> Self:
        if self.rest is None:
            return self
        rest = self.rest(need)
        items, files = {**self.items, **rest.items}, {**self.files, **rest.files}
        notices = [*self.notices, *rest.notices]
        return replace(self, items=items, files=files, notices=notices, around=rest.around, rest=None)

    def with_items(self, items: Mapping[str, Item]) -> Self:
        return replace(self, items=items)

    def without_optimizer(self) -> Self:
        items = {key: item for key, item in self.items.items() if item.role is not Role.OPTIMIZER}
        return replace(self, items=items, has_optimizer=False)

    def weights(self) -> dict[str, Item]:
        weight = Role.WEIGHT  # an enum's member is slow to look up
        return {key: item for key, item in self.items.items() if item.role is weight}
