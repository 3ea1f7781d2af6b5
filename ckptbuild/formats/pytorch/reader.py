"""From a PyTorch file's inert pickle to named tensors."""

import math
import struct
from functools import lru_cache
from typing import Any, NamedTuple

from ckptbuild import limits
from ckptbuild.formats import trees
from ckptbuild.formats.pickles import Call, Global, OldText, Persistent
from ckptbuild.formats.pickles.load import Loaded
from ckptbuild.formats.pytorch import shards
from ckptbuild.formats.pytorch.storages import STORAGE_TYPES, Storage, is_storage, open_container
from ckptbuild.formats.trees import Leaf, StateDict
from ckptbuild.storage.base import File
from ckptbuild.tensors.blank import Blank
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


# A storage's key, type and number of elements; and an offset, a shape and strides in it.
type _Geometry = tuple[str, DType, int, int, Shape, Shape]


class _Outline(NamedTuple):
    """All that a pickle says, with a `Blank` for each storage."""

    checkpoint: Checkpoint
    blanks: list[Blank]
    views: list[View]
    scalars: list[Leaf]
    sharded: dict[str, str]  # the class around each item that is inside a DTensor or its like


def load(file: File) -> Checkpoint:
    """What `torch.save` wrote to a file."""
    pickle, digest, storage = open_container(file)
    outline = _outline(pickle, digest)
    tensors: dict[Tensor, Tensor] = {blank: storage(blank.key, blank.dtype, blank.shape) for blank in outline.blanks}
    tensors |= {view: view.over(tensors[view.base]) for view in outline.views}
    values = trees.with_leaves(outline.checkpoint.values, {one: Leaf(tensors[one.tensor]) for one in outline.scalars})
    checkpoint = outline.checkpoint.filled(file.label, tensors, values)
    shards.refuse(checkpoint, outline.sharded)
    return checkpoint


@lru_cache(maxsize=1)
def _outline(pickle: Loaded, digest: str) -> _Outline:
    simplifier = Simplifier(pickle, Blank)
    tree = simplifier.simplify(pickle.value)
    items, leaves, optimizers = trees.classify(tree)
    named = set(leaves.values())
    for index, leaf in enumerate(simplifier.leaves.values()):
        if leaf not in named:  # such as a tensor that is a key, or a module's plain attribute
            items[f"#{index}"], leaves[f"#{index}"] = Item(leaf.tensor, Role.OTHER, f"#{index}"), leaf
    places = {key: leaf.origin for key, leaf in leaves.items()}
    native = Native(pickle.value, pickle.protocol, places, {simplifier.origins[id(node)] for node in optimizers})
    values = tree if isinstance(tree, dict) else {}
    return _Outline(
        Checkpoint("", "torch", items, native, digest, values, suffix=".pt"),
        [blank for blank in simplifier.storages.values() if type(blank) is Blank],
        [view for view in simplifier.tensors.values() if type(view) is View],
        [leaf for leaf in simplifier.leaves.values() if leaf.tensor.count == 1],
        {key: simplifier.sharded[leaf] for key, leaf in leaves.items() if leaf in simplifier.sharded},
    )


def load_tree(file: File) -> Any:
    """What `torch.save` wrote, as dicts, lists, numbers and leaves. Any other object is its arguments and its state."""
    pickle, _, storage = open_container(file)
    return Simplifier(pickle, storage).simplify(pickle.value)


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
    _, offset, shape, strides, *rest = call.args if call else (None, 0, (length,), (1,))
    as_shape((count, start, offset))
    if call and call.callee.name.endswith("_v3"):
        count, dtype = count * dtype.size // DTYPES[rest[2].name].size, DTYPES[rest[2].name]
    if rest and type(rest[-1]) is dict and (rest[-1].get("conj") or rest[-1].get("neg")):
        raise ValueError("it holds a lazily negated or conjugated tensor; save the result of resolve_conj()")
    return key, dtype, count, start + offset, as_shape(shape), as_shape(strides)


class Simplifier:
    """Copies the pickle's objects as plain dicts, lists, numbers and leaves."""

    def __init__(self, pickle: Loaded, storage: Storage) -> None:
        self.storage = storage
        self.storages: dict[tuple[str, DType], Tensor] = {}
        self.unnamed: set[Tensor] = set()  # the storages that are no tensor in their own right
        self.tensors: dict[_Geometry, Tensor] = {}
        self.copies: dict[int, Any] = {}
        self.origins: dict[int, int] = {}
        self.sharded: dict[Leaf, str] = {}  # the tensors inside a DTensor or its like, with the name of that class
        self.inside = ""
        self.room = limits.OPCODES  # many objects may share one state or one tuple of arguments, and each gets a copy
        calls = [call for call in pickle.users if call.path in _REBUILDS]
        geometries = [_geometry(call.args[0], call) for call in calls]
        for geometry in geometries:  # those that fill their storage come first, and the rest are views of them
            key, dtype, stored, offset, shape, strides = geometry
            whole = not offset and math.prod(shape) == stored and is_contiguous(shape, strides)
            if whole and (key, dtype) not in self.storages:
                self.tensors[geometry] = self.storages[key, dtype] = storage(key, dtype, shape)
        self.leaves: dict[Any, Leaf] = {}
        for call, geometry in zip(calls, geometries, strict=True):
            leaf = self.leaf(call, geometry)
            # requires_grad, which a loss that was never detached has too
            leaf.trained = len(call.args) > 4 and call.args[4] is True and leaf.tensor.count > 1

    def leaf(self, origin: Any, geometry: _Geometry) -> Leaf:
        if (tensor := self.tensors.get(geometry)) is None:
            key, dtype, stored, offset, shape, strides = geometry
            if (base := self.storages.get((key, dtype))) is None:
                base = self.storages[key, dtype] = self.storage(key, dtype, (stored,))
                self.unnamed.add(base)
            tensor = self.tensors[geometry] = View(base, shape, offset, strides, tied=base not in self.unnamed)
        leaf = self.leaves[origin] = Leaf(tensor, origin)
        return leaf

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
            return {
                key if isinstance(key, (str, int)) else index: self.simplify(child, depth)
                for index, (key, child) in enumerate(value.items())
            }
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
