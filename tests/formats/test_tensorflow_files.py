"""The rarer forms of a TensorFlow checkpoint are read, and damaged ones are refused."""

import random
import struct

import cramjam
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_models import contents, same

from ckptbuild import formats
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats.tensorflow import table, wire
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.crc import CRC32C
from ckptbuild.tensors.pipeline import read_through

DATA = ".data-00000-of-00001"


def save(path, tensors, version=2):
    """`tensors` holds a name, a slice as TensorFlow spells it, and a value."""
    names, slices, values = zip(*tensors, strict=True)
    values = [tf.constant(value) for value in values]
    if version == 1:
        tf.raw_ops.SaveSlices(filename=str(path), tensor_names=names, shapes_and_slices=slices, data=values)
    else:
        tf.raw_ops.SaveV2(prefix=str(path), tensor_names=names, shape_and_slices=slices, tensors=values)


def rewritten(project, name):
    project.run("average", name, "-o", "out")
    return contents(tf.train.latest_checkpoint(project / "out"))


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 4
    path.write_bytes(data)


def with_snappy(path):
    """Write a table again with every block compressed, as older versions of TensorFlow did."""
    out = bytearray()

    def add(block):
        block = bytes(cramjam.snappy.compress_raw(block))
        handle = wire.packed(len(out)) + wire.packed(len(block))
        out.extend(block + b"\1" + table.masked(CRC32C.compute(block + b"\1")))
        return handle

    (block,) = (block.load() for block in table.blocks(Entry(str(path)).open()))
    handle, end = add(block), struct.pack("<II", 0, 1)
    handles = add(end) + add(bytes([0, 1, len(handle), 255]) + handle + end)
    path.write_bytes(out + handles.ljust(40, b"\0") + path.read_bytes()[-8:])


@pytest.mark.parametrize(("version", "snappy"), [(1, False), (1, True), (2, False), (2, True)])
def test_every_type(project, version, snappy):
    names = [
        "float16",
        "float32",
        "float64",
        "complex64",
        "complex128",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "bool",
    ]
    tensors = {name: np.array([[-100, 0], [1, 77]]).astype(name) for name in names}
    tensors |= {
        "scalar": np.float32(2.5),
        "empty": np.zeros((0, 2), "f"),
        "text": np.array([b"", b"\xff" * 200], object),
    }
    save(project / "model", [(name, "", value) for name, value in tensors.items()], version)
    if snappy:
        with_snappy(project / ("model" if version == 1 else "model.index"))
        assert same(tf.train.load_variable(str(project / "model"), "float32"), tensors["float32"])
    result = rewritten(project, "model")
    assert result.keys() == tensors.keys()
    assert all(same(result[name], value) for name, value in tensors.items())


@pytest.mark.parametrize("version", [1, 2])
def test_slices_along_any_axis(project, version):
    numbers = np.random.default_rng(0).normal(size=(40, 9000)).astype("f")
    words = np.array([[b"a", b"bb", b""], [b"c", b"d", b"eee"]], object)
    tensors = [
        ("numbers", "40 9000 -:0,8200", numbers[:, :8200]),
        ("numbers", "40 9000 0,1:8200,800", numbers[:1, 8200:]),
        ("numbers", "40 9000 1,39:8200,800", numbers[1:, 8200:]),
        ("words", "2 3 -:0,1", words[:, :1]),
        ("words", "2 3 -:1,2", words[:, 1:]),
    ]
    save(project / "model", tensors, version)
    result = rewritten(project, "model")
    assert same(result["numbers"], numbers)
    assert same(result["words"], words)


def test_the_index_stands_for_its_prefix(project):
    save(project / "model", [("w", "", [1.0])])
    assert rewritten(project, "model.index") == {"w": [1.0]}


def test_files_that_are_only_parts_are_not_checkpoints(project):
    save(project / "model", [("w", "", [1.0])])
    (project / "model.index.tempstate123").write_bytes((project / "model.index").read_bytes())
    project.write("search.index", "not a table")
    for name in (f"model{DATA}", "model.index.tempstate123", "search.index", "search", "absent"):
        assert formats.identify(Entry(str(project / name))) == ""


