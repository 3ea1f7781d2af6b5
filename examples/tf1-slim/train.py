"""Trains the graph of model.py, and saves it with a Saver."""

import numpy as np
import tensorflow.compat.v1 as tf
from model import build_graph

if __name__ == "__main__":
    random = np.random.default_rng(0)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        x, mean, prediction = build_graph()
        loss = tf.reduce_mean((prediction - tf.reduce_sum(x, 1, keepdims=True)) ** 2)
        step = tf.train.get_or_create_global_step()
        updates = [
            tf.train.MomentumOptimizer(0.02, 0.9).minimize(loss, step),
            mean.assign(0.9 * mean + 0.1 * tf.reduce_mean(x, 0)),
            tf.get_variable("summary/loss", initializer=0.0, trainable=False).assign(loss),
        ]
        saver = tf.train.Saver()
        session.run(tf.global_variables_initializer())
        for _ in range(2):
            for batch in random.normal(1, 1, (30, 32, 3)):
                for update in updates:
                    session.run(update, {x: batch})
            print("saved", saver.save(session, "runs/model", step))
