"""A Keras model whose shape gin decides."""

import gin
import keras


@gin.configurable
def create_model(widths=gin.REQUIRED, activation="relu"):
    hidden = [keras.layers.Dense(width, activation) for width in widths]
    return keras.Sequential([keras.Input((2,), name="point"), *hidden, keras.layers.Dense(1)])
