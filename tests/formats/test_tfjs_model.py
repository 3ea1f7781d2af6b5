"""SavedModels converted to TF.js graph models, judged by TF.js in Node."""

import importlib.util
import json
import sys
import venv

import numpy as np
import pytest
from node import HAS_TFJS, NODE_PATH, predict_in_node

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("tensorflowjs") and HAS_TFJS),
    reason="needs Node; then run scripts/setup-tfjs",
)


@pytest.fixture(autouse=True)
def node_finds_tfjs(monkeypatch):
    monkeypatch.setenv("NODE_PATH", NODE_PATH)


def declare(project, keys=""):
    project.manifest(f"sources: {{model: saved}}\nexports: {{web: {{from: model, format: tfjs_model{keys}}}}}")


def save_function(project, function, *specs):
    module = tf.Module()
    module.w = tf.Variable(np.random.default_rng(0).standard_normal((3, 3), np.float32))
    module.serve = tf.function(lambda *inputs: function(module.w, *inputs), autograph=False)
    signature = module.serve.get_concrete_function(*(specs or [tf.TensorSpec([None, 3])]))
    tf.saved_model.save(module, project / "saved", signature)
    return module


def said(project):
    return " ".join(project.run("build").err.split())


def test_a_recurrent_keras_3_model_predicts_as_in_tensorflow_and_converts_to_the_same_bytes(project):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((5, 3)), keras.layers.LSTM(4), keras.layers.Dense(2)])
    model.export(project / "saved", verbose=False)
    declare(project)
    assert "not checked" not in said(project)
    inputs = np.random.default_rng(0).standard_normal((3, 5, 3), np.float32)
    np.testing.assert_allclose(predict_in_node(project / "build/web", inputs), model(inputs), atol=1e-5)
    before = {file.name: file.read_bytes() for file in (project / "build/web").iterdir()}
    project.build("-B")
    assert {file.name: file.read_bytes() for file in (project / "build/web").iterdir()} == before


def test_no_activation_is_fused_into_a_kernel_that_tfjs_lacks(project):
    import keras

    keras.utils.set_random_seed(0)
    layers, image = keras.layers, keras.Input((4, 4, 3))
    names = ["tanh", "sigmoid", "relu", "relu6", "elu", "selu", "leaky_relu", "silu", "mish", "softplus", "hard_silu"]
    branches = [
        layers.Dense(2, name, bias_initializer="ones")(layers.Flatten()(convolution(image)))
        for name in [*names, lambda x: keras.activations.gelu(x, approximate=True)]
        for convolution in (layers.Conv2D(2, 3, activation=name), layers.DepthwiseConv2D(3, activation=name))
    ]
    model = keras.Model(image, layers.LayerNormalization()(layers.Concatenate()(branches)))
    model.export(project / "saved", verbose=False)
    declare(project)
    project.build()
    inputs = np.random.default_rng(0).standard_normal((2, 4, 4, 3), np.float32)
    np.testing.assert_allclose(predict_in_node(project / "build/web", inputs), model(inputs), atol=1e-4)


def test_a_tf_keras_model_is_quantised_and_sharded(project):
    import tf_keras

    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [layers.Input((None, None, 3)), layers.Conv2D(8, 3), layers.BatchNormalization(), layers.GlobalAvgPool2D()]
    )
    model.save(project / "saved")
    declare(project, ", quantize: uint8, shard_size: 100")
    assert "not checked" not in said(project)
    (group,) = json.loads((project / "build/web/model.json").read_text())["weightsManifest"]
    assert len(group["paths"]) == 3
    assert [w["quantization"]["dtype"] for w in group["weights"] if len(w["shape"]) == 4] == ["uint8"]
    inputs = np.random.default_rng(0).random((1, 6, 7, 3), np.float32)
    np.testing.assert_allclose(predict_in_node(project / "build/web", inputs), model(inputs), atol=0.01)


def test_a_module_with_a_mask_and_several_inputs_and_outputs(project):
    def function(w, z, a, unused):
        scores = (z @ w + tf.constant([0, -1e9, 0]))[:, tf.constant(0, tf.int64) : tf.constant(2**63 - 1)]
        return {"y": tf.nn.softmax(scores) - 2 * a, "b": a @ w, "choice": tf.argmax(scores, 1)}

    specs = (tf.TensorSpec([None, 3], name="z"), tf.TensorSpec([None, 3], name="a"), tf.TensorSpec([], tf.int64))
    save_function(project, function, *specs)
    declare(project, ", quantize: float16")
    notices = said(project)
    assert "kept as float32" in notices and "not checked" not in notices


def test_a_conversion_that_predicts_nan_fails(project):
    import tf_keras

    tf_keras.Sequential([tf_keras.Input((6,)), tf_keras.layers.LayerNormalization()]).save(project / "saved")
    declare(project)
    assert "does not match the SavedModel" in project.failure().splitlines()[0]
    assert not (project / "build/web").exists()


def test_a_quantisation_that_ruins_the_predictions_fails(project):
    save_function(project, lambda w, x: tf.sin(x * tf.constant([1.0, 3.0, 5000.0]))[:, :2])
    declare(project, ", quantize: uint8")
    assert "choose a finer 'quantize'" in project.failure().splitlines()[0]


@pytest.mark.parametrize(
    ("function", "fact"),
    [
        (lambda w, x: tf.linalg.det(tf.transpose(x) @ x @ w), "MatrixDeterminant"),
        (lambda w, x: tf.cast(x, tf.int64) + 2**40, "beyond TF.js's int32"),
    ],
)
def test_what_tfjs_lacks_is_named(project, function, fact):
    save_function(project, function)
    declare(project)
    assert fact in project.failure().splitlines()[0]


def test_a_random_model_is_converted_but_not_checked(project):
    save_function(project, lambda w, x: x @ w + tf.random.normal([3]))
    declare(project)
    assert "differ from one call to the next" in said(project)


def test_without_tfjs_the_model_is_converted_but_not_checked(project, monkeypatch):
    module = save_function(project, lambda w, x: x @ w)
    declare(project)
    with monkeypatch.context() as patch:
        patch.delenv("NODE_PATH")
        assert "npm install @tensorflow/tfjs" in said(project)
    np.testing.assert_allclose(predict_in_node(project / "build/web", np.eye(3)), module.w, atol=1e-6)


def test_an_interpreter_without_the_converter_gets_the_install_command(project):
    save_function(project, lambda w, x: x @ w)
    venv.create(project / "bare", symlinks=sys.platform != "win32")
    declare(project, ", python: bare/bin/python")
    assert f"run: uv pip install --python {project / 'bare/bin/python'} " in (error := project.failure())
    assert '"tensorflowjs==4.22.0"' in error
