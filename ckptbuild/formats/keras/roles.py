"""What each dataset of a Keras file is, and its name in an export."""

import re

from ckptbuild.formats.keras.hdf5 import Hdf5Tree, lineage
from ckptbuild.tensors.checkpoint import Item, Role
from ckptbuild.tensors.tensor import Tensor

type Found = tuple[dict[str, Item], list[str]]  # the items, and the paths of the optimizers' groups

_OPTIMIZER = "optimizer_weights"
_SEED = re.compile(r"seed_generator")
_LAYER = re.compile(r"(^|/)(layers|_layer_checkpoint_dependencies)/[^/]+$")
_METRIC = re.compile(r"(^|/)(metrics|_metrics|compiled_metrics|compiled_loss)/")  # attributes that Keras reserves
_TRACKER = re.compile(r"(tracker|metric)[^/]*$")


def _lists(tree: Hdf5Tree, group: str, name: str) -> bool:
    """Whether a group has this attribute, which Keras numbers where it has to cut a long one."""
    return group in tree.nodes and not tree.nodes[group].attributes.keys().isdisjoint((name, name + "0"))


def has_layer_groups(tree: Hdf5Tree) -> bool:
    return _lists(tree, "", "layer_names") or _lists(tree, "model_weights", "layer_names")


def has_objects(tree: Hdf5Tree) -> bool:
    return any(path.rpartition("/")[2] == "vars" for path in tree.nodes)


def _role(name: str, tensor: Tensor) -> Role:
    return Role.OTHER if tensor.dtype.kind == "int" and _SEED.search(name) else Role.WEIGHT


def of_layer_groups(tree: Hdf5Tree) -> Found:
    """A weight goes by its variable's name, after its layer's where that alone does not tell all apart."""
    items: dict[str, Item] = {}
    for path, tensor in tree.tensors.items():
        if lineage(path)[-1] == _OPTIMIZER:
            items[path] = Item(tensor, Role.OPTIMIZER, path.removesuffix(":0"))
        else:
            layer = next((group for group in lineage(path) if _lists(tree, group, "weight_names")), "")
            items[path] = Item(tensor, _role(path, tensor), path.removeprefix(layer + "/").removesuffix(":0"))
    if len({item.name for item in items.values()}) < len(items):
        items = {
            path: item._replace(name=path.removeprefix("model_weights/").removesuffix(":0"))
            for path, item in items.items()
        }
    return items, [_OPTIMIZER]


def of_objects(tree: Hdf5Tree) -> Found:
    """Each object is judged by its own variables, so a layer keeps its weights wherever it hangs."""
    objects: dict[str, dict[str, Tensor]] = {}
    for path, tensor in tree.tensors.items():
        objects.setdefault(_owner(path), {})[path] = tensor
    counting = {owner for owner in objects if f"{owner}/vars/0" in tree.counters}
    matrices = {t.shape for owner in objects.keys() - counting for t in objects[owner].values() if len(t.shape) > 1}

    items: dict[str, Item] = {}
    optimizers: list[str] = []
    for owner, variables in objects.items():
        place, shapes = _portable(owner), [tensor.shape for tensor in variables.values()]
        # An optimizer's first variable counts its steps. Its slots have the shapes of weights, if it has any slots.
        steps = owner in counting and not _LAYER.search(place)
        slots = {shape for shape in shapes if len(shape) > 1}
        role = None
        if steps and ("optimizer" in place or (slots and slots <= matrices)):
            role = Role.OPTIMIZER
            optimizers.append(owner)
        elif _METRIC.search(place) or (_TRACKER.search(place) and shapes == [(), ()]):  # a total and a count
            role = Role.OTHER
        for path, tensor in variables.items():
            items[path] = Item(tensor, role or _role(path, tensor), _portable(path))
    return items, optimizers


def _owner(path: str) -> str:
    return f"/{path}".rpartition("/vars/")[0][1:]


def _portable(path: str) -> str:
    """Some versions of Keras join a path with backslashes on Windows."""
    return path.replace("\\", "/")


def iterations(tree: Hdf5Tree, optimizers: list[str]) -> int | None:
    """The most steps that any optimizer has counted. One that wraps another leaves its own count at 0."""
    firsts = {f"{owner}/vars/0" for owner in optimizers}
    named = re.compile(rf"{_OPTIMIZER}/(.*/)?iter(ations?)?(:0)?")
    return max(
        (count for path, count in tree.counters.items() if path in firsts or named.fullmatch(path)), default=None
    )
