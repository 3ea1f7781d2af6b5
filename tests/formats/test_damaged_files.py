"""Damaged and hostile files give a clear error and nothing else. `scripts/fuzz` looks for more of them."""

import functools
import json
import operator
import pickle
import random
import re
import sys
import zipfile

import crafted
import h5py
import numpy as np
import pytest
from crafted import opcodes, tensor, torch_zip

import ckptbuild
from ckptbuild.formats.tensorflow import wire
from ckptbuild.storage import digests

WEIGHTS = np.arange(1, 65, dtype=np.float32)
OUTPUTS = {"torch": "w.pt", "npz": "w.npz", "safetensors": "w.safetensors", "tf_checkpoint": "w", "tfjs": "w"}


def refusal(project, *args):
    said = project.run(*args, code=1).err
    assert "fault in ckptbuild" not in said and not (project / "out.npz").exists()
    return said


def export_refusal(project, name="input"):
    return refusal(project, "export", name, "-o", "out.npz")


def written(project, kind):
    """A sound checkpoint's name, and its files."""
    crafted.safetensors(project / "source", data=WEIGHTS.tobytes())
    project.run("export", "source", "--format", kind, "-o", OUTPUTS[kind])
    path = (project / OUTPUTS[kind]).rename(project / "input")
    files = [file for file in sorted(path.iterdir()) if file.name != "checkpoint"] if path.is_dir() else [path]
    return "input/model.ckpt" if kind == "tf_checkpoint" else "input", files


def changed(value, path, new):
    *parents, last = path
    holder = functools.reduce(operator.getitem, parents, value)
    if new is KeyError:
        del holder[last]
    else:
        holder[last] = new
    return value


