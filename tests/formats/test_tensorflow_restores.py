"""The restore behind a `saved_model` export, run in this process: model and checkpoint must hold the same weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow_models import MODELS, X, same, tf1_run, train

from ckptbuild.frameworks import restore
from ckptbuild.frameworks.protocol import Failure

LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])


def load(model, prefix, root="model"):
    restore.StoredModel(str(prefix), "ckpt", root).restore(model)


def save(tmp_path, model):
    return tf.train.Checkpoint(model=model).save(tmp_path / "ckpt")


def stack(library, *widths):
    return library.Sequential([library.Input((3,)), *map(library.layers.Dense, widths)])


def fitted(library, model):
    model.compile(library.optimizers.Adam(), "mse", metrics=["mae"], run_eagerly=True)
    model.fit(X, X, verbose=0)
    return model


def functional(library):
    layers, x = library.layers, library.Input((3,))
    shared = layers.Dense(3)
    y = layers.Reshape((3, 1))(layers.Dropout(0.1)(shared(shared(x))))
    y = layers.Bidirectional(layers.GRU(2, dropout=0.1))(layers.MultiHeadAttention(1, 2)(y, y))
    return library.Model(x, library.Sequential([layers.BatchNormalization(), layers.Dense(3)])(y))


def subclassed(library, depth=2):
    class Net(library.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [library.layers.Dense(3) for _ in range(depth)]
            self.heads = {"main": library.layers.Dense(3)}
            self.scale = self.add_weight(name="scale", shape=(3,), initializer="random_normal")

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return self.heads["main"](x) * self.scale

    model = Net()
    model(X)
    return model


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_the_optimizer_may_be_on_either_side(tmp_path, kind, compiled):
    newest = train(kind, tmp_path)[-1]
    bare, _ = MODELS[kind]()
    assert all(same(a, b) for a, b in zip(restored(kind, compiled, tmp_path / "ckpt-3"), newest, strict=True))
    weights = restored(kind, compiled, save(tmp_path / "bare", bare))
    assert all(same(a, b.numpy()) for a, b in zip(weights, bare.trainable_variables, strict=True))


def restored(kind, compiled, prefix):
    model, _ = MODELS[kind](compiled)
    load(model, prefix)
    return [variable.numpy() for variable in model.trainable_variables]


@LIBRARIES
@pytest.mark.parametrize("create", [functional, subclassed])
def test_a_fitted_model_and_its_slim_export_restore_into_a_bare_one(project, library, create):
    trained = fitted(library, create(library))
    prefix = save(project / "run", trained)
    project.run("export", "run", "-o", "slim", "--format", "tf_checkpoint")
    for source in (prefix, project / "slim/model.ckpt"):
        model = create(library)
        load(model, source)
        np.testing.assert_array_equal(model(X), trained(X))


@LIBRARIES
@pytest.mark.parametrize(
    ("widths", "fact"),
    [
        ((3, 3, 3), "it has no value for the model's variable"),
        ((3,), "the model has no variable for its weight"),
        ((4, 3), r"is float32 \[3(, 3)?\], but float32 \[(3, )?4\] in the model"),
    ],
)
def test_another_architecture_fails(tmp_path, library, widths, fact):
    prefix = save(tmp_path, fitted(library, stack(library, 3, 3)))
    with pytest.raises(Failure, match=fact):
        load(stack(library, *widths), prefix)


def test_keras_3_layers_in_a_list_are_all_stored_and_all_used(tmp_path):
    with pytest.raises(Failure, match="Keras 3 saves no layer from a list"):
        load(subclassed(keras), save(tmp_path, subclassed(keras)))
    prefix = save(tmp_path, fitted(keras, subclassed(keras)))
    with pytest.raises(Failure, match="no value for the model's variable"):
        load(subclassed(keras, 3), prefix)
    with pytest.raises(Failure, match="no variable for its weight 'optimizer/_trainable_variables/5'"):
        load(subclassed(keras, 1), prefix)


def test_a_module_with_a_variable_too_few_too_many_or_of_another_type_fails(tmp_path):
    def module(**values):
        return tf.train.Checkpoint(**{name: tf.Variable(value) for name, value in values.items()})

    prefix = save(tmp_path, module(a=1.0, b=2.0))
    with pytest.raises(Failure, match="no variable for its weight 'b'"):
        load(module(a=0.0), prefix)
    with pytest.raises(Failure, match="no value for the model's variable 'c'"):
        load(module(a=0.0, b=0.0, c=0.0), prefix)
    with pytest.raises(Failure, match=r"'b' is float32 \[\], but int32 \[\]"):
        load(module(a=0.0, b=0), prefix)
    tied = tf.Variable(0.0)
    with pytest.raises(Failure, match=r"'[ab]'"):
        load(tf.train.Checkpoint(a=tied, b=tied), prefix)


@LIBRARIES
def test_an_unbuilt_model_has_no_variables(library):
    assert not restore.variables(library.Sequential([library.layers.Dense(3)]))


def test_the_root(tmp_path):
    trained, model = stack(keras, 3), stack(keras, 3)
    prefix = tf.train.Checkpoint(trained).save(tmp_path / "whole")
    load(model, prefix, ".")
    assert same(model(X), trained(X))
    with pytest.raises(Failure, match="it has no 'model', but 'net'"):
        load(model, tf.train.Checkpoint(net=trained).write(tmp_path / "net"))


def test_a_checkpoint_of_the_other_keras_or_of_tf1_is_named(tmp_path):
    with pytest.raises(Failure, match="Keras 2 wrote it"):
        load(stack(keras, 3), save(tmp_path, stack(tf_keras, 3)))
    with pytest.raises(Failure, match="no value for the model's variable"):
        load(stack(tf_keras, 3), save(tmp_path, stack(keras, 3)))
    tf1_run(tmp_path / "old")
    with pytest.raises(Failure, match="as in TF1"):
        load(stack(keras, 3), tmp_path / "old/model-3")
