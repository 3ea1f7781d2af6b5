"""From a PyTorch file's inert pickle to named tensors."""

import math
import struct
from typing import Any, NamedTuple

from ckptbuild import limits
from ckptbuild.formats import trees
from ckptbuild.formats.pickles import Call, Global, OldText, Persistent
from ckptbuild.formats.pytorch import shards
from ckptbuild.formats.pytorch.storages import STORAGE_TYPES, Container, is_storage, open_container
from ckptbuild.formats.trees import Leaf, StateDict
from ckptbuild.storage.base import File
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.dtypes import DTYPES, DType
from ckptbuild.tensors.tensor import Shape, Tensor, as_shape
from ckptbuild.tensors.views import View, is_contiguous

# Each takes a storage, an offset, a shape and strides first.
_REBUILDS = {f"torch._utils._rebuild_{name}" for name in ("tensor", "tensor_v2", "tensor_v3", "qtensor")}
_PARAMETERS = {f"torch._utils._rebuild_parameter{tail}" for tail in ("", "_with_state")} | {
    "torch.nn.parameter.Parameter"
}
_SUBCLASSES = {f"torch._tensor._rebuild_from_type{tail}" for tail in ("", "_v2")}
_NUMPY_SCALARS = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i"}
_ENTRY = 5  # a dict's entry takes as much memory as this many of a list's


class Native(NamedTuple):
    root: Any
    protocol: int
    places: dict[str, Any]  # each item's call or storage in the pickle
    optimizers: set[int]  # ids of the objects that go when the optimizer is dropped


class _Geometry(NamedTuple):
    key: str
    dtype: DType
    stored: int  # elements in the storage
    offset: int
    shape: Shape
    strides: Shape


def load(file: File) -> Checkpoint:
    """What `torch.save` wrote to a file."""
    container = open_container(file)
    simplifier = Simplifier(container)
    tree = simplifier.simplify(container.pickle.value)
    items, leaves, optimizers = trees.classify(tree)
    named = set(leaves.values())
    for index, leaf in enumerate(simplifier.leaves.values()):
        if leaf not in named:  # such as a tensor that is a key, or a module's plain attribute
            items[f"#{index}"], leaves[f"#{index}"] = Item(leaf.tensor, Role.OTHER, f"#{index}"), leaf
    checkpoint = Checkpoint(
        file.label,
        "torch",
        items,
        native=Native(
            container.pickle.value,
            container.pickle.protocol,
            {key: leaf.origin for key, leaf in leaves.items()},
            {simplifier.origins[id(node)] for node in optimizers},
        ),
        structure=container.digest,
        values=tree if isinstance(tree, dict) else {},
        suffix=".pt",
    )
    shards.refuse(
        checkpoint, {key: simplifier.sharded[leaf] for key, leaf in leaves.items() if leaf in simplifier.sharded}
    )
    return checkpoint


def load_tree(file: File) -> Any:
    """What `torch.save` wrote, as dicts, lists, numbers and leaves. Any other object is its arguments and its state."""
    container = open_container(file)
    return Simplifier(container).simplify(container.pickle.value)


def rebuild_of(call: Call) -> Call:
    """The plain tensor's call inside that of a tensor subclass. Any other call is its own."""
    return Call(call.args[0], call.args[2]) if call.path in _SUBCLASSES else call


def class_of(call: Call) -> str:
    made = call.args[1] if call.path in _SUBCLASSES else call.callee
    return made.name if type(made) is Global and made.module.startswith("torch.distributed") else ""


def _geometry(reference: Persistent, call: Call | None = None) -> _Geometry:
    _, kind, key, _, count, *window = reference.id
    dtype = STORAGE_TYPES[kind.name]
    start, length = window[0][1:] if window and window[0] else (0, count)  # old files had views of storages
    count, start = as_shape([count, start])
    if call is None:
        return _Geometry(key, dtype, count, start, as_shape([length]), (1,))
    _, offset, shape, strides, *rest = call.args
    if call.path.endswith("_v3"):
        count, dtype = count * dtype.size // DTYPES[rest[2].name].size, DTYPES[rest[2].name]
    if type(rest[-1] if rest else None) is dict and (rest[-1].get("conj") or rest[-1].get("neg")):
        raise ValueError("it holds a lazily negated or conjugated tensor; save the result of resolve_conj()")
    return _Geometry(key, dtype, count, start + as_shape([offset])[0], as_shape(shape), as_shape(strides))


