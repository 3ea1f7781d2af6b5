"""Restores a model from a TF2 checkpoint, and makes sure that the two hold the same weights.

TensorFlow's own checks do not serve: one passes a model with too few layers, the other fails on optimizer state.
"""

import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from .protocol import Failure

Node = TypeVar("Node")

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
# What training adds to a model: these edges, and objects that have all the edges of one of the sets.
_TRAINING_EDGES = {"keras_api", "_compile_metrics", "_compile_loss", "_loss_tracker", "save_counter"}
_TRAINING_OBJECTS = [
    *({"_iterations"}, {"iterations", "_variables"}, {"_trainable_variables", "_variables"}),
    *({"iter"}, {"beta1_power"}, {"total", "count"}),
]
_TRAINING_CLASSES = {"Optimizer", "BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "Metric", "Generator"}
_TRAINED = ("optimizer", "_trainable_variables")
_CHECK = "check the model's code and its configuration"


def _paths(
    start: Node, children: Callable[[Node], Mapping[str, Node]], identity: Callable[[Node], int]
) -> list[tuple[str, Node]]:
    """All that edges lead to from `start`, each with its shortest path."""
    queue, seen = [("", start)], {identity(start)}
    for path, node in queue:
        for name, child in children(node).items():
            if identity(child) not in seen and name not in _TRAINING_EDGES:
                seen.add(identity(child))
                queue.append((f"{path}/{name}".lstrip("/"), child))
    return queue


def _serves_training(thing: object) -> bool:
    """By name, so that neither Keras has to be imported."""
    return any(
        kind.__name__ in _TRAINING_CLASSES and kind.__module__.startswith(("keras.", "tf_keras.", "tensorflow."))
        for kind in type(thing).__mro__
    )


def is_a(thing: object, library: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(library), name, ()))


def _variable(thing: Any) -> Any:
    """The TensorFlow variable that this is or wraps, if any."""
    return thing.value if is_a(thing, "keras", "Variable") else thing if isinstance(thing, tf.Variable) else None


def _reachable(model: Any) -> dict[str, Any]:
    return dict(_paths(model, lambda x: {} if _serves_training(x) else tf.train.TrackableView.children(x), id))


def variables(model: Any) -> dict[str, Any]:
    """A model's weights by path."""
    found = list(_reachable(model).items())
    # Keras 3 also knows of weights that no checkpoint can reach.
    found += [(weight.path, weight) for _, x in found if is_a(x, "keras", "Layer") for weight in x.weights]
    paths = {id(variable): (path, variable) for path, x in reversed(found) if (variable := _variable(x)) is not None}
    return dict(sorted(paths.values(), key=lambda pair: pair[0]))


def fingerprint(values: Any) -> tuple[Any, ...]:
    array = np.asarray(values)
    data = repr(array.tolist()).encode() if array.dtype.kind in "OS" else array.tobytes()
    return array.shape, hashlib.sha256(data).digest()


def _some(names: Iterable[str]) -> str:
    first, *rest = names
    return f"'{first}'" + (f" (and {len(rest)} more)" if rest else "")


