"""Trains the model that configs/train.gin describes, and saves a TF2 checkpoint after each epoch."""

import gin
import keras
import numpy as np
import tensorflow as tf
from model import create_model


@gin.configurable
def train(epochs, learning_rate):
    keras.utils.set_random_seed(0)
    points = np.random.default_rng(0).uniform(-1, 1, (256, 2)).astype("float32")
    model = create_model()
    model.compile(keras.optimizers.Adam(learning_rate), "mse")
    checkpoint = tf.train.Checkpoint(model=model)
    for _ in range(epochs):
        model.fit(points, points.prod(axis=1), batch_size=16, verbose=0)
        print("saved", checkpoint.save("runs/demo/train/ckpt"))


if __name__ == "__main__":
    gin.parse_config_file("configs/train.gin")
    train()
