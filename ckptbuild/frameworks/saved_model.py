"""Builds a user's model, restores a checkpoint into it, and saves it as a SavedModel that is then read back.

The request has `input` (the checkpoint's prefix), `label` (its name in messages), `output` and `options`.
"""

import os
from collections import Counter
from typing import Any

__package__ = __name__
__path__ = [os.path.dirname(__file__)]

from . import gin_config, protocol, user_code
from .protocol import Failure, Fields


def export(request: Fields) -> Fields:
    tf, options, output = user_code.tensorflow(), request["options"], request["output"]
    from . import restore

    name = options["model"]
    checkpoint = restore.StoredModel(request["input"], request["label"], options.get("root", "model"))
    gin_config.watch_files()
    build = user_code.function("model", name)
    skipped = gin_config.parse(options)
    model = build()
    if not isinstance(model, tf.__internal__.tracking.Trackable):
        raise Failure(f"{name}: it returns {type(model).__name__}; have it return a Keras model or a tf.Module")
    if not (weights := restore.variables(model)):
        raise Failure(f"{name}: the model has no variables; call it once on an input before returning it")
    checkpoint.restore(model)
    wanted = {path: restore.fingerprint(variable.numpy()) for path, variable in weights.items()}

    try:
        _save(tf, model, output)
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
