"""What is timed: each row is some data, ckptbuild's way to do a job on it, and the peers' ways."""

import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from remote import from_s3, in_cpu_time, on_dask
from timing import files_in, measure

HERE = Path(__file__).resolve().parent
PEERS = HERE.parent / ".venv-peers/bin"
SUFFIXES = {"safetensors": ".safetensors", "pt": ".pt", "adam": ".pt", "sb3": ".zip", "nemo": ".nemo"}
OURS = [sys.executable, "-m", "ckptbuild"]


class Data(NamedTuple):
    model: str
    dtype: str
    format: str
    count: int

    def __str__(self):
        return f"{self.count} x {self.model} {self.dtype} {self.format}"

    @property
    def generator(self):
        return "generate_adapter.py" if self.format == "lora" else "generate.py"

    @property
    def suffix(self):
        return SUFFIXES.get(self.format, "")

    @property
    def paths(self):
        return [f"run/step-{step:04}{self.suffix}" for step in range(1, self.count + 1)]


class Entrant(NamedTuple):
    """It runs in a folder that holds only `run`, and the files given."""

    name: str
    command: list
    files: dict
    goal: float | None = None  # how many times faster ckptbuild should be
    once: Callable = lambda entrant, folder: None  # sets the folder up
    before: Callable | None = None  # before each timing; by default the folder is made anew
    timer: Callable = measure


class Row(NamedTuple):
    work: str
    data: Data
    ours: Entrant
    peers: list
    floor: bool = False
    cold: bool = False

    def __str__(self):
        return f"{self.work}, {self.data}"


def manifest(*flags, source="run", **sections):
    text = json.dumps({"sources": {"run": source}, **sections})
    return Entrant("ckptbuild", [*OURS, *flags], {"ckptbuild.yaml": text})


def averaging(*flags, **keys):
    return manifest(*flags, averages={"out": {"from": "run", **keys}})


def torch_loop(data, weights=None, goal=3, device="cpu"):
    listed = ",".join(map(str, weights or [1] * data.count))
    command = [sys.executable, HERE / "peers/torch_loop.py", f"out{data.suffix}", device, listed, *data.paths]
    return Entrant("torch loop" if device == "cpu" else "torch CUDA loop", command, {}, goal)


def mergekit(data, weights=None):
    pairs = zip(data.paths, weights or [1] * data.count, strict=True)
    models = [{"model": path, "parameters": {"weight": weight}} for path, weight in pairs]
    config = json.dumps({"merge_method": "linear", "models": models})
    return Entrant("mergekit", [PEERS / "mergekit-pytorch", "merge.yaml", "out"], {"merge.yaml": config}, 8)


def framework(data, writer, paths, goal=2):
    script = [sys.executable, HERE / "peers/frameworks.py"]
    return Entrant("framework", [*script, data.format, writer, "out", *paths], {}, goal)


def dvc(stages, goal):
    config = "[core]\nno_scm = true\ncheck_update = false\nanalytics = false\n"
    files = {"dvc.yaml": json.dumps({"stages": stages}), ".dvc/config": config}
    return Entrant("DVC", [PEERS / "dvc", "repro"], files, goal)


def dvc_around_torch(data, goal):
    command = " ".join(map(str, torch_loop(data).command))
    return dvc({"out": {"cmd": command, "deps": ["run"], "outs": [f"out{data.suffix}"]}}, goal)


def doit(data):
    action = " ".join(map(str, torch_loop(data).command))
    task = {"actions": [action], "file_dep": data.paths, "targets": [f"out{data.suffix}"]}
    return Entrant("doit", [PEERS / "doit"], {"dodo.py": f"def task_out():\n    return {task!r}\n"}, 1)


def built(entrant, before=lambda folder: None):
    """The same, timed when it has already run."""
    return entrant._replace(once=lambda own, folder: measure(own.command, folder), before=before)


def touch(folder):
    for path in files_in(folder / "run"):
        os.utime(path)


def first_builds(data):
    yield Row("mean", data, averaging(), [torch_loop(data), mergekit(data)], floor=True)
    if data.model in ("124M", "1B"):
        weights = [0.9**age for age in reversed(range(data.count))]
        peers = [torch_loop(data, weights), *([mergekit(data, weights)] if data.model == "124M" else [])]
        yield Row("ema", data, averaging(method="ema", decay=0.9), peers, floor=True)
    if data.model == "124M" and data.dtype != "float16":
        yield Row("mean, cold cache", data, averaging(), [torch_loop(data)], floor=True, cold=True)


