"""Each parser as its seeds and a function of one input. Both run in a copy of the folder that `seeds.py` wrote."""

import json
import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ckptbuild import formats
from ckptbuild.api import builds
from ckptbuild.engine.outcome import Listener
from ckptbuild.engine.target import Settings
from ckptbuild.errors import Error
from ckptbuild.formats import pickles, tensorflow, zips
from ckptbuild.formats.tensorflow import bundle, meta, objects, opaque, table
from ckptbuild.manifest import load
from ckptbuild.runs import trainers
from ckptbuild.runs.scores import tables, tensorboard
from ckptbuild.storage import digests, durable
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors import layout, pipeline
from ckptbuild.tensors.checkpoint import Need


class Parser(NamedTuple):
    seeds: Callable[[], list[bytes]]
    parse: Callable[[bytes], object]
    json: bool = False  # whether its input is JSON, which is best changed a value at a time


def at(name):
    return Entry(os.path.abspath(name), name)


def put(name, data):
    Path(name).write_bytes(data)
    return at(name)


def files(*patterns):
    return lambda: [path.read_bytes() for pattern in patterns for path in sorted(Path().glob(pattern))]


def use(checkpoint, entry):
    """What builds do with an input: take its facts, read each tensor, and write it in its own format and another."""
    trainers.describe(checkpoint, entry)
    checkpoint = checkpoint.completed(Need())
    pipeline.read_through(item.tensor for item in checkpoint.items.values())
    own = formats.average_of(formats.named(checkpoint.format)).name
    for name, kept in ((own, checkpoint), (own, checkpoint.without_optimizer()), ("npz", checkpoint)):
        durable.remove("output")
        with suppress(Error):
            layout.write(formats.layout(name, kept), at("output").path)


def checkpoint(name="input", opened=None, wrap=lambda data: data):
    """Replaces one file, and opens it or the checkpoint that it is part of."""

    def parse(data):
        put(name, wrap(data))
        entry = at(opened or name)
        use(formats.read(entry), entry)

    return parse


def refused(data):
    with suppress(Error):
        formats.read(put("input", data))


def torch_pickles():
    return [
        zipfile.ZipFile(f"torch/{name}.pt").read(f"{name}/data.pkl")
        for name in ("trainer", "views", "module", "protocol4")
    ]


def pickle(data):
    with formats.translating("input"):
        pickles.load(data)


def in_torch_zip(data):
    """The pickle, beside the storages of the seed that it seems to come from."""
    with zipfile.ZipFile("wrapped", "w") as archive:
        archive.writestr("a/data.pkl", data)
        seed = next((name for name in ("views", "protocol4") if _MARKS[name] in data), "trainer")
        for name, content in _storages(seed).items():
            archive.writestr(f"a/{name}", content)
    return Path("wrapped").read_bytes()


_MARKS = {"views": b"turned", "protocol4": b"uint16"}


@cache
def _storages(seed):
    with zipfile.ZipFile(f"torch/{seed}.pt") as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist() if "/data/" in name}


@cache
def _members(name):
    with zipfile.ZipFile(name) as archive:
        return {member.partition("/")[2]: archive.read(member) for member in archive.namelist()}


def of_ranks(*names):
    """Replaces the pickle in the one of these files that it seems to come from, and opens that file's folder."""

    def write(name, pickled):
        members = _members(name) | {"data.pkl": pickled}
        with zipfile.ZipFile(name, "w") as archive:
            for member, content in members.items():
                archive.writestr(f"a/{member}", content)

    def seed(name):
        return _members(name)["data.pkl"]

    def parse(data):
        name = min(names, key=lambda name: abs(len(seed(name)) - len(data)))
        write(name, data)
        try:
            entry = at(os.path.dirname(name))
            use(formats.read(entry), entry)
        finally:
            write(name, seed(name))

    return Parser(lambda: list(map(seed, names)), parse)


def zip_archive(data):
    with formats.translating("input"):
        archive = zips.Archive(put("input", data).open())
        for name in archive.members:
            archive.read(name)


