"""The averages of `use_ema` in a `.keras` file. They are the optimizer's first slots, and have no names.

Their order is that of the model's trainable variables, which follows the layers' order in `config.json`.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ckptbuild.errors import Error
from ckptbuild.formats.keras.hdf5 import Hdf5Node
from ckptbuild.tensors.checkpoint import Checkpoint, Role

_REMEDY = "export it as a saved_model, or load it in Keras, call optimizer.finalize_variable_values and save it again"
_STATISTICS = {"BatchNormalization": 2, "Normalization": 3}  # how many of a layer's last variables are never trained


def copies(checkpoint: Checkpoint, nodes: Mapping[str, Hdf5Node], config: bytes) -> dict[str, str]:
    """The key of each weight's average."""

    def doubt(fact: str) -> Error:
        return Error(checkpoint.label, f"its optimizer's slots have no names, and {fact}", _REMEDY)

    def variables(group: str) -> list[str]:
        return sorted((key for key in items if key.startswith(f"{group}vars/")), key=lambda key: (len(key), key))

    def trained(layer: Any, group: str) -> Iterator[str]:
        settings = layer["config"]
        if layer["class_name"] in ("Sequential", "Functional"):
            inner = {name: path for path, name in names.items() if path.rsplit("/", 2)[0] == f"{group}layers"}
            for one in (one for one in settings["layers"] if one["class_name"] != "InputLayer"):
                if path := inner.get(one["config"].get("name")):
                    yield from trained(one, path)
        elif settings.get("trainable", True):
            own = [key for key, item in items.items() if key.startswith(group) and item.role is Role.WEIGHT]
            if len(owners := {key.rpartition("vars/")[0] for key in own}) > 1:
                raise doubt(f"the file does not give the order of the weights in '{settings.get('name')}'")
            own = variables(owners.pop()) if own else []
            yield from own[: len(own) - _STATISTICS.get(layer["class_name"], 0)]

    items = checkpoint.items
    if not config:
        if any(item.role is Role.OPTIMIZER and item.tensor.shape for item in items.values()):
            raise doubt("nothing says which are averages")
        return {}
    model = json.loads(config)
    optimizer, place = (model.get("compile_config") or {}).get("optimizer"), "optimizer/"
    if isinstance(optimizer, dict) and "inner_optimizer" in optimizer["config"]:
        optimizer, place = optimizer["config"]["inner_optimizer"], "optimizer/inner_optimizer/"
    if not isinstance(optimizer, dict) or not optimizer["config"].get("use_ema") or not variables(place):
        return {}
    names = {
        path.removesuffix("vars"): node.attributes["name"].data.decode()
        for path, node in nodes.items()
        if path.endswith("/vars") and "name" in node.attributes
    }
    weights = [key for key in trained(model, "") if items[key].tensor.dtype.floating]
    # The count of steps comes first, and then the learning rate unless a schedule gives it.
    slots = variables(place)[1 if isinstance(optimizer["config"]["learning_rate"], dict) else 2 :]
    count = len(slots) - (optimizer["class_name"] == "Nadam")  # it has one scalar beside its slots
    shapes = [[items[key].tensor.shape for key in keys] for keys in (weights, slots[: len(weights)])]
    if not weights or count % len(weights) or shapes[0] != shapes[1]:
        raise doubt("the file does not show which weights were trained")
    return dict(zip(weights, slots, strict=False))
