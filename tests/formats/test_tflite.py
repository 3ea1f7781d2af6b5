"""SavedModels converted for LiteRT, and judged by it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

MODEL = """
    import keras

    def build():
        layers = keras.layers
        body = layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Flatten(), layers.Dense(16, "relu")
        return keras.Sequential([keras.Input((8, 8, 3)), *body, layers.Dense(3)])
"""


def predict(path, inputs):
    runner = Interpreter(str(path)).get_signature_runner()
    (output,) = runner(**dict.fromkeys(runner.get_input_details(), inputs)).values()
    return output


def save_function(project, function, weights, keys=""):
    module = tf.Module()
    module.w = tf.Variable(weights, dtype=tf.float32)
    module.serve = tf.function(lambda x: function(module.w, x), autograph=False)
    tf.saved_model.save(module, project / "saved", module.serve.get_concrete_function(tf.TensorSpec([None, 64])))
    project.manifest(f"exports: {{lite: {{from: ./saved, output: lite.tflite{keys}}}}}")


def test_the_average_of_a_keras_model_runs_in_litert(project):
    project.write("net.py", MODEL)
    exec((project / "net.py").read_text(), code := {})
    keras.utils.set_random_seed(0)
    model, random, states = code["build"](), np.random.default_rng(0), []
    for step in (1, 2):
        states.append([weight + random.uniform(0, 0.05, weight.shape) for weight in model.get_weights()])
        model.set_weights(states[-1])
        tf.train.Checkpoint(model=model).write(str(project / f"run/step-{step}"))
    project.manifest("""
        sources: {run: run}
        averages: {mean: {from: run}}
        exports:
          saved: {from: mean, format: saved_model, model: 'net.py:build'}
          lite: {from: saved, format: tflite}
          half: {from: saved, format: tflite, quantize: float16}
    """)
    built = project.build()
    model.set_weights([(first + second) / 2 for first, second in zip(*states, strict=True)])
    images = random.random((5, 8, 8, 3), np.float32)
    for name, least, most in (("lite", 0, 1e-5), ("half", 1e-5, 1e-2)):
        np.testing.assert_allclose(predict(project / f"build/{name}.tflite", images), model(images), atol=10 * most)
        assert least <= built[name]["details"]["prediction_error"] < most
    assert built["half"]["size"] < 0.8 * built["lite"]["size"]


def test_int8_is_checked_and_a_mismatch_leaves_the_last_output(project):
    weights = np.random.default_rng(0).standard_normal((64, 64))
    save_function(project, lambda w, x: x @ w, weights, ", quantize: int8")
    built = project.build()["lite"]
    assert built["size"] < 2 * weights.size and 1e-4 < built["details"]["prediction_error"] < 0.05
    before = (project / "lite.tflite").read_bytes()

    weights[0] = 1e4  # on an input that is always zero, and so large that the others all round to 0
    save_function(project, lambda w, x: tf.pad(x[:, 1:], [[0, 0], [1, 0]]) @ w, weights, ", quantize: int8")
    assert "does not match the SavedModel: in LiteRT 'output_0' is off by 100.00%" in project.failure()
    assert (project / "lite.tflite").read_bytes() == before


def test_an_operation_that_litert_lacks_is_named(project):
    save_function(project, lambda w, x: tf.linalg.matrix_transpose(tf.linalg.inv(w + tf.reduce_sum(x))), np.eye(2))
    assert "LiteRT has no built-in form of MatrixInverse" in project.failure()
    assert not (project / "lite.tflite").exists()


@pytest.mark.parametrize(("form", "value"), [("tflite", "uint8"), ("tfjs", "int8")])
def test_another_formats_quantisation_is_refused(project, form, value):
    project.manifest(f"exports: {{lite: {{from: ./saved, format: {form}, quantize: {value}}}}}")
    assert f"'quantize' cannot be '{value}' for {form}; choose from" in project.run("build", code=2).err