CALLS = {
    "reduce": b"ctripwire\ntrip\n)R",
    "builtin": b"cbuiltins\nopen\n" + opcodes(("tripped", "w")) + b"R",
    "stack global": opcodes("tripwire") + opcodes("trip") + b"\x93)R",
    "instance": b"(itripwire\ntrip\n",
    "object": b"(ctripwire\ntrip\no",
    "new object": b"ctripwire\ntrip\n)\x81}b",
    "new object with keywords": b"ctripwire\ntrip\n)}\x92",
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("container", ["torch", "npz", "distributed"])
def test_a_pickle_imports_and_calls_nothing(project, monkeypatch, container, call):
    project.write("tripwire.py", "open('tripped', 'w').close()\nclass trip: pass")
    monkeypatch.syspath_prepend(project.root)
    whole = b"\x80\2" + CALLS[call] + b"."
    if container == "torch":
        torch_zip(project / "input", b"}(" + opcodes("w") + tensor() + opcodes("x") + CALLS[call] + b"u")
    elif container == "npz":
        with open(project / "input", "wb") as file:
            np.savez(file, w=WEIGHTS)
        with zipfile.ZipFile(project / "input", "a") as archive, archive.open("x.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, {"descr": "|O", "fortran_order": False, "shape": ()})
            member.write(whole)
    else:
        project.path("input/.metadata").write_bytes(whole)
    for command in (["inspect", "input"], ["average", "input", "-o", "mean"]):
        project.run(*command, code=1 if container == "distributed" else 0)
    assert "tripwire" not in sys.modules and not (project / "tripped").exists()

    monkeypatch.chdir(project.root)  # Python's own loader shows that the trap was live
    getattr(pickle.loads(whole), "close", list)()
    sys.modules.pop("tripwire", None)
    assert (project / "tripped").exists()


@pytest.mark.parametrize("name", ["../outside", "inner/../../outside", "..\\outside", "{root}/outside"])
@pytest.mark.parametrize("kind", ["huggingface", "tfjs", "distributed"])
def test_a_list_of_shards_cannot_point_outside_its_folder(project, kind, name):
    name = name.format(root=project.root)
    crafted.safetensors(project / "outside")
    project.path("input/inner").mkdir()
    if kind == "huggingface":
        project.write("input/model.safetensors.index.json", json.dumps({"weight_map": {"w": name}}))
    elif kind == "tfjs":
        weights = [{"name": "w", "dtype": "bool", "shape": [(project / "outside").stat().st_size]}]
        project.write("input/weights_manifest.json", json.dumps([{"paths": [name], "weights": weights}]))
    else:
        place = b"N)R" + opcodes({"relative_path": name}) + b"b"
        (project / "input/.metadata").write_bytes(b"N)R}" + opcodes("storage_data") + b"}N" + place + b"ssb.")
    assert re.search("is not inside its folder|is no file of this folder", export_refusal(project))


@pytest.mark.parametrize("kind", ["torch", "npz", "tf_checkpoint"])
def test_a_flipped_bit_in_a_tensor_fails_its_checksum(project, kind):
    name, files = written(project, kind)
    data = bytearray(files[0].read_bytes())
    data[data.index(WEIGHTS.tobytes()) + 100] ^= 1
    files[0].write_bytes(data)
    for command in (["export", name], ["average", name, "source"]):
        assert re.search("fails its stored checksum|Bad CRC", refusal(project, *command, "-o", "out.npz"))


@pytest.mark.parametrize("kind", ["torch", "npz", "tf_checkpoint"])
def test_no_flipped_bit_anywhere_changes_a_value(project, kind):
    name, files = written(project, kind)
    chance, refused = random.Random(0), 0
    for file in files:
        sound = file.read_bytes()
        for place in chance.sample(range(len(sound)), 100):
            file.write_bytes(sound[:place] + bytes([sound[place] ^ 1 << chance.randrange(8)]) + sound[place + 1 :])
            try:
                read = dict(ckptbuild.open_checkpoint(project / name))
            except ckptbuild.Error:
                refused += 1
            else:
                assert list(read) == ["w"] and read["w"].tobytes() == WEIGHTS.tobytes(), place
        file.write_bytes(sound)
    assert refused > 30


@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_file_cut_anywhere_is_refused(project, kind):
    name, files = written(project, kind)
    for file in files:
        sound = file.read_bytes()
        for size in range(0, len(sound), 7):
            file.write_bytes(sound[:size])
            with pytest.raises(ckptbuild.Error):
                dict(ckptbuild.open_checkpoint(project / name))
        file.write_bytes(sound)


@pytest.mark.parametrize("field", ["name", "part", "values"])
def test_a_number_where_tensorflow_has_bytes_allocates_nothing(project, field):
    sound = {"name": b"w", "values": wire.message((5, crafted.ONE))}
    crafted.tf_v1(project / "sound", **sound)
    assert ckptbuild.open_checkpoint(project / "sound")["w"] == 1
    crafted.tf_v1(project / "input", **sound | {field: wire.message((5, 1 << 60)) if field == "values" else 1 << 60})
    assert "damaged" in export_refusal(project)


def test_a_zip_whose_directory_is_empty(project):
    torch_zip(project / "input", tensor())
    (project / "input").write_bytes((project / "input").read_bytes()[:-22] + b"PK\5\6" + bytes(18))
    assert "damaged" in export_refusal(project)


def test_a_zip_entry_whose_length_hides_the_next(project):
    np.savez(project / "input.npz", a=WEIGHTS, b=WEIGHTS)
    data = bytearray((project / "input.npz").read_bytes())
    data[data.index(b"PK\1\2") + 33] ^= 1  # the length of its comment
    (project / "input.npz").write_bytes(data)
    assert len(np.load(project / "input.npz")) == 1
    assert "damaged" in export_refusal(project, "input.npz")


def test_safetensors_metadata_that_its_library_would_refuse(project):
    header = {"__metadata__": {"a": [1]}, "w": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]}}
    crafted.safetensors(project / "input", header)
    assert "not all text" in export_refusal(project)


@pytest.mark.parametrize("kind", ["npz", "safetensors", "tf_checkpoint"])
def test_half_a_character_in_a_name(project, kind):
    torch_zip(project / "input", b"}" + opcodes("w\ud800") + tensor() + b"s")
    assert "is not Unicode text" in refusal(project, "export", "input", "--format", kind, "-o", OUTPUTS[kind])


def test_a_shard_whose_name_is_too_long(project):
    project.write("input/model.safetensors.index.json", json.dumps({"weight_map": {"w": "x" * 300}}))
    assert "missing" in export_refusal(project)


