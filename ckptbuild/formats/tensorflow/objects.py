"""The object graph of a TF2 checkpoint, which a restore follows to match each variable with its key.

It is a list of nodes, the root first. A node has named edges to others (field 1), saved attributes with their keys
(2), and, if it is an optimizer, perhaps slots (3): for a variable, the node that holds its momentum or the like.
"""

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from ckptbuild import limits
from ckptbuild.formats.tensorflow import wire

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = ".ATTRIBUTES/"

# An optimizer that lists no slots is known by having all the edges of one of these.
_OPTIMIZERS = [
    {"_iterations", "_variables"},  # Keras
    {"_iterations", "_learning_rate"},
    {"iterations", "_variables"},
    {"iter", "learning_rate"},  # Keras before 2.11
    {"iter", "decay"},
    {"beta1_power"},  # tf.compat.v1.train
    {"step", "m", "v"},  # Sonnet's Adam
    {"accumulated_momentum"},
]
_TRAINED = "_trainable_variables"  # a Keras 3 optimizer's list of the model's own weights
_AVERAGES = "_model_variables_moving_average"


def owner_of(key: str) -> str:
    """What the keys of one node share. An attribute can have several, as a hash table's has."""
    path, found, _ = key.rpartition(ATTRIBUTES)
    return path if found else key


class Trackable(NamedTuple):
    children: dict[str, int]
    attributes: list[tuple[str, str, bytes]]  # the key, the variable's own name, and the whole record
    slots: list[tuple[int, bytes, int]]  # the variable, the slot's name, and the slot
    rest: list[tuple[int, bytes]]


def _node(data: bytes) -> Trackable:
    node = Trackable({}, [], [], [])
    for number, value in wire.fields(data):
        if number > 3:
            node.rest.append((number, value))
            continue
        record = wire.record(value)
        if number == 1:
            node.children[wire.text(record.get(2, b""))] = record.get(1, 0)
        elif number == 2:
            node.attributes.append((wire.text(record.get(3, b"")), wire.text(record.get(2, b"")), value))
        else:
            node.slots.append((record.get(1, 0), record.get(2, b""), record.get(3, 0)))
    return node


class Graph:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.nodes = nodes = [_node(node) for node in wire.repeated(data, 1)] or [_node(b"")]
        self.owners = {owner_of(key): index for index, node in enumerate(nodes) for key, _, _ in node.attributes}
        self.slots = {slot for node in nodes for _, _, slot in node.slots}
        self.optimizers = {index for index, node in enumerate(nodes) if index and _is_optimizer(node)}
        # Each node's shortest path, by preference one that avoids the optimizers.
        self.paths = {0: ""}
        self._name([0], self.optimizers)
        self.outside = set(self.paths)
        self._name(list(self.paths), ())
        trained = [nodes[index].children[_TRAINED] for index in self.optimizers if _TRAINED in nodes[index].children]
        # Weights that nothing but an optimizer leads to are weights all the same.
        self.borrowed = self.reach(trained) - self.outside

    def _name(self, queue: list[int], avoided: Collection[int]) -> None:
        room = limits.HEADER_BYTES
        for index in queue:
            for name, child in self.nodes[index].children.items():
                if child not in self.paths and child not in avoided:
                    path = self.paths[child] = f"{self.paths[index]}/{name}" if index else name
                    queue.append(child)
                    if (room := room - len(path)) < 0:
                        raise limits.Exceeded(limits.HEADER_BYTES, "bytes of names")

    def reach(self, starts: Iterable[int], allowed: Callable[[str, int], bool] = lambda name, child: True) -> set[int]:
        """These nodes, and all that edges lead to from them."""
        queue = list(starts)
        found = set(queue)
        for index in queue:
            for name, child in self.nodes[index].children.items():
                if child not in found and allowed(name, child):
                    found.add(child)
                    queue.append(child)
        return found

    def node_of(self, key: str) -> int | None:
        return self.owners.get(owner_of(key))

    def averages(self) -> dict[str, str]:
        """The key of each variable's EMA copy, by its own. A Keras 3 optimizer lists both in one order."""
        pairs = {}
        for edges in (self.nodes[index].children for index in sorted(self.optimizers)):
            if _TRAINED in edges and _AVERAGES in edges:
                trained, averages = (self.nodes[edges[name]].children for name in (_TRAINED, _AVERAGES))
                for place in (place for place in trained if place in averages):
                    variable, copy = self.nodes[trained[place]], self.nodes[averages[place]]
                    pairs[variable.attributes[0][0]] = copy.attributes[0][0]
        return pairs

    def pruned(self, keys: Collection[str]) -> bytes:
        """The graph of a checkpoint that has only these keys. A restore fails on any other key that it names."""
        present = set(keys)
        held = {index for key in keys if (index := self.node_of(key)) is not None}
        # A key that only begins with the attribute's is one of several, as `table-keys` is.
        several = {self.node_of(key) for key in present - {key for node in self.nodes for key, _, _ in node.attributes}}
        attributes = [
            [record for key, _, record in node.attributes if key in present or index in several]
            for index, node in enumerate(self.nodes)
        ]
        gone = {index for index, node in enumerate(self.nodes) if node.attributes and not node.children} - held
        gone |= self._idle_optimizers(held)
        kept = self.reach([0], lambda _, child: child not in gone)
        kept |= {slot for index in kept for of, _, slot in self.nodes[index].slots if of in kept and slot in held}
        numbers = {index: number for number, index in enumerate(sorted(kept))}

        def packed(index: int) -> bytes:
            node = self.nodes[index]
            edges = [(numbers[child], wire.raw(name)) for name, child in node.children.items() if child in kept]
            slots = [(numbers[of], name, numbers[slot]) for of, name, slot in node.slots if {of, slot} <= kept]
            return wire.message(
                *((1, wire.message((1, child), (2, name))) for child, name in edges),
                *((2, record) for record in attributes[index]),
                *((3, wire.message((1, of), (2, name), (3, slot))) for of, name, slot in slots),
                *node.rest,
            )

        return wire.message(*((1, packed(index)) for index in numbers))

    def _idle_optimizers(self, held: set[int]) -> set[int]:
        """Those that are the only way to nothing. Left in, their lists would match another optimizer's by position."""
        needed = held - self.outside
        return {
            index
            for index in self.optimizers
            if needed.isdisjoint(self.reach([index], lambda _, child: child not in self.outside))
            and needed.isdisjoint(slot for _, _, slot in self.nodes[index].slots)
        }


def _is_optimizer(node: Trackable) -> bool:
    return bool(node.slots or (node.children and any(node.children.keys() >= edges for edges in _OPTIMIZERS)))


# The checkpoints of one run mostly have the same graph.
parse = lru_cache(maxsize=2)(Graph)
