"""Fits a small Keras model to a curve, and saves a TF2 checkpoint after each epoch."""

import keras
import numpy as np
import tensorflow as tf


def create_model():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)])


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    x = np.linspace(-3, 3, 256, dtype="float32")[:, None]
    model = create_model()
    model.compile(keras.optimizers.Adam(0.05), "mse")
    checkpoint = tf.train.Checkpoint(model=model, step=tf.Variable(0))
    manager = tf.train.CheckpointManager(checkpoint, "runs", max_to_keep=4)
    for _ in range(6):
        model.fit(x, np.sin(x), batch_size=16, verbose=0)
        checkpoint.step.assign_add(16)
        print("saved", manager.save(checkpoint.step))
