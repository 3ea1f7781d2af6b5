"""Keras runs become averages that Keras loads."""

import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tf_keras
from safetensors.numpy import load_file

INPUTS = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
TARGETS = INPUTS[:, :2] * 2
KINDS = [(keras, ".keras"), (keras, ".weights.h5"), (keras, ".h5")]
KINDS += [(tf_keras, suffix) for _, suffix in KINDS]
every_kind = pytest.mark.parametrize("library, suffix", KINDS, ids=lambda value: getattr(value, "__name__", value))


def network(library, dtype="float32"):
    layers = library.layers
    return library.Sequential(
        [
            library.Input((4,)),
            layers.Dense(3, name="hidden", dtype=dtype),
            layers.BatchNormalization(name="norm"),
            layers.Dropout(0.1, name="drop"),
            layers.Dense(2, name="head", dtype=dtype),
        ],
        name="net",
    )


def load(library, path):
    if not path.name.endswith(".weights.h5"):
        return library.models.load_model(path)
    model = network(library)
    model.load_weights(path)
    return model


def mean(models, dtype=None):
    """The formula of an average, on what Keras has loaded."""
    columns = zip(*(model.get_weights() for model in models), strict=True)
    exact = [(sum(term.astype("float64") for term in terms) / len(terms), terms[-1].dtype) for terms in columns]
    return [value.astype("float32").astype(dtype or own).astype(own) for value, own in exact]


