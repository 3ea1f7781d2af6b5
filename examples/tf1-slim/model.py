"""A TF1 graph: a linear model over centred inputs."""

import tensorflow.compat.v1 as tf


def build_graph():
    """Returns the inputs, their running mean and the prediction."""
    x = tf.placeholder(tf.float32, (None, 3), "x")
    collections = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.MODEL_VARIABLES]
    mean = tf.get_variable("input/mean", initializer=tf.zeros(3), trainable=False, collections=collections)
    return x, mean, (x - mean) @ tf.get_variable("linear/W", (3, 1)) + tf.get_variable("linear/b", (1,))
