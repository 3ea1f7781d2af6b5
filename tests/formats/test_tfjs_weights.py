"""TF.js weights, judged by TF.js in Node and by tensorflowjs's own writer."""

import importlib
import importlib.util
import json
import sys

import ml_dtypes
import numpy as np
import pytest
from node import load_in_node
from safetensors.numpy import load_file, save_file

FORMS = [None, "uint8", "uint16", "float16"]


@pytest.fixture
def write_weights(monkeypatch):
    spec = importlib.util.find_spec("tensorflowjs") or pytest.skip("run scripts/setup-tfjs")
    # The package's __init__ needs more than is installed.
    monkeypatch.setitem(sys.modules, "tensorflowjs", importlib.util.module_from_spec(spec))
    writer = importlib.import_module("tensorflowjs.write_weights")

    def write(folder, groups, form=None, size=4 << 20):
        folder.mkdir(parents=True)
        entries = [[{"name": name, "data": data} for name, data in group.items()] for group in groups]
        return writer.write_weights(entries, str(folder), size, quantization_dtype_map=form and {form: True})

    return write


def prepare(project, tensors, form=None, keys=""):
    if any(tensor.dtype.type.__module__ == "ml_dtypes" for tensor in tensors.values()):
        save_file(tensors, project / "in")
    else:
        with open(project / "in", "wb") as file:
            np.savez(file, **tensors)
    keys += f", quantize: {form}" if form else ""
    project.manifest(f"sources: {{run: in}}\nexports: {{web: {{from: run, format: tfjs, output: web{keys}}}}}")


def export(project, tensors, form=None, keys=""):
    """The fields of each weight, from a manifest that must be strict JSON, and what was said."""
    prepare(project, tensors, form, keys)
    said = project.run("build").err
    (group,) = json.loads((project / "web/weights_manifest.json").read_text(), parse_constant=pytest.fail)
    return {fields["name"]: fields for fields in group["weights"]}, " ".join(said.split())


def ordinary():
    random = np.random.default_rng(0)
    return {
        "several/blocks": random.standard_normal((700, 801), np.float32),
        "positive": random.uniform(3, 4, 33).astype("f4"),
        "negative": random.uniform(-4, -3, 33).astype("f4"),
        "from_zero": np.array([0, 0.5, 7], "f4"),
        "halves": np.arange(-127.5, 128, dtype="f4"),  # every value is a tie, and the last rounds past the top
        "tiny": random.standard_normal(9, np.float32) * np.float32(1e-40),
        "constant": np.full((2, 3), 0.3, "f4"),
        "scalar": np.array(2.5, "f4"),
        "half": random.standard_normal(7).astype("f2"),
        "double": random.standard_normal(7),
        "ids": np.arange(-3, 700, dtype="i4"),
        "long": np.array([-(2**31), 2**31 - 1]),
        "mask": np.array([True, False, True]),
        "complex": np.array([1 + 2j, -3j], "c8"),
    }


@pytest.mark.parametrize("form", FORMS)
def test_shards_equal_those_of_tensorflowjs(project, write_weights, form):
    random = np.random.default_rng(1)
    tensors = ordinary() | {
        f"random{i}": (random.normal(random.normal(), 1, 200) * 10 ** random.uniform(-8, 3)).astype("f4")
        for i in range(100)
    }
    expected = write_weights(project / "theirs", [tensors], form, 100_001)
    export(project, tensors, form, ", shard_size: 100001")
    assert json.loads((project / "web/weights_manifest.json").read_text()) == expected
    assert len(expected[0]["paths"]) > 5
    for name in expected[0]["paths"]:
        assert (project / "web" / name).read_bytes() == (project / "theirs" / name).read_bytes()


@pytest.mark.parametrize("form", FORMS)
def test_tfjs_loads_the_weights_with_the_error_reported(project, form):
    tensors = ordinary()
    export(project, tensors, form, ", shard_size: 300kB")
    loaded = load_in_node(project / "web")
    assert loaded.keys() == tensors.keys()
    errors = {}
    for name, tensor in tensors.items():
        assert loaded[name].shape == tensor.shape
        if tensor.dtype.kind != "f":
            np.testing.assert_array_equal(loaded[name], tensor)
            continue
        tensor = tensor.astype("f4")
        largest, span = float(abs(tensor).max()), float(np.ptp(tensor))
        step = {None: 0, "uint8": span / 255, "uint16": span / 65535, "float16": largest / 1024 + 2**-24}[form]
        errors[name] = float(abs(loaded[name] - tensor).max())
        assert errors[name] <= step / 2 + (largest * 2**-23 + 2**-149 if form else 0), name
    if form:
        worst = max(errors, key=errors.get)
        reported = project.build("-B")["web"]["details"]["quantization"]
        assert reported == {"worst_error": pytest.approx(errors[worst]), "tensor": worst}


@pytest.mark.parametrize("form", FORMS[1:])
def test_what_cannot_be_quantised_stays_float32(project, form):
    late_nan = np.ones(300_000, "f4")
    late_nan[-1] = np.nan
    kept = {
        "mask": np.array([0, -np.inf], "f4"),
        "all_infinite": np.array([np.inf], "f4"),
        "late_nan": late_nan,
        "large": np.array([1, 65520] if form == "float16" else [-3.40282e38, 3.40282e38], "f4"),
    }
    fields, said = export(
        project,
        kept | {"fine": np.array([1, 65504], "f4"), "empty": np.zeros((0, 2), "f4")},
        form,
        ", nonfinite: allow",
    )
    assert [name for name in fields if "quantization" in fields[name]] == ["fine"]
    assert "kept as float32" in said and all(name in said for name in kept)
    loaded = load_in_node(project / "web")
    for name, tensor in kept.items():
        np.testing.assert_array_equal(loaded[name], tensor)
    assert loaded["empty"].shape == (0, 2)


