"""An average of SavedModels is a SavedModel."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_models import MODELS, X, contents, mean, same, step

v1 = tf.compat.v1


def export_run(project, kind):
    """Save `step-1` and `step-2`, and return the model with the mean of their weights."""
    model, optimizer = MODELS[kind](compiled=True)
    history = []
    for number in (1, 2):
        step(model, optimizer)
        folder = str(project / f"run/step-{number}")
        if kind == "module":
            project.write("words.txt", f"version {number}")
            model.words, model.trainer = tf.saved_model.Asset(str(project / "words.txt")), optimizer
        model.export(folder, verbose=False) if kind == "keras" else tf.saved_model.save(model, folder)
        history.append([variable.numpy() for variable in model.variables])
    for variable, values in zip(model.variables, zip(*history, strict=True), strict=True):
        variable.assign(mean(values))
    return model


@pytest.mark.parametrize("kind", MODELS)
def test_it_loads_and_predicts_with_the_mean_weights(project, kind):
    model = export_run(project, kind)
    project.run("average", "run", "-o", "out")
    loaded = tf.saved_model.load(str(project / "out"))
    np.testing.assert_allclose((loaded.serve if kind == "keras" else loaded)(X), model(X), atol=1e-6)
    assert not (project / "out/fingerprint.pb").exists()
    if kind == "module":
        assert tf.io.read_file(loaded.words.asset_path) == b"version 2"


def test_a_tf1_saved_model(project):
    for number in (1, 2):
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, ())
            y = x * v1.get_variable("w", initializer=float(number))
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(project / f"run/step-{number}"), {"x": x}, {"y": y})
    project.run("average", "run", "-o", "out", "--optimizer", "drop")
    loaded = tf.saved_model.load(str(project / "out"))
    assert loaded.signatures["serving_default"](tf.constant(2.0))["y"] == 3


@pytest.mark.parametrize(("flag", "value"), [("dtype", "float16"), ("optimizer", "drop")])
def test_what_would_stop_it_loading_is_refused(project, flag, value):
    export_run(project, "module")
    assert f"remove '{flag}" in project.run("average", "run", "-o", "out", f"--{flag}", value, code=1).err
    assert not (project / "out").exists()


def test_its_weights_export_as_a_slim_checkpoint(project):
    export_run(project, "module")
    project.run("export", "run", "-o", "out", "--format", "tf_checkpoint")
    model, _ = MODELS["module"]()
    tf.train.Checkpoint(model).read(tf.train.latest_checkpoint(project / "out")).assert_consumed()
    newest = contents(project / "run/step-2/variables/variables")
    assert same(model.bias.numpy(), newest["bias/.ATTRIBUTES/VARIABLE_VALUE"])


@pytest.mark.parametrize("size", [None, 0, 100])
def test_a_program_that_is_missing_or_cut_short_is_named(project, size):
    tf.saved_model.save(MODELS["module"]()[0], str(project / "model"))
    path = project / "model/saved_model.pb"
    path.unlink() if size is None else path.write_bytes(path.read_bytes()[:size])
    assert "model/saved_model.pb: " in project.run("average", "model", "-o", "out", code=1).err