def test_a_keras_config_that_is_not_json(project):
    with h5py.File(project / "tree", "w") as tree:
        tree["layers/dense/vars/0"] = WEIGHTS
    with zipfile.ZipFile(project / "input", "w") as archive:
        archive.writestr("config.json", b"{\xff")
        archive.write(project / "tree", "model.weights.h5")
    assert "damaged" in refusal(project, "average", "input", "--optimizer", "drop", "-o", "out.keras")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("include: 'a{99999999999}'", "not a regex"),
        (f"include: '{'(' * 3000}'", "not a regex"),
        ('output: "runs\\0/a"', "NUL"),
        ('needs: "a\\0"', "NUL"),
    ],
    ids=["count", "brackets", "output", "needs"],
)
def test_a_manifest_with_text_that_no_regex_or_path_can_hold(project, keys, message):
    project.manifest(f"sources: {{run: run}}\nexports: {{e: {{from: run, format: npz, {keys}}}}}")
    assert message in project.run("status", code=2).err


@pytest.fixture
def run(project):
    for step in (1, 2):
        crafted.safetensors(project.path(f"run/step-{step}.safetensors"))
    project.manifest("sources: {run: run}\nexports: {web: {from: run, format: tfjs}}")
    return project


RECORDS = [
    (["recipe"], "text"),
    (["size"], KeyError),
    (["digest"], []),
    (["output"], "a\0/b"),
    (["inputs"], True),
    (["inputs", 0], 1),
    (["inputs", 0, "score"], 2**1024),
    (["inputs", 0, "digest"], KeyError),
    (["inputs", 0, "path"], "\ud800"),
]


@pytest.mark.parametrize(("path", "new"), RECORDS)
def test_a_lock_with_a_wrong_value(run, path, new):
    run.build()
    lock = json.loads((run / "ckptbuild.lock").read_text())
    run.write("ckptbuild.lock", json.dumps(changed(lock, ["targets", "web", *path], new)))
    assert "not a valid lock file" in run.run("status", code=2).err


@pytest.mark.parametrize(
    ("path", "new"),
    [
        *((["record", *path], new) for path, new in RECORDS),
        (["record", "inputs"], [{"path": "a", "digest": ""}] * 2),
        (["files", "../../../../outside"], "a stored file"),
        (["files", "{root}/outside"], "a stored file"),
        (["files", "extra"], "../../../ckptbuild.yaml"),
    ],
)
def test_a_cache_entry_that_is_wrong_or_points_outside_is_a_miss(run, path, new):
    run.build("--cache", "cache")
    run.run("clean")
    path = [part.format(root=run.root) if isinstance(part, str) else part for part in path]
    for entry in (run / "cache/v1/results").iterdir():  # one by its inputs, and one by its digest
        result = json.loads(entry.read_text())["result"]
        changed(result, path, min(result["files"].values()) if new == "a stored file" else new)
        entry.write_text(json.dumps({"result": result, "check": digests.of_value([entry.name, result])}))
    assert run.states("--cache", "cache") == {"web": "built"}
    assert not [*run.root.parent.rglob("outside"), *run.root.rglob("extra")] and (run / "ckptbuild.yaml").exists()


@pytest.mark.parametrize(
    ("path", "new"),
    [
        (["terms"], KeyError),
        (["fixed"], 1),
        (["template"], []),
        (["template", "newest"], KeyError),
        (["template", "newest", "digest"], None),
        (["inputs", 0, "step"], "1"),
        (["inputs", 0, "step"], KeyError),
        (["sums", 0, 1], "float65"),
        (["sums", 0, 2], [{}]),
        (["sums", 0, 3], 64.5),
    ],
)
def test_a_running_sum_with_a_wrong_value_is_refused_and_kept(run, path, new):
    run.manifest("sources: {run: run}\naverages: {all: {from: run, running: true}}")
    run.build()
    state = run / "build/all.safetensors.state"
    data = state.read_bytes()
    start = len(data) - 40 - int.from_bytes(data[-8:], "little")
    text = json.dumps(changed(json.loads(data[start:-40]), path, new)).encode()
    state.write_bytes(data := data[:start] + text + digests.of_bytes(text).encode() + len(text).to_bytes(8, "little"))
    crafted.safetensors(run / "run/step-3.safetensors", data=bytes(4))
    assert "state: damaged" in run.failure() and state.read_bytes() == data
