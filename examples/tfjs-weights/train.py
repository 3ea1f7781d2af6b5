"""Trains a small autoencoder in a TF1 graph, and saves it with a Saver."""

import tensorflow.compat.v1 as tf


def dense(name, x, units):
    with tf.variable_scope(name):
        return x @ tf.get_variable("kernel", (x.shape[1], units)) + tf.get_variable("bias", (units,))


if __name__ == "__main__":
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        notes = tf.random.uniform((32,), maxval=12, dtype=tf.int32)
        code = tf.tanh(dense("encoder", tf.one_hot(notes, 12), 4))
        logits = dense("decoder", code, 12) / tf.get_variable("decoder/temperature", initializer=1.0)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=notes, logits=logits))
        step = tf.train.get_or_create_global_step()
        update = tf.train.AdamOptimizer(0.01).minimize(loss, step)
        saver = tf.train.Saver()
        session.run(tf.global_variables_initializer())
        for _ in range(2):
            for _ in range(30):
                session.run(update)
            print("saved", saver.save(session, "runs/model.ckpt", step))
