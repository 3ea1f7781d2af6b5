"""npz and npy files, judged by NumPy."""

import io
import pickletools
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file


def arrays(value):
    numbers = np.arange(6).reshape(2, 3) + value
    return {
        **{code: numbers.astype(code) for code in ("f2", "f4", "f8", "c8", "i1", "u2", "i4", "i8", "u8")},
        "mask": numbers > 2,
        "scalar": np.array(value, "f4"),
        "empty": np.zeros((0, 3), "f4"),
        "größer/als:0": np.arange(300_000, dtype="f4") + value,
    }


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True, err_msg=name)


def load(path):
    if path.suffix == ".npy":
        return np.load(path, allow_pickle=True).item()
    with np.load(path, allow_pickle=True) as archive:
        return dict(archive)


def export(project, tensors, keys):
    save_file(tensors, project / "in.safetensors")
    project.manifest(f"sources: {{run: in.safetensors}}\nexports: {{out: {{from: run, {keys}}}}}")


EXPORTS = [("format: npz", "npz"), ("format: npz, compress: true", "npz"), ("format: npy", "npy")]


@pytest.mark.parametrize(("keys", "suffix"), EXPORTS)
def test_numpy_loads_an_export(project, keys, suffix):
    export(project, arrays(1) | {"brain": np.array([1.5, -np.inf], ml_dtypes.bfloat16)}, keys)
    assert "widened to float32" in " ".join(project.run("build").err.split())
    loaded = load(project / f"build/out.{suffix}")
    assert_same(loaded, arrays(1) | {"brain": np.array([1.5, -np.inf], "f4")})
    assert all(array.flags.writeable for array in loaded.values())


@pytest.mark.parametrize("keys", [keys for keys, _ in EXPORTS])
def test_a_type_that_numpy_lacks_is_an_error(project, keys):
    export(project, {"small": np.ones(2, ml_dtypes.float8_e4m3fn)}, keys)
    assert "cannot hold 'small'" in project.failure()


def test_a_compressed_archive_is_smaller_and_holds_no_time(project):
    export(project, {"w": np.zeros(100_000, "f4")}, "format: npz, compress: true")
    project.build()
    assert (project / "build/out.npz").stat().st_size < 2000
    with zipfile.ZipFile(project / "build/out.npz") as archive:
        assert [info.date_time for info in archive.infolist()] == [(1980, 1, 1, 0, 0, 0)]


def test_the_pickle_names_only_what_every_numpy_has(project):
    export(project, arrays(1), "format: npy")
    project.build()
    with open(project / "build/out.npy", "rb") as file:
        assert np.lib.format.read_magic(file) == (1, 0)
        assert np.lib.format.read_array_header_1_0(file) == ((), False, object)
        named = {argument for code, argument, _ in pickletools.genops(file) if "GLOBAL" in code.name}
    assert named == {"numpy ndarray", "numpy dtype"}


def unusual(value):
    cube = np.arange(24, dtype="f4").reshape(2, 3, 4) + value
    return {
        "fortran": np.asfortranarray(cube),
        "big": cube.astype(">f8"),
        "big_complex": (cube + 2j).astype(">c8"),
        "big_fortran": np.asfortranarray(cube.astype(">f2")),
        "big_integers": cube.astype(">i4"),
    }


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_average_is_a_drop_in_for_the_newest(project, save):
    def everything(value):
        return {
            **arrays(value),
            **unusual(value),
            "text": np.array(["run" * value]),
            "config": np.array({"step": value}),
            "date": np.array(value, "datetime64[D]"),
            "records": np.full(2, value, [("a", "f4"), ("b", "i2")]),
        }

    for step in (1, 3):
        save(project.path(f"run/step-{step}.npz"), **everything(step))
        with zipfile.ZipFile(project / f"run/step-{step}.npz", "a") as archive:
            archive.writestr("notes.txt", f"step {step}")
    project.manifest("sources: {run: run}\naverages: {mean: {from: run}}")
    project.build()
    mean = {name: array for name, array in everything(2).items() if array.dtype.kind in "fc"}
    found = load(project / "build/mean.npz")
    assert found.pop("notes.txt") == b"step 3"
    assert_same(found, everything(3) | mean)


def test_an_export_has_the_numbers_alone_and_unpickles_nothing(project):
    class Trap:
        def __reduce__(self):
            return open, (str(project / "sprung"), "w")

    np.savez(project / "in.npz", **unusual(1), trap=np.array(Trap()), text="words")
    project.run("export", "in.npz", "-o", "out.safetensors")
    expected = {name: array.astype(array.dtype.newbyteorder("<")) for name, array in unusual(1).items()}
    assert_same(load_file(project / "out.safetensors"), expected)
    assert not (project / "sprung").exists()


def test_weights_of_no_known_type_are_not_passed_off_as_averaged(project):
    for step in (1, 3):
        np.savez(project.path(f"run/step-{step}.npz"), w=np.ones(2), brain=np.full(2, step, ml_dtypes.float8_e4m3fn))
    project.manifest("sources: {run: run}\naverages: {mean: {from: run}}")
    assert "'brain'" in project.failure()


def member(version=(1, 0)):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.array([1, 2, 3], "f4"), version)
    return file.getvalue()


def source(project, data):
    with zipfile.ZipFile(project / "in.npz", "w") as archive:
        archive.writestr("w.npy", data)
    project.manifest("sources: {run: in.npz}\nexports: {out: {from: run, format: npz}}")


@pytest.mark.parametrize("data", [member((2, 0)), member((3, 0)), member().replace(b"(3,), } ", b"(3L,), }")])
def test_every_version_of_the_header_is_read(project, data):
    source(project, data)
    project.build()
    assert load(project / "build/out.npz")["w"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "data",
    [
        member()[:-1],
        member()[:40],
        member()[1:],
        member().replace(b"(3,), } ", b"(-3,), }"),
        member().replace(b"False", b"f(1) "),
    ],
)
def test_a_damaged_member_is_one_error(project, data):
    source(project, data)
    assert "in.npz: damaged" in project.failure()


def test_a_flipped_bit_fails_the_checksum(project):
    source(project, member().replace(b"(3,), }    ", b"(30003,), }") + bytes(120_000))
    data = bytearray((project / "in.npz").read_bytes())
    data[100_000] ^= 1
    (project / "in.npz").write_bytes(data)
    assert "checksum" in project.failure()


def test_bfloat16_is_averaged_and_written_back_untyped_as_mlx_has_it(project):
    for step in (1, 2):
        np.savez(project.path(f"run/step-{step}.npz"), brain=np.full((2, 3), step, ml_dtypes.bfloat16).view("V2"))
    project.run("average", "run", "-o", "mean.npz")
    brain = np.load(project / "mean.npz")["brain"]
    assert (brain.dtype, brain.view(ml_dtypes.bfloat16).tolist()) == (np.dtype("V2"), [[1.5] * 3] * 2)
