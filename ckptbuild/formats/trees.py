"""Roles in a nest of dicts and lists, as PyTorch programs save them. They are told by structure, not by name."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from ckptbuild import limits
from ckptbuild.tensors.checkpoint import Item, Role
from ckptbuild.tensors.tensor import Shape, Tensor

# What torch.optim keeps for each parameter.
_SLOTS = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "exp_inf", "acc_delta"}
# What an optimizer's own state dict has at its top: PyTorch's, and those of DeepSpeed's wrappers.
_MARKS = ("param_groups", "base_optimizer_state", "fp32_flat_groups", "fp32_groups_flat")
_NESTS = dict, list
type _Path = tuple[str, ...]


class Leaf:
    """A tensor in the nest. `origin` is the reader's own mark of where it stood."""

    __slots__ = ("origin", "tensor", "trained")

    def __init__(self, tensor: Tensor, origin: Any = None) -> None:
        self.tensor = tensor
        self.origin = origin
        self.trained = False  # whether the file marks it as a parameter

    def number(self) -> int | float | None:
        return self.tensor.number()


class StateDict(dict[Any, Any]):
    """A mapping that is known to be a module's state."""


class Classified(NamedTuple):
    items: dict[str, Item]  # by dotted path
    leaves: dict[str, Leaf]
    optimizers: list[Any]  # the containers that hold nothing else


def with_leaves(tree: Any, leaves: Mapping[Leaf, Leaf]) -> Any:
    """A nest with these leaves in place of others."""
    return _copy(tree, {id(old): new for old, new in leaves.items()}) if leaves else tree


def _copy(node: Any, copies: dict[int, Any]) -> Any:
    if isinstance(node, _NESTS) and id(node) not in copies:
        children = {name: _copy(child, copies) for name, child in _children(node)}
        copies[id(node)] = type(node)(children if isinstance(node, dict) else children.values())
    return copies.get(id(node), node)


def classify(tree: Any) -> Classified:
    """Give each `Leaf` in a nest its name and role."""
    walk = _Walk()
    walk.visit(tree if isinstance(tree, _NESTS) else {"tensor": tree}, (), False)
    plain = [(path, node) for path, node, optimizer in walk.holders if not optimizer]
    # The first of these tests that anything passes decides what the state dicts are.
    tests = (_is_state_dict, _holds_array, lambda node: True)
    chosen = next((found for test in tests if (found := {path for path, node in plain if test(node)})), set())

    modules = {path: node for path, node in plain if path in chosen and isinstance(node, dict)}
    shapes = cache(lambda: Counter(leaf.tensor.shape for node in modules.values() for _, leaf in _leaves(node)))

    result = Classified({}, {}, walk.optimizers)
    room = limits.HEADER_BYTES
    for path, node, optimizer in walk.holders:
        group = ".".join(path)
        is_chosen = path in chosen
        owner = None if optimizer or is_chosen else _packed_in(path, modules)
        mixed = is_chosen and not _is_pure(node) and _holds_array(node)
        copies = not is_chosen and isinstance(node, list) and _is_copy_of_weights(path, node, shapes())
        for name, leaf in _leaves(node):
            key = f"{group}.{name}" if path else name
            if (room := room - len(key)) < 0:
                raise limits.Exceeded(limits.HEADER_BYTES, "bytes of names")
            if is_chosen and (not mixed or _is_array(leaf) or "." in name):
                item = Item(leaf.tensor, Role.WEIGHT, name, group)
            elif owner is not None:
                inner = ".".join((*path[len(owner) :], name))
                item = Item(leaf.tensor, Role.WEIGHT, inner, ".".join(owner), packed=True)
            elif not optimizer and (copies or leaf.trained):
                item = Item(leaf.tensor, Role.WEIGHT, key, loose=True)
            else:
                item = Item(leaf.tensor, Role.OPTIMIZER if optimizer else Role.OTHER, key)
            if key in result.items:
                key += f"#{len(result.items)}"
            result.items[key], result.leaves[key] = item, leaf
        limits.check(len(result.items), limits.TENSORS, "tensors")
    return result


def _is_copy_of_weights(path: _Path, node: Any, shapes: Counter[Shape]) -> bool:
    """Whether this is a list of a model's parameters, as torch_ema and diffusers keep their averages."""
    own = Counter(leaf.tensor.shape for _, leaf in _leaves(node) if _is_array(leaf))
    # A history of scores may have the shape of a bias, so a match needs a matrix.
    matching = any(len(shape) > 1 for shape in own) and all(count <= shapes[shape] for shape, count in own.items())
    return matching or path[-1:] == ("shadow_params",)


def _packed_in(path: _Path, modules: dict[_Path, Any]) -> _Path | None:
    """The state dict in which the list at this path is, or is in, one weight."""
    for length, name in enumerate(path):
        node = modules.get(path[:length], {})
        if type(node.get(name)) is list and (type(node) is StateDict or "." in name) and "_extra_state" not in name:
            return path[:length]
    return None


class _Walk:
    def __init__(self) -> None:
        self.holders: list[tuple[_Path, Any, bool]] = []  # each container of tensors, and whether an optimizer has it
        self.optimizers: list[Any] = []
        self.seen: set[int] = set()
        self.barren: set[int] = set()
        self.budget = limits.NODES

    def visit(self, node: Any, path: _Path, optimizer: bool) -> None:
        if id(node) in self.barren:
            return
        if not optimizer and _is_optimizer(node):
            optimizer = True
            self.optimizers.append(node)
        before = len(self.holders)
        inner = [pair for pair in _children(node) if isinstance(pair[1], _NESTS)]
        leaves = list(map(type, node.values() if isinstance(node, dict) else node)).count(Leaf)
        self.budget -= len(node) if id(node) in self.seen else len(inner) + leaves
        self.seen.add(id(node))
        if self.budget < 0:
            raise limits.Exceeded(limits.NODES, "parts")
        limits.check(len(path), limits.NESTING, "levels of nesting")
        if leaves:
            self.holders.append((path, node, optimizer))
        for name, child in inner:
            self.visit(child, (*path, str(name)), optimizer)
        if len(self.holders) == before:
            self.barren.add(id(node))


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    return iter(node.items()) if isinstance(node, dict) else enumerate(node)


def _leaves(node: Any) -> Iterator[tuple[str, Leaf]]:
    return ((str(name), child) for name, child in _children(node) if type(child) is Leaf)


def _is_optimizer(node: Any) -> bool:
    if isinstance(node, list):
        return bool(node) and all(isinstance(child, dict) and _is_optimizer(child) for child in node)
    state = node.get("state", node)
    slots = isinstance(state, dict) and bool(state)
    marked = any(mark in node for mark in _MARKS)
    return marked or (slots and all(isinstance(s, dict) and _SLOTS & s.keys() for s in state.values()))


def _is_array(leaf: Leaf) -> bool:
    """Unlike a score, a counter or an RNG state."""
    return bool(leaf.tensor.shape) and leaf.tensor.dtype.kind not in ("int", "bool")


def _holds_array(node: Any) -> bool:
    return any(_is_array(leaf) for _, leaf in _leaves(node))


def _is_pure(node: Any) -> bool:
    return type(node) is StateDict or all(type(child) is Leaf for _, child in _children(node))


def _is_state_dict(node: Any) -> bool:
    if not isinstance(node, dict) or type(node) is StateDict:
        return isinstance(node, dict)
    if _is_pure(node):
        return _holds_array(node)
    return any(_is_array(leaf) and ("." in name or name in ("weight", "bias")) for name, leaf in _leaves(node))
