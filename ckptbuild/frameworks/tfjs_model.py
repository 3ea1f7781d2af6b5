"""Converts a SavedModel to a TF.js graph model with tensorflowjs, and runs the two side by side.

The request has `input`, `output` and `options`.
"""

import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
import types
from pathlib import Path
from typing import Any

__package__ = __name__
__path__ = [os.path.dirname(__file__)]

from . import protocol
from .protocol import Failure, Fields, line

# How far a prediction may be from TensorFlow's, as a share of the output's largest value.
_TOLERANCE = {None: 1e-3, "uint16": 1e-2, "float16": 2e-2, "uint8": 0.2}
_BATCH = 2
_SIZES = (8, 32, 64, 224)  # tried in turn for the other dimensions that a signature leaves open
_TRIALS = 3


class Unchecked(Exception):
    """Why the two models cannot be compared."""


def _converter() -> Any:
    """tensorflowjs's SavedModel converter, without the JAX, TF Hub and decision forests that its package imports."""
    for name in ("tensorflowjs", "tensorflow"):
        protocol.require(name, "tfjs")
    # With oneDNN, TensorFlow fuses operations, such as a matmul and a tanh, into kernels that TF.js lacks.
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    for name in ("tensorflowjs", "tensorflowjs.converters"):
        spec = importlib.util.find_spec(name)
        assert spec
        sys.modules[name] = importlib.util.module_from_spec(spec)  # its __init__ is never run
    for name in ("tensorflow_decision_forests", "tensorflow_hub"):
        sys.modules[name] = types.ModuleType(name)
    return importlib.import_module("tensorflowjs.converters.tf_saved_model_conversion_v2")


def _guard_weights(writer: Any, kept: list[str]) -> None:
    """Mend what tensorflowjs gets wrong in silence: it wraps int64, and quantises what no range can hold."""
    import numpy as np

    convert, quantize = writer._auto_convert_weight_entry, writer._quantize_entry

    def convert_entry(entry: dict[str, Any]) -> None:
        data = np.asarray(entry["data"])
        if data.dtype == np.int64:
            # The extremes of int64 stand for "no bound", as those of int32 do.
            bounded = (data > -(2**63) + 1) & (data < 2**63 - 1)
            entry["data"] = np.asarray(data.clip(-(2**31), 2**31 - 1))
            if (entry["data"] != data)[bounded].any():
                raise Failure(f"'{entry['name']}' holds a number beyond TF.js's int32; keep it out of the model")
        convert(entry)

    def quantize_entry(entry: dict[str, Any], dtype: Any) -> Any:
        data = entry["data"]
        if data.dtype != np.float32 or data.size < 2:  # a lone constant, such as an epsilon, would save nothing
            return entry
        if np.abs(data).max() < (65520 if dtype == np.float16 else np.inf):
            return quantize(entry, dtype)
        kept.append(entry["name"])
        return entry

    writer._auto_convert_weight_entry, writer._quantize_entry = convert_entry, quantize_entry


def _signature(model: Any) -> str:
    names: list[str] = sorted(model.signatures)
    if "serving_default" in names:
        return "serving_default"
    if len(names) != 1:
        found = f"the signatures {', '.join(names)}" if names else "no signature"
        raise Failure(f"the SavedModel has {found}; save it with one named 'serving_default'")
    return names[0]


def _run_tensorflow(function: Any) -> tuple[list[list[Any]], list[list[Any]]]:
    """Seeded inputs that the model accepts, and its outputs for them, each in the order of the graph's own."""
    import numpy as np
    import tensorflow as tf

    signature = function.structured_input_signature
    specs = tf.nest.flatten(signature, expand_composites=True)
    for tensor in (*specs, *function.outputs):
        if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
            raise Unchecked(f"it takes or gives {tensor.dtype.name} tensors")
    random = np.random.default_rng(0)

    def sample(spec: Any, size: int) -> Any:
        sides = spec.shape.as_list() if spec.shape.rank is not None else [None]
        shape = [side if side is not None else size if axis else _BATCH for axis, side in enumerate(sides)]
        numbers = random.random(shape) if spec.dtype.is_floating else random.integers(0, 2, shape)
        return numbers.astype(spec.dtype.as_numpy_dtype)

    def call(inputs: list[Any]) -> list[Any]:
        args, keywords = tf.nest.pack_sequence_as(signature, list(map(tf.constant, inputs)), expand_composites=True)
        return [output.numpy() for output in tf.nest.flatten(function(*args, **keywords), expand_composites=True)]

    for size in _SIZES:
        trials = [[sample(spec, size) for spec in specs] for _ in range(_TRIALS)]
        try:
            expected = [call(inputs) for inputs in trials]
        except tf.errors.OpError:
            traceback.print_exc()
            continue
        if not all(_distance(a, b) < 1e-5 for a, b in zip(expected[0], call(trials[0]), strict=True)):
            raise Unchecked("its predictions differ from one call to the next")
        return trials, expected
    raise Unchecked("the SavedModel refuses random inputs")


