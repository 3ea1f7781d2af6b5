"""Builds a user's PyTorch module, loads the weights, exports it to ONNX, and runs the two side by side.

The request has `input` (a flat state dict), `label` (its name in messages), `output` and `options`.
"""

import os
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

__package__ = __name__
__path__ = [os.path.dirname(__file__)]

from . import comparison, gin_config, protocol, user_code
from .comparison import Outputs
from .protocol import Failure, Fields, line

# How far a prediction may be from the module's, as a share of the output's largest value.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2

Inputs = tuple[Any, ...]


def _tensors(tree: Any) -> list[Any]:
    import torch

    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _mapped(inputs: Inputs, change: Any = lambda tensor: tensor) -> Inputs:
    """Always a copy: a module may write to its inputs, and the exporter takes one tensor given twice for one input."""
    import torch

    return tuple(torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: change(x.detach()).clone(), inputs))


def _load(module: Any, path: str, label: str) -> list[str]:
    """Strictly, though of weights that the module ties the checkpoint may hold only one. Returns the notices."""
    import torch

    stored = torch.load(path, weights_only=True, mmap=True)
    try:
        missing, unexpected = module.load_state_dict(stored, strict=False)
    except RuntimeError as error:
        raise Failure(
            f"{label}: {line(error).partition(': ')[2].rstrip('.')}; build the model as it was trained"
        ) from None
    own = module.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in stored if name in own}
    missing = [name for name in missing if id(own.get(name)) not in loaded]
    facts = [
        f"{fact} '{names[0]}'" + (f" and {len(names) - 1} more" if names[1:] else "")
        for fact, names in (("it lacks the model's", missing), ("the model has no place for", unexpected))
        if names
    ]
    if facts:
        raise Failure(f"{label}: {', and '.join(facts)}; correct the model, or set 'key', 'rename' or 'exclude'")
    rounded = []
    for name in sorted(stored.keys() & own.keys()):
        value, wanted = own[name].detach(), stored[name]
        if not torch.isclose(value, wanted.to(value), rtol=0, atol=0, equal_nan=True).all():
            raise Failure(f"{label}: '{name}' has other values once it is loaded; tie only weights that are equal")
        if value.element_size() < wanted.element_size() and value.is_floating_point():
            rounded.append(name)
    return [f"the model's type rounds {len(rounded)} of the weights, such as '{rounded[0]}'"] if rounded else []


def _batch(inputs: Inputs) -> int:
    """The first axis of the first tensor that has one. An input with another length there has no batch axis."""
    if not (sizes := [len(tensor) for tensor in _tensors(inputs) if tensor.ndim]):
        raise Failure("dynamic_batch: no example input has an axis; remove 'dynamic_batch'")
    return sizes[0]


def _with_batch(inputs: Inputs, size: int) -> Inputs:
    batch = _batch(inputs)
    return _mapped(inputs, lambda x: x[[row % batch for row in range(size)]] if x.shape[:1] == (batch,) else x)


def _predict(module: Any, inputs: Inputs) -> Outputs:
    """By the names that the outputs get in ONNX."""
    import torch

    with torch.no_grad():
        result = module(*_mapped(inputs))
    if not (tensors := _tensors(result)):
        raise Failure(f"the model returns {type(result).__name__}; have it return tensors")
    names = [f"output_{index}" for index in range(len(tensors))] if tensors[1:] else ["output"]
    if isinstance(result, Mapping) and all(isinstance(value, torch.Tensor) for value in result.values()):
        names = list(map(str, result))
    return {
        name: (x.double() if x.is_floating_point() else x).numpy(force=True)
        for name, x in zip(names, tensors, strict=True)
    }


def _trials(module: Any, example: Inputs, dynamic: bool) -> list[tuple[Inputs, Outputs]]:
    """The example, and inputs that the exporter never sees: an example of zeros would hide most faults."""
    import torch

    def shaken(inputs: Inputs) -> Inputs:
        return _mapped(inputs, lambda x: x + torch.rand_like(x) if x.is_floating_point() else x)

    trials = [(example, _predict(module, example))]
    for size in (1, 3) if dynamic else ():
        inputs = _with_batch(example, size)
        try:
            trials.append((inputs, _predict(module, inputs)))
        except Exception as error:
            raise Failure(f"dynamic_batch: the model refuses a batch of {size}: {user_code.explain(error)}") from error
    for inputs in [shaken(inputs) for inputs, _ in trials]:
        try:
            trials.append((inputs, _predict(module, inputs)))
        except Exception:  # a module may refuse what its author did not give
            traceback.print_exc()
    return trials