@cache
def _safetensors():
    data = Path("project/run/step-1.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end], data[end:]


def tf_table(data):
    with formats.translating("input"):
        table.load(put("input", data).open())


@cache
def _tf2():
    return bundle.read(at("tf2/model"))


def tf_graph(data):
    with formats.translating("input"):
        read = tensorflow.of_tensors("input", _tf2() | {objects.KEY: opaque.of_strings([data], ())})
    tensorflow.structural_keys(read, read.items)
    use(read, at("input"))


def metrics(data):
    entry = put("input", data)
    for name in tables.columns(entry):
        if name.lower().endswith("loss"):
            json.dumps(tables.read(entry, name), allow_nan=False)


def manifest(data):
    load.load(put("input", data).path, {})


@cache
def _manifest(name):
    return load.load(f"project/{name}.yaml", {})


def build(name, **settings):
    for outcome in builds.run(_manifest(name), (), Settings(keep_going=True, **settings), Listener()):
        if outcome.cause and not isinstance(outcome.cause, Error):
            raise outcome.cause


def lock(data):
    put("project/locked.lock", data)
    build("locked", dry_run=True)


@cache
def _result():
    """The one that a build looks up, and not the one for `pull`."""
    from ckptbuild.engine.cache import _key_of

    (record,) = json.loads(Path("project/cached.lock").read_bytes())["targets"].values()
    (path,) = (path for path in Path("project/cache/v1/results").iterdir() if path.name != _key_of(record["digest"]))
    return path


def cache_entry(data):
    with suppress(ValueError, RecursionError):
        result = json.loads(data)
        data = json.dumps({"result": result, "check": digests.of_value([_result().name, result])}).encode()
    put(str(_result()), data)
    durable.remove("project/build/web")
    durable.remove("project/cached.lock")
    build("cached", cache=os.path.abspath("project/cache"))
    build("cached", dry_run=True)  # which reads the record that the cache gave


_STATE = "project/build/sum.safetensors.state"


@cache
def _state():
    data = Path(_STATE).read_bytes()
    start = len(data) - 40 - int.from_bytes(data[-8:], "little")
    return data[:start], data[start:-40]


def state(data):
    put(_STATE, _state()[0] + data + digests.of_bytes(data).encode() + len(data).to_bytes(8, "little"))
    durable.remove("project/running.lock")
    build("running")


_INDEX, _TFJS = "huggingface/model.safetensors.index.json", "tfjs/weights_manifest.json"
PARSERS = {
    "pickle": Parser(torch_pickles, pickle),
    "torch-pickle": Parser(torch_pickles, checkpoint(wrap=in_torch_zip)),
    "torch-zip": Parser(files("torch/*.pt"), checkpoint()),
    "torch-legacy": Parser(files("torch/*.legacy"), checkpoint()),
    "zip": Parser(files("torch/zip64.pt", "*.npz"), zip_archive),
    "safetensors": Parser(
        lambda: [_safetensors()[0]],
        checkpoint(wrap=lambda data: len(data).to_bytes(8, "little") + data + _safetensors()[1]),
        json=True,
    ),
    "huggingface": Parser(files(_INDEX), checkpoint(_INDEX, "huggingface"), json=True),
    "tf-table": Parser(files("tf?/model.index", "v1/model"), tf_table),
    "tf-bundle": Parser(files("tf1/model.index"), checkpoint("tf1/model.index", "tf1/model")),
    "tf-graph": Parser(lambda: opaque.strings_of(_tf2()[objects.KEY]), tf_graph),
    "tf-meta": Parser(files("model.meta"), lambda data: meta.variable_names(put("input", data), "model")),
    "tf-v1": Parser(files("v1/model"), checkpoint()),
    "npz": Parser(files("*.npz"), checkpoint()),
    "tfjs": Parser(files(_TFJS), checkpoint(_TFJS, "tfjs"), json=True),
    "dcp": Parser(files("dcp/.metadata"), checkpoint("dcp/.metadata", "dcp")),
    "orbax": Parser(files("orbax/_METADATA"), checkpoint("orbax/_METADATA", "orbax"), json=True),
    "baselines": Parser(files("*.zip"), checkpoint()),
    "nemo": Parser(files("*.nemo"), checkpoint("input.nemo")),
    "keras": Parser(files("*.keras"), checkpoint()),
    "keras-shards": Parser(files("m.weights.json"), checkpoint("m.weights.json"), json=True),
    "flax": Parser(files("flax.msgpack"), checkpoint()),
    "zero": of_ranks(
        "ranks/2/zero2/global_step1/mp_rank_00_model_states.pt",
        "ranks/2/zero2/global_step1/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
        "ranks/2/zero3/global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt",
        "ranks/2/zero3/global_step1/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt",
    ),
    "dtensor": of_ranks("ranks/2/placed/model_world_size_2_rank_0.pt"),
    "unusable": Parser(files("unusable/*"), refused),
    "metrics": Parser(files("metrics/*"), metrics),
    "tensorboard": Parser(files("events/*"), lambda data: tensorboard.read(put("input", data))),
    "manifest": Parser(files("manifest*.yaml"), manifest, json=True),
    "lock": Parser(files("project/locked.lock"), lock, json=True),
    "cache": Parser(
        lambda: [json.dumps(json.loads(_result().read_bytes())["result"]).encode()], cache_entry, json=True
    ),
    "state": Parser(lambda: [_state()[1]], state, json=True),
}
