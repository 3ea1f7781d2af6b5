"""Tiny training runs in each of TensorFlow's styles, and TensorFlow's own reading of a checkpoint."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

v1 = tf.compat.v1
X = np.linspace(-1, 2, 12, dtype="f").reshape(4, 3) ** 3


def same(left, right):
    left, right = np.asarray(left), np.asarray(right)
    if left.dtype.kind in "OS":
        return left.tolist() == right.tolist()
    return (left.dtype, left.shape, left.tobytes()) == (right.dtype, right.shape, right.tobytes())


def mean(arrays):
    total = sum((array.astype("d") for array in arrays[1:]), arrays[0].astype("d")) / len(arrays)
    return total if arrays[0].dtype == "d" else total.astype("f").astype(arrays[-1].dtype)


def contents(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    return {key: reader.get_tensor(key) for key in sorted(reader.get_variable_to_shape_map())}


class Module(tf.Module):
    def __init__(self):
        # A weight is told by its place in the graph, whatever it is called.
        self.optimizer = tf.Module()
        self.optimizer.momentum = tf.Variable(tf.random.normal((3, 1)))
        self.bias = tf.Variable([0.5])
        self.layers = [self.optimizer.momentum]

    @tf.function(input_signature=[tf.TensorSpec((None, 3))])
    def __call__(self, x):
        return x @ self.optimizer.momentum + self.bias


def step(model, optimizer):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model(X) if isinstance(model, Module) else model(X, training=True)) ** 2)
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


def _maker(library, optimizer_class):
    def make(compiled=False):
        if library:
            layers = library.layers
            stack = [layers.Dense(2, "tanh"), layers.BatchNormalization(), layers.Dense(1)]
            model = library.Sequential([library.Input((3,)), *stack])
        else:
            model = Module()
        if not compiled:
            return model, None
        optimizer = optimizer_class(0.1)
        if library:
            model.compile(optimizer, "mse")
        step(model, optimizer)
        return model, optimizer

    return make


MODELS = {
    "module": _maker(None, tf_keras.optimizers.legacy.Adam),
    "keras": _maker(keras, keras.optimizers.Adam),
    "tf_keras": _maker(tf_keras, tf_keras.optimizers.Adam),
}


def train(kind, folder):
    """Save `ckpt-1` to `ckpt-3`, and return the trainable weights of each."""
    model, optimizer = MODELS[kind](compiled=True)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, step=tf.Variable(0))
    history = []
    for _ in range(3):
        step(model, optimizer)
        checkpoint.step.assign_add(10)
        checkpoint.save(folder / "ckpt")
        history.append([variable.numpy() for variable in model.trainable_variables])
    return history


def tf1_run(folder, **saver_options):
    """Save `model-1` to `model-3`, and return the variables of each by their own names."""
    folder.mkdir(parents=True, exist_ok=True)
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        v1.set_random_seed(0)
        kernel = v1.get_variable("dense/kernel", (3, 2))
        with tf.device("/cpu:1"):  # a sharded Saver writes a file for each device
            embedding = v1.get_variable("embedding", (2, 130), partitioner=v1.fixed_size_partitioner(2, axis=1))
        moving = v1.get_variable("moving_mean", (2,), trainable=False)
        v1.add_to_collection(v1.GraphKeys.MODEL_VARIABLES, moving)
        v1.Variable(["a", "bc"], name="words", trainable=False)
        loss = tf.reduce_sum((X @ kernel @ tf.convert_to_tensor(embedding)) ** 2)
        update = v1.train.AdamOptimizer(0.1).minimize(loss, v1.train.get_or_create_global_step())
        updates = [update, moving.assign_add([0.3, 0.7]), tf.train.ExponentialMovingAverage(0.5).apply([kernel])]
        saver = v1.train.Saver(**saver_options)
        session.run(v1.global_variables_initializer())
        history = []
        for number in (1, 2, 3):
            for update in updates:
                session.run(update)
            saver.save(session, str(folder / "model"), number)
            history.append(session.run({variable.op.name: variable for variable in v1.global_variables()}))
    return history