def _export(module: Any, example: Inputs, names: list[str], options: Fields) -> Any:
    import torch

    inputs, shapes, opset = _mapped(example), None, options["opset"]
    if options["dynamic_batch"]:
        if _batch(example) == 1:  # the exporter takes a length of 1 for a constant
            inputs = _with_batch(example, 2)
        batched = [_batch(example) in x.shape[:1] for x in _tensors(example)]
        collection, axis = torch.export.ShapesCollection(), torch.export.Dim("batch")
        for tensor in (x for x, wanted in zip(_tensors(inputs), batched, strict=True) if wanted):
            collection[tensor] = {0: axis}
        shapes = collection.dynamic_shapes(module, inputs)
    try:
        program = torch.onnx.export(
            module, inputs, dynamo=True, output_names=names, opset_version=opset, dynamic_shapes=shapes, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        raise Failure(f"PyTorch cannot export the model: {user_code.explain(error.__cause__ or error)}") from error
    # The exporter only logs what it cannot grant.
    model = program.model
    if opset and (made := model.opset_imports[""]) != opset:
        raise Failure(f"opset: PyTorch cannot write this model in opset {opset}; set it to {made}, or remove it")
    if shapes and all(value.shape.is_static() for value in model.graph.inputs):
        raise Failure("dynamic_batch: the model's code fixes the batch size; correct it, or remove 'dynamic_batch'")
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program


def _save(program: Any, output: Path) -> Path:
    """Only a folder can be published at once with its external data."""
    if output.suffix.lower() != ".onnx":
        output.mkdir()
        program.save(output / "model.onnx", external_data=True)
        return output / "model.onnx"
    program.save(output, external_data=False)
    if Path(f"{output}.data").exists():
        raise Failure("the model is too large for one ONNX file; give 'output' a folder, with no suffix")
    return output


def _check(path: Path, trials: list[tuple[Inputs, Outputs]], again: Outputs, tolerance: float) -> float:
    protocol.require("onnxruntime", "onnx")
    import onnxruntime

    expected = [outputs for _, outputs in trials]
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        slots, names = [slot.name for slot in session.get_inputs()], list(again)
        feeds = (dict(zip(slots, (x.numpy(force=True) for x in _tensors(inputs)), strict=True)) for inputs, _ in trials)
        found = [dict(zip(names, session.run(names, feed), strict=True)) for feed in feeds]
    except Exception as error:
        fact = f"the converted model fails in onnxruntime ({line(error)})"
        raise Failure(f"{fact}; replace the layer at fault, or build the model in float32") from error
    comparison.require_repeatable(expected[0], again)
    sides = "the module", "onnxruntime"
    return comparison.largest_difference(expected, found, tolerance, sides=sides, quantised=False)


def export(request: Fields) -> Fields:
    for name in ("torch", "onnxscript"):
        protocol.require(name, "onnx")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")  # a trainer may hold the GPU
    import torch

    options, name = request["options"], request["options"]["model"]
    torch.manual_seed(0)
    gin_config.watch_files()
    build = user_code.function("model", name)
    skipped = gin_config.parse(options)
    match build():
        case (torch.nn.Module() as module, tuple() as example):
            notices = [*gin_config.report(skipped), *_load(module, request["input"], request["label"])]
        case _:
            raise Failure(f"{name}: it must return a module and a tuple of example inputs, as in 'return model, (x,)'")
    module.eval()
    trials = _trials(module, example, options["dynamic_batch"])
    again = _predict(module, example)
    path = _save(_export(module, example, list(again), options), Path(request["output"]))
    half = any(x.is_floating_point() and x.element_size() < 4 for x in module.parameters())
    tolerance = _HALF_TOLERANCE if half else _TOLERANCE
    answer = comparison.checked("the module", lambda: _check(path, trials, again, tolerance), notices)
    return answer | {"inputs": user_code.inputs()}


if __name__ == "__main__":
    protocol.answer(export, user_code.explain)