def bits(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in map(np.asarray, arrays)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each library and kind of file, four epochs with a checkpoint and a logged score for each."""
    root = tmp_path_factory.mktemp("keras")
    for library in (keras, tf_keras):
        library.utils.set_random_seed(0)
        model = network(library)
        model.compile(library.optimizers.Adam(0.05), library.losses.MeanSquaredError())
        # The second and third epochs are the best, which shows if a row is matched with its neighbour's file.
        score = library.callbacks.LambdaCallback(on_epoch_end=lambda i, logs: logs.update(score=[4, 1, 2, 3][i]))
        callbacks = [score]
        for suffix in (".keras", ".weights.h5", ".h5"):
            folder = root / (library.__name__ + suffix).replace(".", "_")
            folder.mkdir()
            name = str(folder / ("model-{epoch:02d}" + suffix))
            callbacks.append(library.callbacks.ModelCheckpoint(name, save_weights_only=suffix == ".weights.h5"))
            callbacks.append(library.callbacks.CSVLogger(folder / "log.csv"))
        model.fit(INPUTS, TARGETS, batch_size=8, epochs=4, verbose=0, callbacks=callbacks)
    return root


@pytest.fixture
def epochs(project, runs, library, suffix):
    shutil.copytree(runs / (library.__name__ + suffix).replace(".", "_"), project / "run")
    return sorted((project / "run").glob("model-*"))


def average(project, options=""):
    project.manifest(f"sources: {{run: run}}\naverages: {{mean: {{from: run, {options}}}}}")
    return project / project.build()["mean"]["output"]


@every_kind
def test_an_average_is_a_drop_in_for_the_newest(project, epochs, library, suffix):
    output = average(project, "last: 3")
    assert output.name == "mean" + suffix
    inputs, result = [load(library, path) for path in epochs[1:]], load(library, output)
    assert bits(result.get_weights()) == bits(mean(inputs))
    if suffix != ".weights.h5":
        assert bits(result.optimizer.variables) == bits(inputs[-1].optimizer.variables)
    written = output.read_bytes()
    project.build("-B")
    assert output.read_bytes() == written


@pytest.mark.parametrize("library, suffix", [(keras, ".keras"), (keras, ".weights.h5"), (tf_keras, ".h5")])
def test_best_reads_the_log_whose_epochs_count_from_zero(project, epochs, library):
    project.manifest("""
        sources: {run: {path: run, metrics: run/log.csv}}
        averages: {best: {from: run, best: {count: 2, metric: score, mode: min}}}
    """)
    result = load(library, project / project.build()["best"]["output"])
    assert bits(result.get_weights()) == bits(mean([load(library, path) for path in epochs[1:3]]))


@every_kind
@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_dropping_the_optimizer_leaves_an_uncompiled_model(project, epochs, library):
    output = average(project, "optimizer: drop")
    result = load(library, output)
    assert bits(result.get_weights()) == bits(mean([load(library, path) for path in epochs]))
    assert getattr(result, "optimizer", None) is None
    assert output.stat().st_size < epochs[-1].stat().st_size


@every_kind
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrower_average_still_loads(project, epochs, library, dtype):
    result = load(library, average(project, f"dtype: {dtype}"))
    assert bits(result.get_weights()) == bits(mean([load(library, path) for path in epochs], dtype))


@pytest.mark.parametrize(
    "library, suffix, names",
    [
        (keras, ".keras", {"layers/dense/vars/0": 0, "layers/dense_1/vars/1": 7}),
        (tf_keras, ".weights.h5", {"layers/dense/vars/0": 0, "layers/dense_1/vars/1": 7}),
        (tf_keras, ".h5", {"hidden/kernel": 0, "norm/moving_variance": 5}),
    ],
)
def test_an_export_has_no_optimizer_and_no_metrics(project, epochs, library, names):
    project.run("export", "run", "-o", "out.safetensors")
    tensors, weights = load_file(project / "out.safetensors"), load(library, epochs[-1]).get_weights()
    assert len(tensors) == len(weights)
    assert bits(tensors[name] for name in names) == bits(weights[index] for index in names.values())


@pytest.mark.parametrize("options", ["", "dtype: float32"])
def test_bfloat16_variables_are_averaged(project, options):
    models = [network(keras, "bfloat16") for _ in range(3)]
    for index, model in enumerate(models):
        model.save(project.path(f"run/{index}.keras"))
    assert bits(load(keras, average(project, options)).get_weights()) == bits(mean(models))


def test_weights_saved_by_keras_2_match_those_of_a_whole_model(project):
    models = [network(tf_keras) for _ in range(2)]
    models[0].save(project.path("run/1.h5"))
    models[1].save_weights(project.path("run/2.h5"))
    result = network(tf_keras)
    result.load_weights(average(project))
    assert bits(result.get_weights()) == bits(mean(models))


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_optimizers_are_told_by_structure(project, library):
    class Counting(library.layers.Layer):
        def build(self, shape):
            self.calls = self.add_weight(name="calls", shape=(), dtype="int32", initializer="zeros", trainable=False)
            self.level = self.add_weight(name="level", shape=(2,), initializer="uniform", trainable=False)

        def call(self, inputs):
            return inputs + self.level

    class Adversaries(library.Model):
        def __init__(self):
            super().__init__()
            self.counting = Counting()
            self.a_learned_optimizer = library.layers.Dense(2)
            self.descent = library.optimizers.Adam()
            self.loss_tracker = library.metrics.Mean()

        def call(self, inputs):
            return self.counting(self.a_learned_optimizer(inputs))

    model = Adversaries()
    model(INPUTS)
    model.descent.build(model.a_learned_optimizer.weights)
    model.save_weights(project.path("run/1.weights.h5"))
    project.run("export", "run", "-o", "out.safetensors")
    expected = [*model.counting.get_weights(), *model.a_learned_optimizer.get_weights()]
    exported = load_file(project / "out.safetensors").values()
    assert sorted(array.tobytes() for array in exported) == sorted(array.tobytes() for array in expected)


def test_layer_names_need_not_be_ascii(project):
    models = [keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, name="tête")], name="net") for _ in range(2)]
    for index, model in enumerate(models):
        model.save(project.path(f"run/{index}.h5"))
    assert bits(load(keras, average(project)).get_layer("tête").get_weights()) == bits(mean(models))


def test_a_vocabulary_is_carried_along(project):
    for index in range(2):
        lookup = keras.layers.StringLookup()
        lookup.adapt(["oak", "oak", "érable"])
        layers = [keras.Input((1,), dtype="string"), lookup, keras.layers.Embedding(3, 2)]
        keras.Sequential(layers).save(project.path(f"run/{index}.keras"))
    assert load(keras, average(project)).layers[0].get_vocabulary() == ["[UNK]", "oak", "érable"]


@pytest.mark.parametrize("library, suffix", [(tf_keras, ".h5")])
def test_what_a_program_added_is_kept_and_no_time_is_stored(project, epochs):
    with h5py.File(epochs[-1], "r+") as file:
        file.create_dataset("extra/classes", data=["oak", "érable"], track_times=True)
    with h5py.File(average(project)) as file:
        assert file["extra/classes"].asstr()[:].tolist() == ["oak", "érable"]
        names = ["/"]
        file.visit(names.append)
        assert {h5py.h5g.get_objinfo(file.id, name.encode()).mtime for name in names} == {0}


@pytest.mark.parametrize("library, suffix", [(keras, ".keras")])
def test_an_archive_that_was_zipped_anew_is_read(project, epochs):
    expected = mean([load(keras, path) for path in epochs])
    with zipfile.ZipFile(epochs[-1]) as archive:
        members = {name: archive.read(name) for name in sorted(archive.namelist())}
    with zipfile.ZipFile(epochs[-1], "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert bits(load(keras, average(project)).get_weights()) == bits(expected)


@pytest.mark.parametrize("storage", [{"chunks": (100, 64), "compression": "gzip"}, {"dtype": ">f4"}])
def test_repacked_datasets_are_read(project, storage):
    models = [keras.Sequential([keras.Input((700,)), keras.layers.Dense(500)]) for _ in range(3)]
    for index, model in enumerate(models[:2]):
        model.save_weights(project.path(f"run/{index}.weights.h5"))
        with h5py.File(project / f"run/{index}.weights.h5", "r+") as file:
            del file["layers/dense/vars/0"]
            file.create_dataset("layers/dense/vars/0", data=model.get_weights()[0], **storage)
    models[2].load_weights(average(project, "unrelated: allow"))
    assert bits(models[2].get_weights()) == bits(mean(models[:2]))


@pytest.mark.parametrize("library, suffix", [(tf_keras, ".h5")])
def test_a_changed_attribute_rebuilds(project, epochs):
    output = average(project)
    with h5py.File(epochs[-1], "r+") as file:
        file["model_weights"].attrs["note"] = np.arange(2000)
    project.build()
    with h5py.File(epochs[-1], "r+") as file:
        file["model_weights"].attrs["note"] = np.arange(2000) * (np.arange(2000) != 1000)
    assert project.states() == {"mean": "built"}
    with h5py.File(output) as file:
        assert file["model_weights"].attrs["note"][999:1002].tolist() == [999, 0, 1001]


@pytest.mark.parametrize("library, suffix", KINDS[:3])
def test_a_newest_file_that_is_cut_short_is_left_out(project, epochs, library):
    epochs[-1].write_bytes(epochs[-1].read_bytes()[:-100])
    assert bits(load(library, average(project)).get_weights()) == bits(mean([load(library, p) for p in epochs[:-1]]))
    assert "truncated" in project.run("export", epochs[-1], "-o", "out.safetensors", code=1).err


@pytest.mark.parametrize("library, suffix", [(keras, ".keras")])
def test_a_flipped_bit_in_an_archive_is_an_error(project, epochs):
    content = bytearray(epochs[0].read_bytes())
    content[content.index(load(keras, epochs[0]).get_weights()[0].tobytes())] ^= 1
    epochs[0].write_bytes(content)
    project.manifest("sources: {run: run}\naverages: {mean: {from: run}}")
    assert "model-01.keras: 'model.weights.h5' fails its stored checksum" in project.failure()


@pytest.mark.parametrize("library, suffix", [(tf_keras, ".h5")])
def test_a_heap_that_would_hang_the_library_is_an_error(project, epochs):
    content = bytearray(epochs[0].read_bytes())
    first = content.index(b"GCOL") + 16
    content[first : first + 16] = bytes(16)
    epochs[0].write_bytes(content)
    assert "truncated or damaged" in project.run("export", epochs[0], "-o", "out.safetensors", code=1).err


@pytest.mark.parametrize("way", ["external link", "soft link", "external storage", "virtual"])
def test_a_file_that_points_elsewhere_is_refused(project, way):
    other, raw = str(project / "other.h5"), str(project / "other.bin")
    np.ones(2, "float32").tofile(raw)
    with h5py.File(other, "w") as file:
        file["secret"] = np.ones(2, "float32")
    with h5py.File(project / "model.weights.h5", "w") as file:
        group = file.create_group("vars")
        if way == "external storage":
            group.create_dataset("0", (2,), "float32", external=[(raw, 0, 8)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((2,), "float32")
            layout[:] = h5py.VirtualSource(other, "secret", (2,))
            group.create_virtual_dataset("0", layout)
        else:
            group["0"] = h5py.SoftLink("/vars") if way == "soft link" else h5py.ExternalLink(other, "secret")
    error = project.run("export", "model.weights.h5", "-o", "out.safetensors", code=1).err
    assert "'vars/0' is a link or a dataset kept elsewhere" in error


@pytest.mark.parametrize(
    "fill, fact",
    [
        (lambda file: file.create_dataset("images", data=INPUTS), "not one that Keras wrote"),
        (lambda file: file.create_dataset("vars/0", (1 << 40,), "float32", chunks=(8,)), "for each stored byte"),
        (lambda file: file.create_group("vars").update(loop=file["/"]), "linked twice"),
    ],
)
def test_other_hdf5_files_are_refused(project, fill, fact):
    with h5py.File(project / "other.h5", "w") as file:
        fill(file)
    assert fact in project.run("export", "other.h5", "-o", "out.safetensors", code=1).err
