"""Converts a SavedModel to LiteRT's format with TensorFlow, and runs the two side by side.

The request has `input`, `output` and `options`.
"""

import os
import re
from pathlib import Path
from typing import Any

__package__ = __name__
__path__ = [os.path.dirname(__file__)]

from . import comparison, protocol, user_code
from .protocol import Failure, Fields, line

# How far a prediction may be from TensorFlow's, as a share of the output's largest value.
_TOLERANCE = {None: 1e-3, "float16": 2e-2, "int8": 0.2}


def _check(tf: Any, function: Any, signature: str, path: str, form: str | None) -> float:
    protocol.require("ai_edge_litert", "tflite")
    from ai_edge_litert.interpreter import Interpreter

    try:
        runner = Interpreter(path).get_signature_runner(signature)
        trials, expected = comparison.run_signature(function)
        names = function._arg_keywords  # of its flat inputs, which LiteRT knows by the same
        found = [runner(**dict(zip(names, inputs, strict=True))) for inputs in trials]
    except (RuntimeError, ValueError) as error:
        raise Failure(f"the converted model fails in LiteRT ({line(error)}); replace the layer at fault") from error
    sides = "the SavedModel", "LiteRT"
    return comparison.largest_difference(expected, found, _TOLERANCE[form], sides=sides, quantised=bool(form))


def convert(request: Fields) -> Fields:
    protocol.require("tensorflow", "tflite")
    tf, source, output = user_code.tensorflow(), request["input"], request["output"]
    form = request["options"]["quantize"]
    model = tf.saved_model.load(source, ["serve"])
    signature = comparison.serving_signature(model)
    converter = tf.lite.TFLiteConverter.from_saved_model(source, signature_keys=[signature])
    if form:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16] if form == "float16" else []
    Path(output).write_bytes(converter.convert())
    return comparison.checked(
        "the SavedModel", lambda: _check(tf, model.signatures[signature], signature, output, form)
    )


def _explain(error: BaseException) -> str:
    """The converter's message is pages of stack traces, with the operations at fault among them."""
    if operations := sorted(set(re.findall(r"'tf\.(\w+)' op", str(error)))):
        looping = any(name.startswith("TensorList") for name in operations)
        remedy = "give a recurrent model a fixed batch size, or unroll it" if looping else "replace the layer at fault"
        return f"LiteRT has no built-in form of {', '.join(operations)}; {remedy}"
    return f"TensorFlow cannot convert the SavedModel: {line(error)}"


if __name__ == "__main__":
    protocol.answer(convert, _explain)