class StoredModel:
    """The part of a checkpoint that lies under `root`. `copies` has the key of each EMA copy to take."""

    def __init__(self, prefix: str, label: str, root: str, copies: Mapping[str, str] | None = None) -> None:
        self.copies = copies or {}
        self.prefix, self.label, self.edges = prefix, label, re.findall(r"[^./]+", root)
        self.reader = tf.train.load_checkpoint(prefix)
        if not self.reader.has_tensor(_GRAPH):
            raise Failure(f"{label}: it has names but no objects, as in TF1; save it with tf.train.Checkpoint")
        self.nodes = TrackableObjectGraph.FromString(self.reader.get_tensor(_GRAPH)).nodes
        self.top = 0
        for edge in self.edges:
            if edge not in (children := self._children(self.top)):
                choices = ", ".join(f"'{name}'" for name in list(children)[:12]) or "nothing"
                raise Failure(
                    f"{label}: it has no '{edge}', but {choices}; "
                    "set 'root' to the model's name, or to '.' if the checkpoint is the model itself"
                )
            self.top = children[edge]

    def _children(self, node: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in self.nodes[node].children}

    def _keys(self, node: int) -> list[str]:
        return [one.checkpoint_key for one in self.nodes[node].attributes if one.name != "OBJECT_CONFIG_JSON"]

    def _weights(self, matched: Mapping[int, Any]) -> dict[int, str]:
        """The path of each stored weight, by its node."""

        def children(node: int) -> dict[str, int]:
            edges = self._children(node)
            if node in matched:
                return {} if _serves_training(matched[node]) else edges
            training = self.nodes[node].slot_variables or any(edges.keys() >= some for some in _TRAINING_OBJECTS)
            return {} if training else edges

        return {node: path for path, node in _paths(self.top, children, int) if self._keys(node)}

    def _hidden(self, stored: Mapping[int, str]) -> dict[int, int]:
        """Each node that only a compiled model's optimizer leads to, with its place among the trainable variables.

        Keras 3 hides the layers in a list or a dict from `tf.train.Checkpoint`, so they are stored only there.
        """
        edges = self._children(self.top)
        for edge in _TRAINED:
            edges = self._children(edges[edge]) if edge in edges else {}
        return {node: int(place) for place, node in edges.items() if node not in stored and self._keys(node)}

    def restore(self, model: Any) -> None:
        holder = model
        for edge in reversed(self.edges):
            inner, holder = holder, tf.train.Checkpoint()
            setattr(holder, edge, inner)
        matched = tf.train.CheckpointView(self.prefix).match(holder)
        stored = self._weights(matched)
        hidden = self._hidden(stored) if is_a(model, "keras", "Model") else {}
        trainable = model.trainable_variables if hidden else []
        stored |= {node: "/".join((*_TRAINED, str(place))) for node, place in hidden.items()}
        matched |= {node: trainable[place] for node, place in hidden.items() if place < len(trainable)}
        pairs = self._pair(model, stored, matched)
        tf.train.Checkpoint(holder).read(self.prefix).expect_partial()
        for node in hidden:
            matched[node].assign(self.reader.get_tensor(self._keys(node)[0]))
        for path, variable, key in pairs:
            if fingerprint(variable.numpy()) != fingerprint(self.reader.get_tensor(key)):
                raise Failure(
                    f"{self.label}: '{path}' is not restored, as the model ties weights that differ; {_CHECK}"
                )
        averaged = [(variable, self.copies[key]) for _, variable, key in pairs if key in self.copies]
        if self.copies and not averaged:
            raise Failure(f"{self.label}: its EMA copies are of other weights than the model's; remove 'ema_weights'")
        for variable, key in averaged:
            variable.assign(self.reader.get_tensor(key))

    def _pair(self, model: Any, stored: Mapping[int, str], matched: Mapping[int, Any]) -> list[tuple[str, Any, str]]:
        """The path, the variable and the key of each weight. Neither side may have one left over."""
        label = self.label
        bound = {node: _variable(matched[node]) for node in stored if node in matched}
        pairs = [(stored[node], x, self._keys(node)[0]) for node, x in bound.items() if x is not None]
        if not pairs and is_a(model, "keras", "Model") and "layer-0" in self._children(self.top):
            raise Failure(
                f"{label}: Keras 2 wrote it, and the model is of Keras 3; "
                "build the model with tf_keras, or set TF_USE_LEGACY_KERAS=1"
            )
        filled = {id(variable) for _, variable, _ in pairs}
        if unset := [path for path, variable in variables(model).items() if id(variable) not in filled]:
            hides = unset[0] not in _reachable(model)
            remedy = "Keras 3 saves no layer from a list or a dict, so keep them in a Sequential" if hides else _CHECK
            raise Failure(f"{label}: it has no value for the model's variable {_some(unset)}; {remedy}")
        if unused := [path for node, path in stored.items() if node not in matched]:
            raise Failure(f"{label}: the model has no variable for its weight {_some(unused)}; {_CHECK}")
        shapes, dtypes = self.reader.get_variable_to_shape_map(), self.reader.get_variable_to_dtype_map()
        for path, variable, key in pairs:
            if dtypes[key] != variable.dtype or not variable.shape.is_compatible_with(shapes[key]):
                here, there = f"{dtypes[key].name} {shapes[key]}", f"{variable.dtype.name} {list(variable.shape)}"
                raise Failure(f"{label}: '{path}' is {here}, but {there} in the model; {_CHECK}")
        return pairs
