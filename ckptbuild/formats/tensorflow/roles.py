"""Which tensors of a checkpoint are weights, and what an export calls them."""

import re
from collections.abc import Collection, Mapping

from ckptbuild.formats.tensorflow.objects import ATTRIBUTES, Graph
from ckptbuild.tensors.checkpoint import Item, Role
from ckptbuild.tensors.tensor import Tensor

_OPTIMIZER = "adam|adamw|adamax|nadam|radam|adagrad|adagradda|adadelta|adafactor|ftrl|rmsprop|lamb|lars|lion|sgd"
_SLOT = re.compile(
    rf"((proximal|lazy)?({_OPTIMIZER})(_[a-z]+|weightdecay)?|\w+optimizer|momentum|velocity|accumulator|accum_grad"
    r"|accum_var|linear|rms|mg|m|v|vhat)(_\d+)?",
    re.IGNORECASE,
)
_OPTIMIZER_STATE = re.compile(
    rf"(^|/)(beta[12]_power|current_loss_scale|good_steps)(_\d+)?$|^training(_\d+)?/({_OPTIMIZER})(_\d+)?/",
    re.IGNORECASE,
)
_SETTINGS = {"iter", "iterations", "learning_rate", "lr", "decay", "momentum", "rho", "beta_1", "beta_2"}
_PROGRESS = re.compile(
    r"((global|train|training|current|last|best|val|eval)_)*"
    r"(steps?|epochs?|iter|iterations?|lr|learning_rate|loss|score|metric|acc|accuracy)(_\d+)?"
)
# A Keras metric has one of these variables, and none but these and the next.
_METRIC = {"total", "total_cm", "accumulator", "squared_sum", "true_positives"}
_METRIC_STATE = _METRIC | {
    *("count", "sum", "residual", "total_mse", "num_samples", "intermediate_weights"),
    *("true_negatives", "false_positives", "false_negatives"),
}
# Edges that a Keras model has only once it is compiled or exported.
_COMPILED = {"keras_api", "_compile_metrics", "_compile_loss", "_loss_tracker"}


def by_name(tensors: Mapping[str, Tensor]) -> dict[str, Item]:
    """TF1, where a key is a variable's name."""
    return {key: Item(tensor, _role_by_name(key, tensors), key) for key, tensor in tensors.items()}


def _role_by_name(key: str, tensors: Mapping[str, Tensor]) -> Role:
    tensor = tensors[key]
    scope, slash, last = key.rpartition("/")
    if _is_slot(scope, last, tensors) or key.rpartition("_slot_")[0] in tensors or _OPTIMIZER_STATE.search(key):
        return Role.OPTIMIZER
    if tensor.dtype.kind == "opaque" or (key.endswith(("-keys", "-values")) and _is_table(key, tensors)):
        return Role.OTHER
    if tensor.shape and last != "global_step":
        return Role.WEIGHT
    if slash and last in _SETTINGS and (f"{scope}/iter" in tensors or f"{scope}/iterations" in tensors):
        return Role.OPTIMIZER
    unnamed = tensor.dtype.kind == "int" and re.fullmatch(r"Variable(_\d+)?", last)
    return Role.OTHER if unnamed or last == "global_step" or _PROGRESS.fullmatch(key) else Role.WEIGHT


def _is_slot(scope: str, last: str, tensors: Mapping[str, Tensor]) -> bool:
    """A slot is named for its variable, inside whatever scope the optimizer ran in."""
    if _SLOT.fullmatch(last):
        names = scope.split("/")
        return any("/".join(names[first:]) in tensors for first in range(min(len(names), 8)))
    if scope not in tensors or re.search("average|ema", last, re.IGNORECASE):
        return False
    # An optimizer with a name of its own still leaves a pair, each shaped like the variable.
    first = f"{scope}/{last.removesuffix('_1')}"
    return all(key in tensors and tensors[key].shape == tensors[scope].shape for key in (first, f"{first}_1"))


def _is_table(key: str, tensors: Collection[str]) -> bool:
    """A hash table's rows are in no fixed order, so they cannot be averaged."""
    return all(f"{key.rpartition('-')[0]}-{half}" in tensors for half in ("keys", "values"))


def by_graph(tensors: Mapping[str, Tensor], graph: Graph) -> dict[str, Item]:
    """TF2, where a key is only the first path that led to a variable."""
    state = _state(graph)
    edges = {child: name for name, child in reversed(graph.nodes[0].children.items())}
    items: dict[str, Item] = {}
    taken: set[str] = set()
    for key, tensor in tensors.items():
        index = graph.node_of(key)
        path, found, attribute = key.rpartition(ATTRIBUTES)
        path = graph.paths.get(-1 if index is None else index, path.removesuffix("/"))
        name = key if not found else path if attribute == "VARIABLE_VALUE" else f"{path}/{attribute}".lstrip("/")
        name = key if not name or name in taken or name in tensors else name
        taken.add(name)
        alias = "" if index is None else graph.nodes[index].attributes[0][1]

        if index is None:  # saved by code of the user's own
            role = Role.OPTIMIZER if "/.OPTIMIZER_SLOT/" in key else _role_by_name(key, tensors)
        elif index in graph.slots or not (index in graph.outside or index in graph.borrowed):
            role = Role.OPTIMIZER
        elif index in state or tensor.dtype.kind == "opaque" or alias.endswith("seed_generator_state"):
            role = Role.OTHER
        elif index in edges and not tensor.shape:
            role = Role.OTHER if not tensor.dtype.floating or _PROGRESS.fullmatch(edges[index]) else Role.WEIGHT
        else:
            role = Role.OTHER if attribute != "VARIABLE_VALUE" and _is_table(key, tensors) else Role.WEIGHT
        items[key] = Item(tensor, role, name, alias=alias)
    return items


def _state(graph: Graph) -> set[int]:
    """The variables of metrics and of random generators, and the counts of saves."""
    found = set()
    for index, node in enumerate(graph.nodes):
        if node.children:
            variables = {name: child for name, child in node.children.items() if graph.nodes[child].attributes}
            found |= {variables[name] for name in ("save_counter", "_state_var") if name in variables}
            if index and variables.keys() <= _METRIC_STATE and variables.keys() & _METRIC:
                found.update(variables.values())
    return found


def structural(items: Mapping[str, Item], graph: Graph, chosen: Collection[str]) -> list[str]:
    """What else a restore looks for in the objects that hold the chosen weights, and the count of saves."""
    weights = {graph.node_of(key) for key in chosen if items[key].role is Role.WEIGHT}
    tops = graph.nodes[0].children

    def inside(start: int) -> set[int]:
        return graph.reach([start], lambda name, child: child > 0 and child in graph.outside and name not in _COMPILED)

    needed = {tops[name] for name in ("save_counter",) if name in tops}
    # A root with weights of its own is the model. Any other holds models beside the trainer's things.
    for start in set(tops.values()) & graph.outside if weights.isdisjoint(tops.values()) else [0]:
        if not weights.isdisjoint(found := inside(start)):
            needed |= found
    return [key for key, item in items.items() if item.role is Role.OTHER and graph.node_of(key) in needed]