def _run_node(function: Any, trials: list[list[Any]], folder: Path, document: dict[str, Any]) -> Any:
    # The converter drops inputs that are unused, and may give the rest other names.
    names = {fields["name"]: name for name, fields in document["signature"].get("inputs", {}).items()}

    def fields(array: Any) -> dict[str, Any]:
        dtype = {"b": "bool", "i": "int32", "u": "int32"}.get(array.dtype.kind, "float32")
        return {"dtype": dtype, "shape": array.shape, "values": array.astype(dtype).ravel().tolist()}

    feeds = [
        {names[slot.name]: fields(x) for slot, x in zip(function.inputs, inputs, strict=False) if slot.name in names}
        for inputs in trials
    ]
    with tempfile.TemporaryDirectory() as temporary:
        request, result = Path(temporary, "request.json"), Path(temporary, "result.json")
        outputs = [output.name for output in function.outputs]
        request.write_text(json.dumps({"model": str(folder), "outputs": outputs, "trials": feeds}))
        code = subprocess.call(["node", Path(__file__).with_name("tfjs_predict.cjs"), request, result])
        answer = json.loads(result.read_bytes()) if code == 0 else {"error": f"Node exited with status {code}"}
    if "absent" in answer:
        raise Unchecked("Node does not find TF.js; in the project's folder, run: npm install @tensorflow/tfjs")
    if "error" in answer:
        raise Failure(f"the converted model fails in TF.js ({line(answer['error'])}); replace the layer at fault")
    return answer["predictions"]


def _distance(wanted: Any, got: Any) -> float:
    """The largest difference as a share of the largest value; infinite where only one side is not a finite number."""
    import numpy as np

    wanted, got = np.asarray(wanted, np.float64), np.asarray(got, np.float64)
    finite = np.isfinite(wanted)
    if wanted.shape != got.shape or not np.isfinite(got[finite]).all():
        return np.inf
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return np.inf
    return float(np.abs(wanted[finite] - got[finite]).max(initial=0) / np.abs(wanted[finite]).max(initial=1e-4))


def _check(function: Any, folder: Path, document: dict[str, Any], form: str | None) -> float:
    """The distance between the two models' predictions."""
    import numpy as np
    import tensorflow as tf

    if not shutil.which("node"):
        raise Unchecked("Node is not installed")
    trials, expected = _run_tensorflow(function)
    predictions = _run_node(function, trials, folder, document)
    named = sorted(function.structured_outputs.items())
    names = [name for name, output in named for _ in tf.nest.flatten(output, expand_composites=True)]
    distances = []
    for index, (name, output) in enumerate(zip(names, function.outputs, strict=True)):
        if form and not output.dtype.is_floating:
            continue  # quantisation may fairly tip a choice, such as an argmax
        pairs = [(wanted[index], got[index]) for wanted, got in zip(expected, predictions, strict=True)]
        for wanted, got in pairs:
            if list(wanted.shape) != got["shape"]:
                raise Failure(f"'{name}' is {got['shape']} in TF.js, but {list(wanted.shape)} in TensorFlow")
        distance = _distance(
            np.concatenate([wanted.ravel() for wanted, _ in pairs]),
            [float(text) for _, got in pairs for text in got["values"]],
        )
        if distance > _TOLERANCE[form]:
            fact = f"is off by {distance:.2%}" if distance < np.inf else "has NaNs or infinities of its own"
            remedy = (
                "choose a finer 'quantize', or none" if form and distance < np.inf else "replace the layer at fault"
            )
            raise Failure(f"the converted model does not match the SavedModel: in TF.js '{name}' {fact}; {remedy}")
        distances.append(distance)
    if not distances:
        raise Unchecked("it runs, but its outputs are all integers, which quantisation may change")
    return max(distances)


def convert(request: Fields) -> Fields:
    source, folder, options = request["input"], Path(request["output"]), request["options"]
    converter, form = _converter(), options.get("quantize")
    import tensorflow as tf

    kept: list[str] = []
    _guard_weights(converter.write_weights, kept)
    model = tf.saved_model.load(source, ["serve"])
    signature = _signature(model)
    converter.convert_tf_saved_model(
        source,
        str(folder),
        signature_def=signature,
        quantization_dtype_map={form: True} if form else None,
        strip_debug_ops=True,
        weight_shard_size_bytes=options.get("shard_size") or 4 << 20,
        control_flow_v2=True,
    )
    # Protocol buffers give their maps in another order each time.
    document = json.loads((folder / "model.json").read_bytes())
    (folder / "model.json").write_text(json.dumps(document, sort_keys=True, separators=(",", ":"), allow_nan=False))

    notices, details = [], {}
    if kept:
        notices.append(f"kept as float32, for a NaN, an infinity or a value beyond {form}: {', '.join(kept[:5])}")
    try:
        details["prediction_error"] = float(f"{_check(model.signatures[signature], folder, document, form):.2g}")
    except Unchecked as reason:
        notices.append(f"the converted model was not checked against the SavedModel: {reason}")
    return {"notices": notices, "inputs": [], "details": details}


if __name__ == "__main__":
    protocol.answer(convert, lambda error: f"tensorflowjs cannot convert the SavedModel: {line(error)}")
