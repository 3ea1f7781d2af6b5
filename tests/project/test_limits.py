"""Past each limit the refusal is clear, and comes under caps on memory and CPU time. Below, many inputs fit."""

import json
import os
import re
import struct
import zipfile
from pathlib import Path

import crafted
import h5py
import numpy as np
import pytest
from crafted import opcodes, tensor, torch_zip
from safetensors.numpy import load_file, save_file

from ckptbuild import limits
from ckptbuild.formats.tensorflow import table, wire

resource = pytest.importorskip("resource")

HUGE = 4 << 30  # of a sparse file


def capped(project, *args, memory=1 << 30, files=256):
    """The exit code and the messages of a process that the system stops past 60 s of CPU, or past `memory`."""

    def cap():
        for kind, most in (("DATA", memory), ("CPU", 60), ("NOFILE", files)):
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (most, most))

    child = project.spawn(*args, preexec_fn=cap, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    out, err = child.communicate()
    return child.returncode, out + err


def sparse(path, head, tail=b""):
    with open(path, "wb") as file:
        file.write(head)
        file.truncate(HUGE - len(tail))
        file.seek(0, os.SEEK_END)
        file.write(tail)


def long_header(path):
    sparse(path, (HUGE // 2).to_bytes(8, "little") + b'{"w"')


def long_zip_directory(path):
    np.savez(path.with_suffix(".npz"), w=1)
    end = struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, HUGE // 2, 0, 0)
    sparse(path, path.with_suffix(".npz").read_bytes(), end)


def long_pickle(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a/data.pkl", "w") as f,
    ):
        for _ in range((limits.HEADER_BYTES >> 20) + 1):
            f.write(bytes(1 << 20))


def long_tf_block(path):
    handles = b"\0\0" + wire.packed(0) + wire.packed(HUGE // 2)
    sparse(path, b"", handles.ljust(40, b"\0") + table.dump({})[-8:])


def snappy_bomb(path):
    block = wire.packed(HUGE - 1) + b"\0a\1"
    handles = b"\0\0\0" + wire.packed(len(block) - 1)
    path.write_bytes(block + table.masked(table.CRC32C.compute(block)) + handles.ljust(40, b"\0") + table.dump({})[-8:])


def many_tensors(path):
    crafted.safetensors(path, b"{%b}" % b",".join(b'"%d":0' % n for n in range(limits.TENSORS + 1)))


def pickled(body):
    return lambda path: torch_zip(path, body())


def wide(count, value):
    """A dict of `count` keys that all hold one object."""
    return b"}(N" + value + b"q\0" + b"".join(b"J%bh\0" % n.to_bytes(4, "little") for n in range(count)) + b"u"


def repeated_shards(path):
    path.mkdir()
    with open(path / "shard", "wb") as file:
        file.truncate(1 << 20)
    weights = [{"name": "w", "dtype": "float32", "shape": [2000 << 18]}]
    (path / "weights_manifest.json").write_text(json.dumps([{"paths": ["shard"] * 2000, "weights": weights}]))


FILES = {
    "header": (long_header, limits.HEADER_BYTES),
    "zip directory": (long_zip_directory, limits.HEADER_BYTES),
    "pickle size": (long_pickle, limits.HEADER_BYTES),
    "tf block": (long_tf_block, limits.HEADER_BYTES),
    "snappy": (snappy_bomb, 7 * limits.EXPANSION),
    "tensors": (many_tensors, limits.TENSORS),
    "opcodes": (pickled(lambda: b"N" + b"q\0" * limits.OPCODES), limits.OPCODES),
    "containers": (pickled(lambda: b"N)q\0" + b"h\0R" * (limits.NODES + 1)), limits.NODES),
    "nesting": (pickled(lambda: tensor() + b"\x85" * 100_000), limits.NESTING),
    "nested key": (pickled(lambda: b"})" + b"2\x86" * 200 + b"Ns"), limits.NESTING),
    "shared dicts": (pickled(lambda: wide(3000, wide(3000, tensor()))), limits.NODES),
    "long names": (pickled(lambda: b"}" + opcodes("x" * 10**6) + wide(10**4, tensor()) + b"s"), limits.HEADER_BYTES),
    "shared state": (
        pickled(lambda: b"(" + wide(10**5, b"N") + b"q\1" + b"N)Rh\1b" * 10**5 + b"l"),
        limits.OPCODES,
    ),
    "repeating views": (pickled(lambda: wide(1000, tensor((1 << 24,), (0,)))), limits.EXPANSION),
    "repeated shards": (repeated_shards, limits.EXPANSION),
    "dimensions": (pickled(lambda: tensor((1,) * 33, (1,) * 33)), limits.DIMENSIONS),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_checkpoint_past_a_limit_is_refused(project, kind):
    make, limit = FILES[kind]
    make(project / "input")
    code, said = capped(project, "export", "input", "-o", "out.safetensors")
    assert code == 1 and re.search(rf"input: .*past the limit of {limit:,}\b", said), said


def test_an_hdf5_string_that_claims_gigabytes_is_an_error(project):
    with h5py.File(project / "input", "w") as file:
        file.create_group("vars").attrs["name"] = "x" * 77
    data = (project / "input").read_bytes()
    heap = struct.pack("<Q", data.index(b"GCOL"))
    (project / "input").write_bytes(data.replace(struct.pack("<I", 77) + heap, struct.pack("<I", 3 << 30) + heap))
    code, said = capped(project, "export", "input", "-o", "out.safetensors")
    assert code == 1 and "input: truncated or damaged" in said, said


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_a_config_that_nests_too_deep_is_carried_but_not_rewritten(project, opening, closing):
    config = f'{{"model_type": "x", "a": {opening * 3000}1{closing * 3000}}}'
    project.write("input/config.json", config)
    save_file({"w": np.ones(3, np.float32)}, project / "input/model.safetensors")
    project.run("average", "input", "-o", "same")
    assert (project / "same/config.json").read_text() == config
    said = project.run("average", "input", "--dtype", "float16", "-o", "cast", code=1).err
    assert re.search(rf"input/config\.json: .*past the limit of {limits.NESTING} levels", said), said


def test_a_config_too_deep_for_the_stack_is_named(project):
    project.write("input/config.json", f'{{"model_type": "x", "a": {"[" * 500_000}{"]" * 500_000}}}')
    save_file({"w": np.ones(3, np.float32)}, project / "input/model.safetensors")
    said = project.run("average", "input", "--dtype", "float16", "-o", "cast", code=1).err
    assert "input/config.json: not a JSON object" in said, said


def laughs(first, levels=12):
    rows = (f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, levels))
    return "\n".join(["vars:", f"  a0: &a0 {first}", *rows])


def matrices(count, axes, rest=""):
    matrix = ", ".join(f"{name}: {list(range(100))}" for name in "abcde"[:axes])
    first = f"commands:\n  c0: &c {{run: 'true', matrix: {{{matrix}}}, {rest}}}\n"
    return first + "".join(f"  c{n}: *c\n" for n in range(1, count))


MANIFESTS = {
    "size": lambda: "#" * (limits.MANIFEST_BYTES + 1),
    "nesting": lambda: "vars: " + "[" * 500,
    "nesting by aliases": lambda: (
        "vars:\n  a0: &a0 x\n"
        + "".join(f"  a{n}: &a{n} {'[' * 90}*a{n - 1}{']' * 90}\n" for n in range(1, 30))
        + "sources: {run: *a29}"
    ),
    "aliases": lambda: laughs("x"),
    "aliases of long text": lambda: laughs("x" * 10**6, 6) + "\nsources: {run: *a5}",
    "variables": lambda: (
        "vars:\n  a0: xx\n"
        + "".join(f"  a{n}: ${{a{n - 1}}}${{a{n - 1}}}\n" for n in range(1, 60))
        + "sources: {run: '${a59}'}"
    ),
    "matrix": lambda: matrices(1, 5),
    "many matrices": lambda: matrices(3000, 2),
    "matrix of long targets": lambda: matrices(1, 2, f"needs: {list(range(50_000))}"),
    "matrix of long values": lambda: f"commands: {{c: {{run: '{'${a}' * 10**5}', matrix: {{a: [{'x' * 10**5}]}}}}}}",
}


@pytest.mark.parametrize("kind", MANIFESTS)
def test_a_manifest_past_a_limit_is_refused(project, kind):
    project.manifest(MANIFESTS[kind]())
    code, said = capped(project, "status")
    assert code == 2 and re.match(r"ckptbuild\.yaml:.* limit", said), said[:500]


def test_2000_inputs_need_few_descriptors(project):
    for step in range(2000):
        crafted.safetensors(project.path(f"run/step-{step}.safetensors"), data=struct.pack("<f", step))
    code, said = capped(project, "average", "run", "-o", "mean.safetensors")
    assert code == 0, said
    assert load_file(project / "mean.safetensors")["w"].tolist() == [999.5]


def test_compressed_inputs_share_temporary_files(project):
    """A tensor of several blocks stays unpacked, in every input, until its last block is read."""
    weights = np.arange(300_000) % 7
    for step in range(200):
        np.savez_compressed(project.path(f"run/step-{step}.npz"), w=(weights + step).astype(np.float16))
    code, said = capped(project, "average", "run", "-o", "mean.npz", files=160)
    assert code == 0, said
    assert (np.load(project / "mean.npz")["w"] == weights + 99.5).all()


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text(encoding="utf-8")
    for name in filter(str.isupper, vars(limits)):
        value = getattr(limits, name)
        shown = f"{value >> 20:,} MiB" if name.endswith("BYTES") else f"{value:,}"
        assert re.search(rf"\| {shown} \|.*`{name}`", page), name