def interfaces(data):
    command = Entrant("ckptbuild", [*OURS, "average", "run", "-o", f"build/out{data.suffix}"], {})
    call = f"import ckptbuild; ckptbuild.average('run', 'build/out{data.suffix}')"
    yield Row("mean, one-shot command", data, command, [torch_loop(data)])
    yield Row("mean, Python", data, Entrant("ckptbuild", [sys.executable, "-c", call], {}), [torch_loop(data)])


def methods(data):
    places = range(1, data.count + 1)
    signed = [(-0.25, 1.0)[place % 2] for place in places]
    for name, keys, weights in (
        ("linear", {}, list(places)),
        ("anneal", {}, [math.sqrt(place / data.count) - math.sqrt((place - 1) / data.count) for place in places]),
        ("weighted", {"weights": signed}, signed),
    ):
        yield Row(name, data, averaging(method=name, **keys), [torch_loop(data, weights)])


def rebuilds(data):
    yield Row("no-op", data, built(averaging()), [built(dvc_around_torch(data, 6)), built(doit(data))])
    yield Row("after touch", data, built(averaging(), touch), [built(dvc_around_torch(data, 6), touch)])


def running(data):
    def link_the_last(entrant, folder):
        (folder / "live").mkdir()
        for path in data.paths:
            if path == data.paths[-1]:
                measure(entrant.command, folder)
            (folder / "live" / Path(path).name).symlink_to(folder / path)

    ours = manifest(source="live", averages={"out": {"from": "run", "running": True}})._replace(once=link_the_last)
    return Row("one more in a running mean", data, ours, [torch_loop(data)])


def many_targets(data, count=1000):
    commands = {f"t{n}": {"run": f"echo {n} > ${{output}}", "needs": [data.paths[0]]} for n in range(count)}
    stages = {f"t{n}": {"cmd": f"echo {n} > t{n}", "deps": [data.paths[0]], "outs": [f"t{n}"]} for n in range(count)}

    def commit(entrant, folder):  # running a thousand stages takes DVC many minutes
        for n in range(count):
            (folder / f"t{n}").write_text(f"{n}\n")
        measure([PEERS / "dvc", "commit", "--force"], folder)

    peer = built(dvc(stages, 4))._replace(once=commit)
    return Row(f"no-op of {count:,} targets", data, built(manifest(commands=commands)), [peer])


def many_checkpoints(data):
    def link_ten(entrant, folder):
        (folder / "ten").mkdir()
        for path in data.paths[:10]:
            (folder / "ten" / Path(path).name).symlink_to(folder / path)
        measure(entrant.command, folder)

    ten = built(manifest(source="ten", averages={"out": {"from": "run", "last": 5}}))
    peer = ten._replace(name="ckptbuild on 10", goal=0.5, once=link_ten)
    return Row("no-op of the last 5", data, built(averaging(last=5)), [peer])


def export(data, writer, goal=2, **keys):
    ours = manifest(source=data.paths[-1], exports={"out": {"from": "run", **keys}})
    return Row(f"export to {writer}", data, ours, [framework(data, writer, data.paths[-1:], goal)])


def diff(data):
    pair = data.paths[:2]
    peer = Entrant("framework", [sys.executable, HERE / "peers/torch_diff.py", *pair], {}, 2)
    return Row("diff", data, Entrant("ckptbuild", [*OURS, "diff", *pair], {}), [peer])


def merges(data):
    """The first checkpoint is the base."""
    base, *tuned = data.paths
    weights = [0.5, 0.3, 0.4]
    for method, keys, goal in (
        ("task_arithmetic", {}, 12),
        ("slerp", {"t": 0.3}, 12),
        ("model_stock", {}, 8),
        ("dare_ties", {"density": 0.3}, 15),
        ("ties", {"density": 0.3}, 25),
    ):
        inputs = {"from": tuned[:2]} if method == "slerp" else {"from": tuned, "base": base}
        models = [{"model": path} for path in inputs["from"]]
        if method not in ("slerp", "model_stock"):
            inputs["weights"] = weights
            models = [model | {"parameters": {"weight": own}} for model, own in zip(models, weights, strict=True)]
        config = {"merge_method": method, "models": models, "parameters": keys, "dtype": data.dtype}
        config["base_model"] = inputs.get("base", tuned[0])
        flags = "--async-write", "--no-write-model-card", "--no-copy-tokenizer"
        command = [Path(sys.executable).with_name("mergekit-yaml"), "merge.yaml", "out", *flags]
        peer = Entrant("mergekit", command, {"merge.yaml": json.dumps(config)}, goal)
        yield Row(f"merge by {method}", data, averaging(method=method, **inputs, **keys), [peer])