@pytest.mark.parametrize(
    ("version", "value", "file", "place"),
    [
        (2, [1.0] * 300_000, f"model{DATA}", -9),
        (2, ["some", "words"], f"model{DATA}", -2),
        (2, ["some", "words"], f"model{DATA}", 0),
        (2, [1.0], "model.index", 12),
        (1, [1.0] * 1000, "model", 2000),
        (1, [1] * 1000, "model", 500),
    ],
)
def test_a_flipped_bit_fails_the_checksum(project, version, value, file, place):
    save(project / "model", [("a", "", value), *([("w", "", [1.0])] if isinstance(value[0], str) else [])], version)
    if isinstance(value[0], str):
        place = (project / file).read_bytes().index(b"some") + (5 if place else -6)
    flip(project / file, place)
    error = project.run("average", "model", "-o", "out", code=1).err
    assert file in error
    assert "checksum" in error
    assert not (project / "out").exists()


def test_a_flipped_bit_in_a_slice_or_an_iterator_fails_the_checksum(project):
    save(project / "sliced", [("w", f"2 2 -:{column},1", [[1.0], [2.0]]) for column in (0, 1)])
    flip(project / f"sliced{DATA}", 3)
    tf.train.Checkpoint(w=tf.Variable([1.0]), data=iter(tf.data.Dataset.range(3))).write(project / "variant")
    flip(project / f"variant{DATA}", (project / f"variant{DATA}").read_bytes().index(b"tensorflow::Iterator"))
    for name in ("sliced", "variant"):
        assert "checksum" in project.run("average", name, "-o", "out", code=1).err


@pytest.mark.parametrize(
    ("file", "size"), [(".index", 0), (".index", 60), (".index", None), (DATA, 5), (DATA, None), ("", 200)]
)
def test_a_part_that_is_cut_short_or_missing_is_named(project, file, size):
    save(project / "model", [("w", "", [1.0] * 100)], 2 if file else 1)
    path = project / f"model{file}"
    path.unlink() if size is None else path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(Unfinished):
        formats.read(Entry(str(project / "model")))
    assert f"model{file}: " in project.run("average", "model", "-o", "out", code=1).err


def test_a_missing_shard_is_named(project):
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=1000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(w=tf.Variable(tf.ones(1000))).write(str(project / "model"), options)
    shard = sorted(project.root.glob("model.data-*"))[2]
    shard.unlink()
    assert f"{shard.name}: this file is missing" in project.run("average", "model", "-o", "out", code=1).err


def test_a_newest_checkpoint_that_is_half_copied_is_left_out(project):
    for step in (1, 2, 3):
        save(project.path(f"run/model-{step}"), [("w", "", [float(step)])])
    (project / "run/model-3.index").write_bytes(b"")
    assert "model-3" in project.run("average", "run", "-o", "out").err
    assert contents(project / "out") == {"w": [1.5]}


@pytest.mark.parametrize("target", ["index", "graph", "v1"])
def test_random_damage_behind_good_checksums_is_never_a_crash(project, target):
    tensors = [("w", f"2 2 -:{column},1", [[1.0], [2.0]]) for column in (0, 1)] + [("s", "", ["a"]), ("i", "", [7])]
    tf.train.Checkpoint(model=tf.train.Checkpoint(w=tf.Variable([1.0]))).save(project / "graph")
    key = "_CHECKPOINTABLE_OBJECT_GRAPH"
    saved = contents(project / "graph-1")
    generator = random.Random(0)
    refused = 0

    def damaged(data):
        data = bytearray(data)
        data[generator.randrange(len(data))] = generator.choice([0, 1, 8, 127, 255, generator.randrange(256)])
        return bytes(data)

    for attempt in range(150):
        prefix = project / f"model{attempt}"
        if target == "graph":
            save(prefix, [(name, "", damaged(value) if name == key else value) for name, value in saved.items()])
        else:
            save(prefix, tensors, 1 if target == "v1" else 2)
            path = prefix if target == "v1" else prefix.with_suffix(".index")
            rows = table.load(Entry(str(path)).open())
            row = generator.choice(list(rows))
            path.write_bytes(table.dump(rows | {row: damaged(rows[row])}))
        try:
            checkpoint = formats.read(Entry(str(prefix)))
            read_through(item.tensor for item in checkpoint.items.values())
            formats.layout("tf_checkpoint", checkpoint.without_optimizer())
        except BadFile:
            refused += 1
    assert refused > 15
