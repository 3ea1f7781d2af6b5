"""Builds a user's model, restores a checkpoint into it, and saves it as a SavedModel that is then read back.

The request has `input` (a checkpoint's prefix or a Keras file), its `format`, `label` (its name in messages), `shapes`
(of its weights), `copies` (the key of each weight's EMA copy, in a checkpoint), `output` and `options`.
"""

import os
import random
import uuid
from collections import Counter
from pathlib import Path
from typing import Any

__package__ = __name__
__path__ = [os.path.dirname(__file__)]

from . import gin_config, protocol, user_code
from .protocol import Failure, Fields


def export(request: Fields) -> Fields:
    options, output, label = request["options"], request["output"], request["label"]
    if not options["model"] and (request["format"] != "keras" or options["gin"] or options["bindings"]):
        raise Failure(f"{label}: a SavedModel of it needs 'model'; name the function that builds the model")
    tf = user_code.tensorflow()
    from . import restore

    _make_repeatable()
    name, stored, skipped = options["model"] or label, _open(request), gin_config.Skipped()
    if options["model"]:
        gin_config.watch_files()
        build = user_code.function("model", name)
        skipped = gin_config.parse(options)
        model = build()
        if not isinstance(model, tf.__internal__.tracking.Trackable):
            raise Failure(f"{name}: it returns {type(model).__name__}; have it return a Keras model or a tf.Module")
        if not restore.variables(model):
            raise Failure(f"{name}: the model has no variables; call it once on an input before returning it")
        stored.restore(model)
    else:
        model = stored.load()
    weights = restore.variables(model)
    wanted = {path: restore.fingerprint(variable.numpy()) for path, variable in weights.items()}

    try:
        _save(tf, model, output)
        _name_by_content(Path(output, "fingerprint.pb"))
        loaded = tf.saved_model.load(output)
    except Exception as error:
        raise Failure(f"{name}: TensorFlow cannot save the model: {user_code.explain(error)}") from error
    notices = gin_config.report(skipped)
    if late := sorted(restore.variables(model).keys() - weights.keys()):
        raise Failure(f"{name}: '{late[0]}' is made only as the model is saved; call it once before returning it")
    # A SavedModel keeps its variables under other paths, so they are known by their values.
    found = Counter(restore.fingerprint(variable.numpy()) for variable in restore.variables(loaded).values())
    for path, fingerprint in wanted.items():
        found[fingerprint] -= 1
        if found[fingerprint] < 0:
            raise Failure(f"{name}: '{path}' is not as restored in the SavedModel; keep saving from changing it")
    if not loaded.signatures:
        notices.append("the SavedModel has no signature to serve; give the model one tf.function with input_signature")
    details = {"variables": len(wanted), "signatures": sorted(loaded.signatures)}
    return {"notices": notices, "inputs": user_code.inputs(), "details": details}


def _open(request: Fields) -> Any:
    path, label, options = request["input"], request["label"], request["options"]
    if request["format"] != "keras":
        from .restore import StoredModel

        return StoredModel(path, label, options["root"], request["copies"])
    from .keras_files import KerasFile

    if options["root"] not in ("model", "."):
        raise Failure(f"{label}: a Keras file holds one model; remove 'root'")
    return KerasFile(path, label, request["shapes"], ema=options["ema_weights"])


def _make_repeatable() -> None:
    """The same inputs give the same bytes, so that what is made from them stays fresh."""
    from tensorflow.python.framework.func_graph import FuncGraph

    # Keras draws a layer's seed from here, and saves it. TensorFlow's own seed stays unset: it would be written into
    # each random op, which would then draw the same numbers in every process that serves the model.
    random.seed(0)

    # A traced function lists its variables in the order of their addresses, and Keras saves that list.
    listed = FuncGraph.variables

    def in_order(graph: Any, variables: Any) -> None:
        listed.fset(graph, sorted(variables, key=lambda variable: str(getattr(variable, "_unique_id", ""))))

    FuncGraph.variables = listed.setter(in_order)


def _name_by_content(file: Path) -> None:
    """TensorFlow gives each save a random id, beside the hashes of its graph and its variables."""
    if not file.is_file():
        return
    from tensorflow.core.protobuf.fingerprint_pb2 import FingerprintDef

    fingerprint = FingerprintDef.FromString(file.read_bytes())
    if getattr(fingerprint, "uuid", ""):
        fingerprint.ClearField("uuid")
        fingerprint.uuid = str(
            uuid.uuid5(uuid.NAMESPACE_OID, fingerprint.SerializeToString(deterministic=True).hex()).int
        )
        file.write_bytes(fingerprint.SerializeToString(deterministic=True))


def _save(tf: Any, model: Any, output: str) -> None:
    from .restore import is_a

    if is_a(model, "keras", "Model"):
        model.export(output)
    elif is_a(model, "tf_keras", "Model"):
        model.save(output, save_format="tf", include_optimizer=False)
    else:
        tf.saved_model.save(model, output)


if __name__ == "__main__":
    protocol.answer(export, user_code.explain)
