"""What keras.callbacks.OrbaxCheckpoint saves. Keras runs in a process of its own, since it needs the JAX backend."""

import os
import subprocess
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.slow

TRAINER = """
import os
import keras
import numpy as np

layers = keras.layers
model = keras.Sequential([keras.Input((2,)), layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.1)])
model.compile("adam", "mse", metrics=["mae"])


def note(epoch, logs):
    np.savez(f"expected-{epoch}.npz", **{weight.path.replace("/", "."): weight.numpy() for weight in model.weights})


callbacks = [
    keras.callbacks.OrbaxCheckpoint(os.path.abspath("whole"), max_to_keep=2),
    keras.callbacks.OrbaxCheckpoint(os.path.abspath("weights"), max_to_keep=2, save_weights_only=True),
    keras.callbacks.LambdaCallback(on_epoch_end=note),
]
model.fit(np.arange(8.0).reshape(4, 2), np.ones((4, 3)), epochs=2, verbose=0, callbacks=callbacks)
"""


def test_the_weights_are_averaged_without_the_optimizer_metrics_or_seeds(project):
    subprocess.run(
        [sys.executable, "-c", TRAINER], cwd=project.root, env=os.environ | {"KERAS_BACKEND": "jax"}, check=True
    )
    first, second = (np.load(project / f"expected-{epoch}.npz") for epoch in range(2))
    expected = {name: ((first[name].astype("f8") + second[name]) / 2).astype("f4") for name in first}
    for run in ("whole", "weights"):
        project.run("average", run, "-o", f"{run}.npz")
        result = {name.partition("variables.")[2]: array for name, array in np.load(project / f"{run}.npz").items()}
        np.testing.assert_equal(result, expected)
    assert list(np.load(project / "whole.npz")) == list(np.load(project / "weights.npz"))
    assert "optimizer 10 tensors" in " ".join(project.run("inspect", "whole/1").out.split())
