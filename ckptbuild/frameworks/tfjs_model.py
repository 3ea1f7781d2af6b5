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
import types
from pathlib import Path
from typing import Any

__package__ = __name__
__path__ = [os.path.dirname(__file__)]

from . import comparison, protocol
from .comparison import Unchecked
from .protocol import Failure, Fields, line

# How far a prediction may be from TensorFlow's, as a share of the output's largest value.
_TOLERANCE = {None: 1e-3, "uint16": 1e-2, "float16": 2e-2, "uint8": 0.2}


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


def _check(function: Any, folder: Path, document: dict[str, Any], form: str | None) -> float:
    """The distance between the two models' predictions."""
    import numpy as np

    if not shutil.which("node"):
        raise Unchecked("Node is not installed")
    trials, expected = comparison.run_signature(function)
    found = [
        {
            name: np.array(got["values"], float).reshape(got["shape"])
            for name, got in zip(expected[0], outputs, strict=True)
        }
        for outputs in _run_node(function, trials, folder, document)
    ]
    sides = "the SavedModel", "TF.js"
    return comparison.largest_difference(expected, found, _TOLERANCE[form], sides=sides, quantised=bool(form))


def convert(request: Fields) -> Fields:
    source, folder, options = request["input"], Path(request["output"]), request["options"]
    converter, form = _converter(), options.get("quantize")
    import tensorflow as tf

    kept: list[str] = []
    _guard_weights(converter.write_weights, kept)
    model = tf.saved_model.load(source, ["serve"])
    signature = comparison.serving_signature(model)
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

    notices = []
    if kept:
        notices.append(f"kept as float32, for a NaN, an infinity or a value beyond {form}: {', '.join(kept[:5])}")
    function = model.signatures[signature]
    return comparison.checked("the SavedModel", lambda: _check(function, folder, document, form), notices)


if __name__ == "__main__":
    protocol.answer(convert, lambda error: f"tensorflowjs cannot convert the SavedModel: {line(error)}")
