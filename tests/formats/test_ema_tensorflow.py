"""`ema_weights` on what TensorFlow and Keras save. The judge is the framework's own way to take the averages."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

X = np.random.default_rng(0).normal(size=(8, 5)).astype("float32")
v1 = tf.compat.v1


def create(library=keras, optimizer=None, frozen=False):
    layers = library.layers
    inner = library.Sequential([layers.Dense(5), layers.Dropout(0.1)])
    stack = [layers.Dense(5, trainable=not frozen), layers.BatchNormalization(), inner, layers.Dense(5)]
    model = library.Sequential([library.Input((5,)), *stack])
    model.compile(optimizer or library.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.5), "mse", run_eagerly=True)
    return model


def train(model):
    for _ in range(3):
        model.train_on_batch(X, X + 1)
    return model


def averaged(model):
    before = model.get_weights()
    model.optimizer.finalize_variable_values(model.trainable_variables)
    assert not np.array_equal(before[-1], model.get_weights()[-1])
    return model.get_weights()


def declare(project, source, form="npz", keys=""):
    project.manifest(f"exports: {{ship: {{from: ./{source}, format: {form}, ema_weights: true, {keys}}}}}")


def assert_as_if_saved(project, model, save, name):
    """The export equals a plain one of the model that Keras gave its averages."""
    save(str(project / name))
    declare(project, name)
    project.build()
    averaged(model)
    save(str(project.path(f"wanted/{name}")))
    project.run("export", f"wanted/{name}", "-o", "wanted.npz")
    np.testing.assert_equal(*(dict(np.load(project / path)) for path in ("build/ship.npz", "wanted.npz")))


@pytest.mark.parametrize("scope", ["", "train"])
def test_tf1_shadow_variables(project, scope):
    def variables():
        return v1.get_variable("net/w", (5, 2)), v1.get_variable("net/moving_mean", (2,), trainable=False)

    with tf.Graph().as_default(), v1.Session() as session:
        w, mean = variables()
        loss = tf.reduce_sum((X @ w - 1) ** 2)
        with v1.variable_scope(scope):
            step = v1.train.AdamOptimizer(0.1).minimize(loss, v1.train.get_or_create_global_step())
            ema = tf.train.ExponentialMovingAverage(0.5)
            update = ema.apply([w])
        session.run(v1.global_variables_initializer())
        for operation in (step, update, step, update):
            session.run(operation)
        plain, *wanted = session.run([w, ema.average(w), mean])
        v1.train.Saver().save(session, str(project / "run/model.ckpt"), 2)
    assert not np.array_equal(plain, wanted[0])
    project.manifest("""
        exports:
          ship: {from: ./run, format: tf_checkpoint, ema_weights: true}
          trained: {from: ./run, format: npz, ema_weights: true, variables: trainable}
    """)
    project.build()
    np.testing.assert_equal(dict(np.load(project / "build/trained.npz")), {"net/w": wanted[0]})
    assert [name for name, _ in tf.train.list_variables(str(project / "build/ship"))] == ["net/moving_mean", "net/w"]
    with tf.Graph().as_default(), v1.Session() as session:
        both = variables()
        v1.train.Saver().restore(session, str(project / "build/ship/model.ckpt"))
        np.testing.assert_equal(list(session.run(both)), wanted)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_use_ema_in_a_checkpoint(project, library):
    model = train(create(library))
    tf.train.Checkpoint(model=model).save(project / "run/ckpt")
    declare(project, "run", "tf_checkpoint")
    project.build()
    restored = create(library)
    tf.train.Checkpoint(model=restored).read(str(project / "build/ship/model.ckpt")).expect_partial()
    np.testing.assert_equal(restored.get_weights(), averaged(model))


@pytest.mark.filterwarnings("ignore:You are saving")
@pytest.mark.parametrize(("library", "name"), [(keras, "a.keras"), (keras, "a.h5"), (tf_keras, "a.h5")])
@pytest.mark.parametrize("frozen", [False, True])
def test_use_ema_in_a_model_file(project, library, name, frozen):
    model = train(create(library, frozen=frozen))
    assert_as_if_saved(project, model, model.save, name)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Nadam(keras.optimizers.schedules.CosineDecay(0.01, 9), use_ema=True),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(use_ema=True)),
    ],
)
def test_a_functional_model_with_other_optimizers(project, optimizer):
    x = keras.Input((5,))
    shared, last = keras.layers.Dense(5), keras.layers.Dense(5)
    branches = [shared(keras.layers.LayerNormalization()(x)), keras.layers.Dense(5)(shared(x))]
    model = keras.Model(x, last(keras.layers.add(branches)))
    model.compile(optimizer(), "mse", run_eagerly=True)
    assert_as_if_saved(project, train(model), model.save, "a.keras")


def test_slots_that_the_file_does_not_place_are_refused(project):
    train(create()).save_weights(project / "a.weights.h5")
    declare(project, "a.weights.h5")
    assert "nothing says which are averages; export it as a saved_model" in project.failure()
    x = keras.Input((5,))
    y = keras.layers.Reshape((5, 1))(x)
    model = keras.Model(x, keras.layers.Flatten()(keras.layers.MultiHeadAttention(1, 2, name="heads")(y, y)))
    model.compile(keras.optimizers.SGD(use_ema=True), "mse", run_eagerly=True)
    train(model).save(project / "a.keras")
    declare(project, "a.keras")
    assert "the order of the weights in 'heads'" in project.failure()


def test_no_average_or_an_empty_one_is_an_error(project):
    declare(project, "a.keras")
    train(create(optimizer=keras.optimizers.SGD(momentum=0.9))).save(project / "a.keras")
    assert "no EMA copy" in project.failure()
    model = create()
    model.optimizer.build(model.trainable_variables)
    model.save(project / "a.keras")
    assert "has made no step" in project.failure()


def test_an_average_must_combine_the_optimizer_that_holds_the_copies(project):
    model, history = create(), []
    for step in (1, 2):
        train(model).save(project.path(f"run/step-{step}.keras"))
        history.append(averaged(model)[0])
    text = "averages: {mean: {from: ./run, %s}}\nexports: {ship: {from: mean, format: npz, ema_weights: true}}"
    project.manifest(text % "")
    assert "give 'mean' 'optimizer: average'" in project.failure()
    project.manifest(text % "optimizer: average")
    project.build()
    np.testing.assert_allclose(np.load(project / "build/ship.npz")["layers/dense/vars/0"], sum(history) / 2, 1e-6)
