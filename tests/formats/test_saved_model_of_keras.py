"""SavedModels of what `model.fit` writes, judged by TensorFlow against the model in memory."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
NET = """
    import {library} as keras


    def create(depth=2, **optimizer):
        layers = keras.layers
        stack = [layers.Dense(3, "tanh") for _ in range(depth)] + [layers.Dropout(0.5), layers.BatchNormalization()]
        model = keras.Sequential([keras.Input((3,)), *stack])
        optimizer = optimizer or dict(use_ema=True, ema_momentum=0.5)
        model.compile(keras.optimizers.SGD(0.1, **optimizer), "mse", run_eagerly=True)
        return model


    def shallow():
        return create(1)
"""


def trained(project, library="keras", **options):
    project.write("net.py", NET.format(library=library))
    model = runpy.run_path(project / "net.py")["create"](**options)
    for _ in range(3):
        model.train_on_batch(X, X + 1)
    return model


def declare(project, source, keys=""):
    project.manifest(f"exports: {{saved: {{from: ./{source}, format: saved_model, {keys}}}}}")


def served(project):
    loaded = tf.saved_model.load(project / "build/saved")
    (output,) = loaded.signatures["serving_default"](tf.constant(X)).values()
    return output.numpy()


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_keras_file_needs_no_code_and_gives_the_same_bytes_twice(project, library):
    model = trained(project, library)
    model.save(str(project / "a.keras"))
    declare(project, "a.keras")
    project.build()
    np.testing.assert_allclose(served(project), model(X), atol=1e-6)
    first = files(project / "build/saved")
    assert project.states("-B") == {"saved": "built"}
    assert files(project / "build/saved") == first
    assert tf.saved_model.experimental.read_fingerprint(str(project / "build/saved")).singleprint()


def test_an_average_of_weights_files_needs_the_code(project):
    model, history = trained(project), []
    for step in (1, 2):
        model.train_on_batch(X, X + 1)
        model.save_weights(project.path(f"run/step-{step}.weights.h5"))
        history.append(model.get_weights())
    text = "averages: {mean: {from: ./run}}\nexports: {saved: {from: mean, format: saved_model, %s}}"
    project.manifest(text % "model: 'net.py:create'")
    project.build()
    model.set_weights([sum(values) / 2 for values in zip(*history, strict=True)])
    np.testing.assert_allclose(served(project), model(X), atol=1e-5)
    project.manifest(text % "model: 'net.py:shallow'")
    assert "the model has no variable for its weight" in project.failure()
    project.manifest(text % "")
    assert "it holds only weights" in project.failure()


@pytest.mark.parametrize("name", ["a.keras", "a.weights.h5", "run"])
def test_ema_weights(project, name):
    model = trained(project)
    model.save(project / "a.keras")
    model.save_weights(project / "a.weights.h5")
    tf.train.Checkpoint(model=model).save(project / "run/ckpt")
    declare(project, name, "ema_weights: true" + ("" if name == "a.keras" else ", model: 'net.py:create'"))
    project.build()
    assert not np.allclose(served(project), model(X), atol=1e-3)
    model.optimizer.finalize_variable_values(model.trainable_variables)
    np.testing.assert_allclose(served(project), model(X), atol=1e-6)


def test_a_momentum_is_not_taken_for_an_average(project):
    trained(project, momentum=0.9).save_weights(project / "a.weights.h5")
    declare(project, "a.weights.h5", "ema_weights: true, model: 'net.py:create'")
    assert "is no average of it" in project.failure()


def test_code_in_a_keras_file_is_not_run(project):
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Lambda(lambda x: 2 * x)]).save(
        project / "a.keras"
    )
    declare(project, "a.keras")
    assert "name it with 'model'" in project.failure()