class Simplifier:
    """Copies the pickle's objects as plain dicts, lists, numbers and leaves."""

    def __init__(self, container: Container) -> None:
        self.container = container
        self.tensors: dict[_Geometry, Tensor] = {}
        self.storages: dict[tuple[str, DType], tuple[Tensor, bool]] = {}  # and whether it is a tensor in its own right
        self.copies: dict[int, Any] = {}
        self.origins: dict[int, int] = {}
        self.sharded: dict[Leaf, str] = {}  # the tensors inside a DTensor or its like, with the name of that class
        self.inside = ""
        self.room = limits.OPCODES  # many objects may share one state or one tuple of arguments, and each gets a copy
        calls = {call: _geometry(call.args[0], call) for call in container.pickle.users if call.path in _REBUILDS}
        for geometry in calls.values():  # those that fill their storage come first, and the rest are views of them
            key, dtype, stored, offset, shape, strides = geometry
            whole = not offset and math.prod(shape) == stored and is_contiguous(shape, strides)
            if whole and (key, dtype) not in self.storages:
                self.tensors[geometry] = container.storage(key, dtype, shape)
                self.storages[key, dtype] = self.tensors[geometry], True
        self.leaves: dict[Any, Leaf] = {call: Leaf(self.tensor(geometry), call) for call, geometry in calls.items()}
        for call, leaf in self.leaves.items():
            # requires_grad, which a loss that was never detached has too
            leaf.trained = len(call.args) > 4 and call.args[4] is True and leaf.tensor.count > 1

    def tensor(self, geometry: _Geometry) -> Tensor:
        if geometry not in self.tensors:
            key, dtype, stored, offset, shape, strides = geometry
            if (key, dtype) not in self.storages:
                self.storages[key, dtype] = self.container.storage(key, dtype, (stored,)), False
            base, named = self.storages[key, dtype]
            self.tensors[geometry] = View(base, shape, offset, strides, tied=named)
        return self.tensors[geometry]

    def simplify(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is Call and value in self.leaves:
            if self.inside:
                self.sharded[self.leaves[value]] = self.inside
            return self.leaves[value]
        if kind not in (dict, list, tuple, Call, Persistent):
            return value
        if id(value) not in self.copies:
            if depth > limits.NESTING:
                raise limits.Exceeded(limits.NESTING, "levels of nesting")
            self.copies[id(value)] = None  # what a cycle finds
            outside = self.inside
            if kind is Call:
                self.inside = name if (name := class_of(value)) in shards.CLASSES else outside
            copy = self.copies[id(value)] = self.copy(value, depth + 1)
            self.inside = outside
            self.origins[id(copy)] = id(value)
        return self.copies[id(value)]

    def charge(self, count: int) -> None:
        self.room -= count
        if self.room < 0:
            raise limits.Exceeded(limits.OPCODES, "parts, once shared ones are copied")

    def copy(self, value: Any, depth: int) -> Any:
        if type(value) is dict:
            self.charge(len(value) * _ENTRY)
            names = (key if isinstance(key, str | int) else index for index, key in enumerate(value))
            return {name: self.simplify(child, depth) for name, child in zip(names, value.values(), strict=True)}
        if type(value) is Persistent:
            return self.leaf(value, _geometry(value)) if is_storage(value) else None
        if type(value) is not Call:
            self.charge(len(value))
            return [self.simplify(child, depth) for child in value]
        if value.path in _PARAMETERS:
            # Before 0.4, the tensor is the first part of the state. Its gradient may follow.
            if type(data := self.simplify((value.args or value.state)[0], depth)) is Leaf:
                data.trained = True
            return data
        if (inner := rebuild_of(value)) is not value and inner.path in _REBUILDS:
            return self.leaf(value, _geometry(inner.args[0], inner))
        if value.path.endswith(".multiarray.scalar"):
            return _numpy_scalar(*value.args)
        if value.items is not None:
            saved_by_module = type(value.state) is dict and "_metadata" in value.state
            return (StateDict if saved_by_module else dict)(self.copy(value.items, depth))
        if type(value.state) is dict:
            attributes = self.copy(value.state, depth)
            return self.module_state(attributes) if "_parameters" in attributes else attributes
        return self.copy(value.appends or [*value.args, value.state], depth)

    def leaf(self, origin: Any, geometry: _Geometry) -> Leaf:
        self.leaves[origin] = Leaf(self.tensor(geometry), origin)
        return self.leaves[origin]

    def module_state(self, attributes: dict[str, Any]) -> StateDict:
        """What `state_dict()` would give for a pickled module."""

        def part(name: str) -> Any:
            found = attributes[name] if isinstance(attributes.get(name), dict) else {}
            self.charge(len(found) * _ENTRY)
            return found

        transient = (attributes.get("_non_persistent_buffers_set") or [[]])[0] or []
        own = {**part("_parameters"), **part("_buffers")}
        self.charge(len(own) * len(transient))
        state = StateDict({name: leaf for name, leaf in own.items() if type(leaf) is Leaf and name not in transient})
        for prefix, child in part("_modules").items():
            if type(child) is StateDict:
                self.charge(sum(2 * _ENTRY + len(f"{prefix}{name}") // 8 for name in child))
                state.update({f"{prefix}.{name}": leaf for name, leaf in child.items()})
        return state


def _numpy_scalar(dtype: Any, data: Any = None) -> int | float | None:
    """Scores and steps are often NumPy scalars."""
    if type(data) is Call:  # protocol 2 has no bytes, and calls `_codecs.encode(text, "latin1")`
        data = OldText(data.args[0]) if data.args and type(data.args[0]) is str else None
    code = _NUMPY_SCALARS.get(dtype.args[0])
    raw = data.encode("latin-1") if type(data) is OldText else data
    return struct.unpack(f"<{code}", raw)[0] if code and raw else None