def test_every_type_becomes_one_that_tfjs_has(project):
    integers = {name: np.array([0, 3, 127], name) for name in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")}
    floats = {str(kind): np.array([0, 3, 255], kind) for kind in ("f2", "f8", ml_dtypes.bfloat16)}
    fields, said = export(project, integers | floats | {"mask": np.array([True, False])}, "uint8")
    assert {name for name in fields if "quantization" in fields[name]} == set(floats)
    assert "rounded to float32: f8" in said
    loaded = load_in_node(project / "web")
    assert (loaded["mask"].dtype, loaded["mask"].tolist()) == (bool, [True, False])
    for tensors, dtype in ((integers, "i4"), (floats, "f4")):
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(loaded[name], tensor.astype(dtype), strict=True)


@pytest.mark.parametrize(
    "tensor",
    [
        np.array([0, 2**31]),
        np.array([-(2**31) - 1, 0]),
        np.array([2**31], "u4"),
        np.array([2**64 - 1], "u8"),
        np.array([1e39]),
        np.array([1], ml_dtypes.float8_e4m3fn),
    ],
)
def test_a_value_that_tfjs_cannot_hold_is_an_error(project, tensor):
    prepare(project, {"odd": tensor})
    assert "'odd'" in project.failure()
    assert not (project / "web").exists()


def test_a_shard_size_that_would_flood_the_folder_is_refused(project):
    prepare(project, {"w": np.zeros(30_000, "f4")}, keys=", shard_size: 1")
    assert "120,000 shards" in project.failure()


def test_a_rebuild_leaves_no_old_shard(project):
    export(project, {"w": np.arange(100, dtype="f4")}, None, ", shard_size: 100")
    export(project, {"w": np.arange(100, dtype="f4")}, "uint8", ", shard_size: 100")
    assert sorted(file.name for file in (project / "web").iterdir()) == [
        "group1-shard1of1.bin",
        "weights_manifest.json",
    ]


def read_back(project, path):
    project.run("export", path, "-o", "out.safetensors")
    return load_file(project / "out.safetensors")


@pytest.mark.parametrize("form", FORMS)
def test_weights_read_as_tfjs_decodes_them(project, write_weights, form):
    groups = write_weights(project / "web", [ordinary(), {"second/group": np.arange(5, dtype="f4")}], form, 100_001)
    # Older converters quantised integers too.
    old = {"dtype": "uint8", "min": -2.5, "scale": 1}
    groups.append({"paths": ["old"], "weights": [{"name": "old", "shape": [6], "dtype": "int32", "quantization": old}]})
    (project / "web/old").write_bytes(bytes(range(6)))
    project.write("web/weights_manifest.json", json.dumps(groups))
    expected, ours = load_in_node(project / "web"), read_back(project, "web")
    assert ours.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(ours[name], tensor, strict=True)


@pytest.mark.parametrize("path", ["web", "web/model.json"])
def test_a_model_is_read_without_its_strings_and_optimizer(project, write_weights, path):
    tensors = {"words": np.array(["ab", "", "é"], object), "w": np.array([1, 2], "f4"), "w/m": np.zeros(2, "f4")}
    groups = write_weights(project / "web", [tensors], size=7)
    groups[0]["weights"][2]["group"] = "optimizer"
    (project / "web/weights_manifest.json").unlink()
    project.write("web/model.json", json.dumps({"modelTopology": {"pad": "x" * 999}, "weightsManifest": groups}))
    assert {name: tensor.tolist() for name, tensor in read_back(project, path).items()} == {"w": [1, 2]}


def test_their_average_is_a_safetensors_file(project, write_weights):
    for step in (1, 3):
        write_weights(project / f"run/step-{step}", [{"w": np.array([0, 255 * step], "f4")}], "uint8")
    project.manifest("sources: {run: run}\naverages: {mean: {from: run}}")
    project.build()
    assert load_file(project / "build/mean.safetensors")["w"].tolist() == [0, 510]


@pytest.mark.parametrize(
    ("paths", "fields", "fact"),
    [
        (["gone"], {}, "missing"),
        (["../shard"], {}, "not inside its folder"),
        (["shard"], {"shape": [3]}, "truncated"),
        (["shard"], {"shape": [1]}, "more bytes"),
        (["shard"], {"shape": [-2]}, "impossible shape"),
        (["shard"], {"dtype": "float64"}, "TF.js does not read"),
        (["shard"], {"dtype": "string", "shape": [2**60]}, "truncated"),
        (["shard"], {"quantization": {"dtype": "uint8"}}, "damaged"),
    ],
)
def test_a_damaged_manifest_is_one_error(project, paths, fields, fact):
    project.path("web/shard").write_bytes(bytes(8))
    weights = [{"name": "w", "shape": [2], "dtype": "float32", **fields}]
    project.write("web/net-weights_manifest.json", json.dumps([{"weights": weights, "paths": paths}]))
    project.manifest("sources: {run: web/net-weights_manifest.json}\nexports: {out: {from: run, format: npz}}")
    assert fact in project.failure()
