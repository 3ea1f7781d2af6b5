"""The reader of event files, on what TensorFlow, Keras and PyTorch write."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from torch.utils.tensorboard import SummaryWriter

from ckptbuild import limits
from ckptbuild.errors import BadFile
from ckptbuild.runs.scores import tensorboard
from ckptbuild.runs.scores.logs import is_event_file
from ckptbuild.storage.base import File
from ckptbuild.storage.entries import Entry

NOISE = np.random.default_rng(0).integers(0, 256, (1, 1000, 1000, 3), dtype=np.uint8)
LOGGED = [(0, 0.0), (1, -0.5), (2**40, 3.0), (1, float("nan")), (-1, float("inf"))]
EXPECTED = [(0, 0.0), (1, -0.5), (2**40, 3.0), (1, None), (-1, None)]


def event_file(folder):
    (path,) = (path for path in folder.iterdir() if is_event_file(path.name))
    return path


def scalars(folder):
    series = tensorboard.read(Entry(str(event_file(folder))))
    return {tag: [(step, value) for step, value, _ in rows] for tag, rows in series.items()}


def test_tf_summary(tmp_path):
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        for step, value in LOGGED:
            tf.summary.scalar("val/précision", value, step)
        tf.summary.text("note", "a", 1)
        tf.summary.histogram("weights", [1.0, 2.0], 1)
        tf.summary.image("picture", NOISE, 1)
        tf.summary.scalar("after", 2, 7)
        tf.summary.flush()
    assert scalars(tmp_path) == {"val/précision": EXPECTED, "after": [(7, 2)]}


@pytest.mark.parametrize("style", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
def test_pytorch(tmp_path, style):
    with SummaryWriter(tmp_path) as writer:
        for step, value in LOGGED:
            writer.add_scalar("loss", value, step, walltime=12.5, **style)
        writer.add_text("note", "a", 1)
        writer.add_histogram("weights", np.arange(3), 1)
        writer.add_hparams({"lr": 0.1}, {}, run_name=".")
    first = min(tmp_path.iterdir(), key=lambda path: int(path.suffix[1:]))
    assert tensorboard.read(Entry(str(first))) == {"loss": [[step, value, 12.5] for step, value in EXPECTED]}


def test_the_keras_callback(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = np.ones((4, 2)), np.ones(4)
    callback = keras.callbacks.TensorBoard(str(tmp_path), histogram_freq=1)
    history = model.fit(*data, validation_data=data, epochs=3, callbacks=[callback], verbose=0).history
    assert scalars(tmp_path / "train")["epoch_loss"] == list(enumerate(history["loss"]))
    assert scalars(tmp_path / "validation")["epoch_loss"] == list(enumerate(history["val_loss"]))


def test_scalars_that_tf1_merged_with_an_image(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph, v1.Session() as session, v1.summary.FileWriter(tmp_path, graph) as writer:
        v1.summary.image("picture", NOISE)
        v1.summary.scalar("loss", 0.3125)
        writer.add_summary(session.run(v1.summary.merge_all()), 5)
    assert scalars(tmp_path) == {"loss": [(5, 0.3125)]}
    path = event_file(tmp_path)
    head, value, tail = path.read_bytes().rpartition(np.float32(0.3125).tobytes())
    path.write_bytes(head + bytes(len(value)) + tail)
    with pytest.raises(BadFile, match="the checksum fails"):
        scalars(tmp_path)


def test_images_are_not_read(tmp_path, monkeypatch):
    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_image("picture", NOISE[0], step, dataformats="HWC")
            writer.add_scalar("loss", step, step)
    sizes, read = [], File.read
    monkeypatch.setattr(File, "read", lambda file, offset, size: sizes.append(size) or read(file, offset, size))
    assert scalars(tmp_path) == {"loss": [(0, 0), (1, 1), (2, 2)]}
    assert sum(sizes) < event_file(tmp_path).stat().st_size / 2


def test_a_file_of_several_pages(tmp_path):
    tag = "loss" * 200
    with SummaryWriter(tmp_path) as writer:
        for step in range(3000):
            writer.add_scalar(tag, step, step)
    assert scalars(tmp_path) == {tag: [(step, step) for step in range(3000)]}


@pytest.fixture
def short(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", 0.5, 1)
        writer.add_scalar("loss", 0.25, 2)
    return event_file(tmp_path)


def test_a_cut_record_is_ignored(short):
    data, seen = short.read_bytes(), []
    for end in range(len(data)):
        short.write_bytes(data[:end])
        seen.append(scalars(short.parent))
    assert all(found in ({}, {"loss": [(1, 0.5)]}) for found in seen)
    assert seen[-1]


def test_any_changed_byte_is_refused(short):
    data = short.read_bytes()
    for index, byte in enumerate(data):
        short.write_bytes(data[:index] + bytes([byte ^ 16]) + data[index + 1 :])
        with pytest.raises(BadFile, match="damaged"):
            scalars(short.parent)


def test_too_many_scalars_are_refused(short, monkeypatch):
    monkeypatch.setattr(limits, "SCALARS", 1)
    with pytest.raises(BadFile, match="past the limit of 1 scalars"):
        scalars(short.parent)


def test_files_that_only_look_like_event_files():
    names = ["._events.out.tfevents.1.host", "events.out.tfevents.1.host.profile-empty", "events.csv"]
    assert not any(map(is_event_file, names))


def test_no_framework_is_imported(short):
    code = f"""if True:
        import sys
        from ckptbuild.runs.scores import tensorboard
        assert tensorboard.read(tensorboard.Entry({str(short)!r}))
        assert not {{"tensorflow", "tensorboard", "torch", "google.protobuf"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