def fold(data):
    ours = manifest(source="run/adapter", exports={"out": {"from": "run", "base": "run/base", "format": "safetensors"}})
    command = [sys.executable, HERE / "peers/torch_fold.py", "out.safetensors", "run/base", "run/adapter"]
    return Row("fold of rank 16", data, ours, [Entrant("torch addmm loop", command, {}, 3)])


def sharded():
    for kind, writer in {
        "zero3": "safetensors",
        "dtensor": "safetensors",
        "msgpack": "msgpack",
        "h5_shards": "h5",
    }.items():
        data = Data("124M", "float32", kind, 3)
        yield Row("mean", data, averaging(), [framework(data, writer, data.paths)])
        if kind == "zero3":
            script = ["run/zero_to_fp32.py", "run", "out", "--safe_serialization", "--tag", Path(data.paths[-1]).name]
            peer = Entrant("zero_to_fp32.py", ["env", "DS_ACCELERATOR=cpu", sys.executable, *script], {}, 5)
            yield export(data, "safetensors", format="safetensors")._replace(peers=[peer])


def on_a_gpu(data):
    cpu = averaging()._replace(name="ckptbuild on the CPU")
    peers = [cpu, torch_loop(data, goal=None, device="cuda"), torch_loop(data, goal=None)]
    return Row("mean on a GPU", data, averaging("--device", "cuda"), peers)


def far_away(data):
    ours = manifest(source="s3://run", averages={"out": {"from": "run"}})
    peer = ours._replace(name="ckptbuild with no delay", goal=0.7, timer=from_s3(0))
    return Row("remote: mean from S3 with 30 ms added", data, ours._replace(timer=from_s3(0.03)), [peer])


def on_a_cluster(data):
    peer = averaging()._replace(name="ckptbuild in one process", goal=0.5, timer=in_cpu_time)
    return Row("remote: mean on Dask, in CPU time", data, averaging()._replace(timer=on_dask), [peer])


def rows(gpu):
    """Rows that share their data are next to each other."""
    for model in ("tiny", "many", "124M", "1B"):
        for dtype, kind in (("float32", "pt"), ("bfloat16", "safetensors"), ("float16", "safetensors")):
            # With four-byte weights, more of the largest would not stay in the page cache.
            data = Data(model, dtype, kind, 8 if model != "1B" else 3 if dtype == "float32" else 4)
            yield from first_builds(data)
            if gpu and model in ("124M", "1B") and dtype != "float16":
                yield on_a_gpu(data)
            if model != "1B" and dtype == "float32":
                yield from interfaces(data)
                yield export(data, "safetensors", format="safetensors")
            if model != "1B" and dtype == "bfloat16":
                yield diff(data)
                yield export(data, "pt", format="torch")
            if (model, dtype) == ("124M", "float32"):
                yield from methods(data)
                yield from rebuilds(data)
                yield export(data, "safetensors:bfloat16", format="safetensors", dtype="bfloat16")
                yield export(data, "hf", format="safetensors", shard_size="200MB")
                yield export(data, "npz", format="npz")
                yield export(data, "npz:compressed", format="npz", compress=True)
                yield export(data, "npy", format="npy")
    data = Data("124M", "float32", "adam", 4)
    yield Row("mean, optimizer dropped", data, averaging(optimizer="drop"), [dvc_around_torch(data, 10)])
    data = Data("124M", "float32", "tf", 8)
    yield Row("mean", data, averaging(), [framework(data, "tf", data.paths, 8)], floor=True)
    yield export(data, "tfjs:uint8", 8, format="tfjs", quantize="uint8")
    yield export(data, "tfjs:float16", 8, format="tfjs", quantize="float16")
    yield export(data, "tf", format="tf_checkpoint")
    for kind in ("legacy", "hf", "dcp", "saved_model", "h5", "npz", "orbax", "sb3", "nemo", "tfjs"):
        data = Data("124M", "float32", kind, 3)
        writer = {"legacy": "pt", "tfjs": "safetensors"}.get(kind, kind)
        yield Row("mean", data, averaging(), [framework(data, writer, data.paths)])
    for model in ("135M", "360M"):
        yield from merges(Data(model, "bfloat16", "llama", 4))
    yield from (fold(Data(model, "bfloat16", "lora", 1)) for model in ("360M", "1.1B"))
    yield from sharded()
    yield running(Data("124M", "float32", "pt", 21))
    yield many_targets(Data("tiny", "float32", "safetensors", 1))
    yield many_checkpoints(Data("tiny", "float32", "safetensors", 2000))
    yield far_away(Data("124M", "bfloat16", "safetensors", 40))
    yield on_a_cluster(Data("experts", "float32", "shards", 4))
