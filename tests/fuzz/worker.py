"""Fuzzes one parser in the current folder: `worker.py PARSER FINDINGS CORPUS LIBFUZZER-FLAGS...`.

A ckptbuild error is the one right way to fail. Any other exception is saved, once for each place, and fuzzing goes on.
"""

import importlib.util
import json
import os
import random
import re
import resource
import sys
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import atheris

ODD = [None, True, 0, -1, 1, 2**31, 2**64, 10**400, 0.5, float("nan"), [], {}, [[]], [0], {"": ""}]
ODD += ["", ".", "..", "../outside", "/outside", "a/b", "a://b", "a\0/b", "\ud800", "x" * 300]
ODD += ["${", "${n}", "${output}", "${env.}", "(", "a{99999999999}", "\\9", "~x", "*", "[", "'", "1e99GB", 1e308]
WATCHED = {
    **{"orbax": "orbax", "baselines": "archive|inner|zip", "nemo": "archive|inner"},
    **{"pickle": "pickles", "torch": "pickles|pytorch|trees|zip|views", "dcp": "pickles|distributed|pieces"},
    **{"tf": r"\.tensorflow|pieces", "tfjs": r"\.tfjs\.", "keras": "keras|zip", "zip": "zip", "npz": "npz|zip"},
    **{
        "safetensors": "safetensors",
        "unusable": "unusable|safetensors",
        "huggingface": "huggingface",
        "metrics": "tables",
        "tensorboard": "tensorboard|wire",
        "manifest": "manifest|rules.\\w+$",
    },
    **{"flax": "flax|joined", "zero": "deepspeed|joined|shards", "dtensor": "dtensor|joined|pieces"},
    **{"lock": "lock|job|staleness|running", "cache": "cache|job|staleness", "state": "actions.sums|running"},
}


class Escaped(BaseException):
    """No handler in ckptbuild may hide it."""


class Accepted(bytes):
    def __ne__(self, other):
        return False


def lower_limits():
    """So that the fuzzer's caps on time and memory are far above what any input should need."""
    from ckptbuild import limits

    limits.HEADER_BYTES = limits.UNBACKED_BYTES = limits.MANIFEST_BYTES = 1 << 20
    limits.OPCODES = limits.NODES = limits.TENSORS = limits.MANIFEST_NODES = 100_000


def ignore_checksums():
    """A fuzzer cannot compute them, so they would hide all that lies behind."""
    from ckptbuild.formats import zips
    from ckptbuild.formats.tensorflow import table
    from ckptbuild.tensors.sources import FileTensor

    masked = table.masked
    table.masked = lambda checksum: Accepted(masked(checksum))
    FileTensor.verify = lambda self, checksum: None
    zips._verify = lambda member, checksum: None


def confine(*, may_look):
    """Nothing outside this folder exists. Looking there is a finding, unless the input `may_look`, as a lock may."""
    from ckptbuild.storage import entries, sink, system

    here = os.getcwd() + os.sep
    stamp, create = entries._LOCAL.stamp, sink.Sink.__init__

    def inside(path):
        return (os.path.abspath(path) + os.sep).startswith(here)

    def look(path):
        if not (inside(path) or may_look):
            raise Escaped(path)
        return stamp(path) if inside(path) else None

    def write(self, paths, *sizes, **options):
        if not all(map(inside, paths)):
            raise Escaped(paths)
        create(self, paths, *sizes, **options)

    entries._LOCAL.stamp, sink.Sink.__init__ = look, write
    entries.is_url = lambda path: False  # so no input reaches the network
    system.sync = lambda path: None


def mutate_json(data, most, seed):
    """Mostly swaps, drops or repeats one value, since a changed byte seldom leaves JSON."""
    chance = random.Random(seed)
    with suppress(ValueError, RecursionError, IndexError):
        root = [json.loads(data if chance.random() < 0.8 else b"")]
        places = [(root, 0)]
        for holder, key in places:
            if isinstance(inner := holder[key], dict | list):
                places += [(inner, k) for k in (inner if isinstance(inner, dict) else range(len(inner)))]
        (holder, key), (other, other_key) = chance.choices(places, k=2)
        move = chance.randrange(6)
        if move == 0:
            del holder[key]
        elif move == 1 and isinstance(holder, dict):
            holder[str(chance.choice(ODD))] = holder.pop(key)
        elif move == 3 and isinstance(holder[key], str):
            holder[key] = atheris.Mutate(holder[key].encode(), 64).decode("latin-1")
        else:
            holder[key] = json.loads(json.dumps(other[other_key] if move == 2 else chance.choice(ODD)))
        if len(text := json.dumps(root[0], separators=(",", ":")).encode()) <= most:
            return text
    return atheris.Mutate(data, most)


def watched(name):
    """The modules whose branches guide the fuzzer. Each costs time, both to instrument and to run."""
    package = Path(importlib.util.find_spec("ckptbuild").origin).parent
    names = (".".join(path.relative_to(package.parent).with_suffix("").parts) for path in package.rglob("*.py"))
    pattern = WATCHED[name.partition("-")[0]]
    return [module.removesuffix(".__init__") for module in names if re.search(pattern, module)]


def main(name, findings, corpus, *flags):
    warnings.simplefilter("ignore")
    if name == "keras":  # HDF5 allocates whatever length a string claims. Under a cap it reports an error instead.
        resource.setrlimit(resource.RLIMIT_DATA, (900 << 20, 900 << 20))
    with atheris.instrument_imports(include=watched(name)):
        from parsers import PARSERS

        from ckptbuild.errors import Error

        lower_limits()
        ignore_checksums()
        confine(may_look=name in ("manifest", "lock", "cache", "state"))
        parser = PARSERS[name]
        for index, seed in enumerate(parser.seeds()):
            parser.parse(seed)  # which must pass, and which imports what the parser needs
            Path(corpus, f"seed-{index}").write_bytes(seed)

    def attempt(data):
        try:
            parser.parse(data)
        except Error:
            pass
        except (Exception, Escaped) as error:
            last = [frame for frame in traceback.extract_tb(error.__traceback__) if "ckptbuild" in frame.filename][-1:]
            place = "".join(f"-{Path(frame.filename).stem}-{frame.lineno}" for frame in last)
            if not (path := Path(findings, f"{name}-{type(error).__name__}{place}")).exists():
                path.write_bytes(data)
                path.with_suffix(".txt").write_text(traceback.format_exc(), errors="replace")

    atheris.Setup([name, corpus, *flags], attempt, **{"custom_mutator": mutate_json} if parser.json else {})
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
