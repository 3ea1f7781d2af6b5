"""Merges with a base, and folds of an adapter."""

import json
import sys
from pathlib import Path

from data import Data

from rows.entrants import Entrant, Row, interfaces, script

WEIGHTS = [0.5, 0.3, 0.4]
METHODS = {  # the keys, and the goal against mergekit
    "task_arithmetic": ({}, 12),
    "slerp": ({"t": 0.3}, 12),
    "model_stock": ({}, 8),
    "dare_ties": ({"density": 0.3}, 15),
    "ties": ({"density": 0.3}, 25),
}


def merge(model, method, each_way=False):
    """The first checkpoint is the base."""
    data, (parameters, goal) = Data(model, "bfloat16", "llama", 4), METHODS[method]
    base, *tuned = data.paths
    inputs, keys = (tuned[:2], {}) if method == "slerp" else (tuned, {"base": base})
    models = [{"model": path} for path in inputs]
    if method not in ("slerp", "model_stock"):
        keys["weights"] = WEIGHTS
        models = [one | {"parameters": {"weight": own}} for one, own in zip(models, WEIGHTS, strict=True)]
    config = {"merge_method": method, "models": models, "parameters": parameters, "dtype": data.dtype}
    config["base_model"] = keys.get("base", tuned[0])
    flags = "--async-write", "--no-write-model-card", "--no-copy-tokenizer"
    command = [Path(sys.executable).with_name("mergekit-yaml"), "merge.yaml", "out", *flags]
    peer = Entrant("mergekit", command, {"merge.yaml": json.dumps(config)}, goal, copies=4)
    ours = interfaces("average", inputs, "", method=method, **keys, **parameters)
    return Row(f"merge by {method}", data, ours if each_way else ours[:1], [peer])


def fold(model, each_way=False):
    ours = interfaces("export", "run/adapter", "", base="run/base", format="safetensors")
    command = script("torch_fold.py", "out.safetensors", "run/base", "run/adapter")
    peer = Entrant("torch addmm loop", command, {}, 3, copies=2)
    return Row("fold of rank 16", Data(model, "bfloat16", "lora", 1), ours if each_way else ours[:1], [peer])


def rows():
    yield from (merge("360M", method, each_way=method == "task_arithmetic") for method in METHODS)
    yield from (merge("135M", method) for method in METHODS)
    yield merge("tiny", "task_arithmetic", each_way=True)
    yield from (fold("360M", each_way=True), fold("1.1B"), fold("tiny", each_way=True))
