"""SavedModels made from a user's model code, judged by TensorFlow. A child process is slow, so each proves much."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_models import MODELS, X, mean, step, train

GIN_MODEL = """
    import gin
    import gin.tf
    import gin.tf.external_configurables
    import keras

    from .blocks import head


    @gin.configurable
    def create(units=gin.REQUIRED, activation=None):
        layers = [keras.layers.Dense(units, activation), keras.layers.BatchNormalization(), head()]
        return keras.Sequential([keras.Input((3,)), *layers])
"""
BLOCKS = """
    import keras


    def head():
        return keras.layers.Dense(1, 'linear')
"""
MODULE = """
    import tensorflow as tf


    class Line(tf.Module):
        def __init__(self):
            self.w = tf.Variable(0.0)

        @tf.function(input_signature=[tf.TensorSpec((None, 3))])
        def __call__(self, x):
            return self.w * x
"""


def declare(project, keys, source="run"):
    export = f"{{from: run, format: saved_model, {keys}}}"
    project.manifest(f"sources: {{run: {source}}}\nexports: {{saved: {export}}}")


def save_line(project):
    tf.train.Checkpoint(model=tf.train.Checkpoint(w=tf.Variable(2.0))).save(project / "run/ckpt")


def predict(project):
    loaded = tf.saved_model.load(project / "build/saved")
    (output,) = loaded.signatures["serving_default"](tf.constant(X)).values()
    return output.numpy()


def edit(project, name, old, new):
    project.write(name, (project / name).read_text().replace(old, new))


def test_a_compiled_keras_3_average_predicts_through_gin_and_follows_its_code(project):
    model, optimizer = MODELS["keras"](compiled=True)
    checkpoint, history = tf.train.Checkpoint(model=model), []
    for _ in range(3):
        step(model, optimizer)
        checkpoint.save(project / "run/ckpt")
        history.append(model.get_weights())
    newest = model(X).numpy()
    model.set_weights([mean(values) for values in zip(*history, strict=True)])
    assert not np.allclose(model(X), newest, atol=1e-3)

    project.write("net/__init__.py", "")
    project.write("net/model.py", GIN_MODEL)
    project.write("net/blocks.py", BLOCKS)
    project.write("net/unused.py", "")
    project.write("configs/train.gin", "import no_such_trainer\ninclude 'layers.gin'\ntraining.rate = @schedule()")
    project.write("configs/layers.gin", "create.units = 99\ncreate.activation = @tf.nn.tanh")
    project.manifest("""
        sources: {run: run}
        averages: {mean: {from: run}}
        exports:
          saved:
            from: mean
            format: saved_model
            model: net.model:create
            gin: configs/train.gin
            bindings: create.units = 2
    """)
    said = " ".join(project.run("build").err.split())
    assert "does not register: import no_such_trainer, schedule, training" in said
    assert "Saved artifact" not in said  # as Keras prints
    np.testing.assert_allclose(predict(project), model(X), atol=1e-6)
    found = json.loads((project / "ckptbuild.lock").read_text())["targets"]["saved"]["discovered"]
    assert {row["path"] for row in found} == {
        *("configs/layers.gin", "configs/train.gin", "net/__init__.py", "net/blocks.py", "net/model.py")
    }
    assert not list(project.root.rglob("__pycache__"))

    for moved in (False, True):  # as a clone has it, the second time
        if moved:
            (project / "run").rename(project / "away")
        project.run("status", "--check", "--lock-only")
        for row in found:
            text = (project / row["path"]).read_text()
            (project / row["path"]).write_text(f"{text}\n# edited")
            assert f"{row['path']} changed" in project.run("status", "--check", "--lock-only", code=3).out
            (project / row["path"]).write_text(text)
    (project / "away").rename(project / "run")

    project.write("net/unused.py", "changed = True")
    (project / "net/model.py").touch()
    assert project.states() == {"mean": "fresh", "saved": "fresh"}

    edit(project, "configs/layers.gin", "tanh", "relu")
    targets = project.build()
    assert (targets["mean"]["state"], targets["saved"]["reasons"]) == ("fresh", ["configs/layers.gin changed"])
    model.layers[0].activation = tf.nn.relu
    np.testing.assert_allclose(predict(project), model(X), atol=1e-6)

    edit(project, "net/blocks.py", "linear", "sigmoid")
    assert project.states() == {"mean": "fresh", "saved": "built"}
    np.testing.assert_allclose(predict(project), tf.sigmoid(model(X)), atol=1e-6)


def test_a_keras_3_subclass_with_a_list_of_layers_and_random_state(project):
    project.write(
        "net.py",
        """
        import keras
        from keras import layers


        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.body = keras.Sequential([layers.Reshape((3, 1)), layers.GRU(2, dropout=0.1), layers.Dropout(0.1)])
                self.blocks = [layers.Dense(3), layers.Dense(3)]

            def call(self, x):
                return self.blocks[1](self.blocks[0](self.body(x)))


        def create():
            model = Net()
            model(keras.ops.zeros((1, 3)))
            return model
        """,
    )
    model = runpy.run_path(project / "net.py")["create"]()
    model.compile("adam", "mse", run_eagerly=True)
    model.fit(X, X, verbose=0)
    tf.train.Checkpoint(model=model).save(project / "run/ckpt")
    project.run("export", "run", "-o", "build/saved", "--format", "saved_model", "--model", "net:create")
    np.testing.assert_allclose(predict(project), model(X), atol=1e-6)


def test_a_tf_keras_model_loads_as_one_again(project):
    import tf_keras

    train("tf_keras", project / "run")
    project.write(
        "code/my-model.py",
        """
        from tf_keras import Input, Sequential, layers


        def create():
            return Sequential([Input((3,)), layers.Dense(2, "tanh"), layers.BatchNormalization(), layers.Dense(1)])
        """,
    )
    declare(project, "model: 'code/my-model.py:create'")
    details = project.build()["saved"]["details"]
    assert (details["variables"], details["signatures"]) == (8, ["serving_default"])
    assert details["versions"]["tensorflow"] == tf.__version__
    model, _ = MODELS["tf_keras"]()
    tf.train.Checkpoint(model=model).restore(tf.train.latest_checkpoint(project / "run")).expect_partial()
    np.testing.assert_allclose(predict(project), model(X), atol=1e-6)
    np.testing.assert_allclose(tf_keras.models.load_model(project / "build/saved")(X), model(X), atol=1e-6)


def test_a_module_under_another_root_with_a_generated_gin_file_in_a_linked_project(project, tmp_path):
    line = tf.train.Checkpoint(w=tf.Variable(2.0))
    tf.train.Checkpoint(pair=tf.train.Checkpoint(teacher=line, student=tf.Variable(3.0))).save(project / "run/ckpt")
    create = "\n    import gin\n    create = gin.external_configurable(lambda word: print(word) or Line(), 'create')"
    project.write("line.py", MODULE + create)
    project.manifest(f"""
        sources: {{run: run}}
        commands:
          config: {{run: 'echo "create.word = 6174" > ${{output}}'}}
        exports:
          saved:
            {{from: run, format: saved_model, model: 'line:create', root: pair.teacher, gin: config,
              python: '{sys.executable}'}}
    """)
    (tmp_path / "link").symlink_to(project.root)
    assert "6174" in project.run("build", "-v", "-f", tmp_path / "link/ckptbuild.yaml").err
    np.testing.assert_array_equal(predict(project), 2 * X)
    found = json.loads((project / "ckptbuild.lock").read_text())["targets"]["saved"]["discovered"]
    assert [row["path"] for row in found] == ["build/config", "line.py"]


@pytest.mark.parametrize(
    ("body", "fact"),
    [
        ("return tf.Module()", "line.py:create: the model has no variables"),
        (
            "line = Line(); line.b = tf.Variable(0.0); return line",
            "ckpt-1: it has no value for the model's variable 'b'",
        ),
        ("return {}['layers']", "line.py:15: KeyError: 'layers'"),
    ],
)
def test_a_failure_gives_the_fact_and_then_the_log(project, body, fact):
    save_line(project)
    project.write("line.py", f"{MODULE}\n    def create():\n        print('the log')\n        {body}")
    declare(project, "model: 'line.py:create'")
    first, *log = project.failure().splitlines()
    assert fact in first
    assert "    the log" in log
    assert not (project / "build/saved").exists()


def test_a_mistake_in_gin_is_placed(project):
    save_line(project)
    project.write(
        "line.py", MODULE + "\n    import gin\n    create = gin.external_configurable(lambda n=1: Line(), 'make')"
    )
    project.write("model.gin", "make.n = 2\nmake.m = 3")
    declare(project, "model: 'line.py:create', gin: model.gin")
    first = project.failure().splitlines()[0]
    assert "parameter named 'm'" in first
    assert '"model.gin", line 2' in first
    declare(project, "model: 'line.py:create', bindings: mkae.n = 2")
    assert "No configurable matching 'mkae'" in project.failure()
    declare(project, "model: 'line.py:create', bindings: make.n = two")
    assert project.failure().startswith("bindings: gin cannot parse 'make.n = two'")


def test_what_needs_no_tensorflow_to_refuse(project):
    save_line(project)
    declare(project, "model: 'line.py:create', gin: absent.gin")
    assert "absent.gin" in project.failure()
    declare(project, "model: 'line.py:create', python: no/python")
    assert "there is no interpreter 'no/python'" in project.failure()
    np.savez(project / "weights.npz", w=X)
    declare(project, "model: 'line.py:create'", source="weights.npz")
    assert "made from a local TensorFlow checkpoint" in project.failure()
    declare(project, "")
    assert "needs 'model'" in project.failure()


@pytest.mark.skipif(not Path("/bin/sh").exists(), reason="needs a shell")
def test_an_interpreter_that_dies_is_reported_with_its_log(project):
    save_line(project)
    project.write("bin/python", "#!/bin/sh\necho out of memory >&2\nexit 7")
    (project / "bin/python").chmod(0o755)
    declare(project, "model: 'line.py:create', python: bin/python")
    assert project.failure().splitlines() == ["python ended with code 7", "    out of memory"]
