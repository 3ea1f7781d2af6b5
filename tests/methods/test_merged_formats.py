"""Merges in the formats of other frameworks, read back by those frameworks."""

import keras
import merge_formulas
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorflow as tf


def through_npz(path, array=None):
    return np.load(path)["w"] if array is None else np.savez_compressed(path, w=array)


def through_tensorflow(path, array=None):
    checkpoint = tf.train.Checkpoint(w=tf.Variable(tf.zeros([600, 500]) if array is None else array))
    if array is not None:
        return checkpoint.write(f"{path}/ckpt")
    (index,) = path.glob("*.index")
    checkpoint.read(str(index.with_suffix(""))).assert_consumed()
    return checkpoint.w.numpy()


def through_keras(path, array=None):
    model = keras.Sequential([keras.Input([600]), keras.layers.Dense(500, use_bias=False)])
    if array is None:
        model.load_weights(path)
        return model.get_weights()[0]
    model.set_weights([array])
    return model.save_weights(path)


def through_orbax(path, array=None):
    if array is None:
        return np.load(path)["w"]
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.save(path, {"w": array})


@pytest.mark.parametrize(
    ("through", "suffix", "output"),
    [
        (through_npz, ".npz", "out.npz"),
        (through_tensorflow, "", "out"),
        (through_keras, ".weights.h5", "out.weights.h5"),
        (through_orbax, "", "out.npz"),
    ],
)
def test_a_merge_that_rereads_its_inputs(project, through, suffix, output):
    random = np.random.default_rng(0)
    base = random.normal(size=(600, 500)).astype("f4")
    arrays = [base, *(base + random.normal(0, 0.1, base.shape).astype("f4") for _ in range(2))]
    paths = [f"{name}{suffix}" for name in ("base", "math", "code")]
    for path, array in zip(paths, arrays, strict=True):
        through(project / path, array)
    project.run("average", *paths[1:], "--base", paths[0], "--method", "ties", "--density", "0.3", "-o", output)
    base, *tuned = (array.astype("f8").ravel() for array in arrays)
    wanted = merge_formulas.merge("w", base, tuned, "ties", density=0.3)
    assert through(project / output).tobytes() == wanted.astype("f4").tobytes()
