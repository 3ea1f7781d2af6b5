"""First builds of averages."""

import json
import math

import memory
from data import Data
from timing import measure

from rows.entrants import (
    GPT2_PT,
    GPT2_SAFETENSORS,
    PEERS,
    TINY_PT,
    Entrant,
    Floor,
    Row,
    averaging,
    dvc_around_torch,
    framework,
    interfaces,
    manifest,
    torch_loop,
)

MANY_PT = Data("many", "float32", "pt", 8)
MANY_SAFETENSORS = Data("many", "bfloat16", "safetensors", 8)
LARGE_SAFETENSORS = Data("1B", "bfloat16", "safetensors", 4)


def mergekit(data):
    models = [{"model": path, "parameters": {"weight": 1}} for path in data.paths]
    files = {"merge.yaml": json.dumps({"merge_method": "linear", "models": models})}
    return Entrant("mergekit", [PEERS / "mergekit-pytorch", "merge.yaml", "out"], files, 8, copies=data.count + 2)


def mean(data, *peers, **fields):
    return Row("mean", data, [averaging()], list(peers), **fields)


def mean_each_way(data, *peers):
    return Row("mean", data, interfaces("average", "run", data.suffix), list(peers), Floor())


def cold(row):
    return row._replace(work=f"{row.work}, cold cache", floor=Floor(1.2), cold=True)


def sweep(data):
    decays = [0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99]
    ours = averaging(method="ema", decay="${decay}", matrix={"decay": decays})
    return Row(f"sweep of {len(decays)}", data, [ours], [], Floor(1.15), outputs=len(decays))


def near_the_floor():
    yield mean_each_way(GPT2_PT, torch_loop(GPT2_PT, goal=4), mergekit(GPT2_PT))
    yield mean(GPT2_SAFETENSORS, torch_loop(GPT2_SAFETENSORS), mergekit(GPT2_SAFETENSORS), floor=Floor())
    yield from (cold(mean(GPT2_PT, torch_loop(GPT2_PT))), cold(mean(GPT2_SAFETENSORS)))
    yield from (sweep(GPT2_SAFETENSORS), cold(sweep(GPT2_SAFETENSORS)))
    yield mean(LARGE_SAFETENSORS, torch_loop(LARGE_SAFETENSORS), mergekit(LARGE_SAFETENSORS), floor=Floor(1.3))
    yield cold(mean(LARGE_SAFETENSORS))


def beyond_memory():
    data = LARGE_SAFETENSORS._replace(count=math.ceil(1.15 * memory.TOTAL / 2e9))
    yield cold(mean(data)._replace(work="mean of more than the memory"))


def awkward_shapes():
    yield mean_each_way(MANY_PT, torch_loop(MANY_PT, goal=6))
    yield mean(MANY_SAFETENSORS, torch_loop(MANY_SAFETENSORS, goal=6))
    yield mean(Data("100k_tensors", "float32", "pt", 2), limits={"seconds": 3, "cpu": 3, "megabytes": 384})
    data = Data("convnet", "float32", "channels_last", 20)
    yield mean(data, torch_loop(data, goal=None), limits={"megabytes": 160})
    for kind in ("h5", "h5_shards"):
        data = Data("124M", "float32", kind, 3)
        yield mean(data, framework(data, "h5", data.paths))


def running(data):
    def link_the_last(entrant, folder):
        (folder / "live").mkdir()
        for path in data.paths:
            if path == data.paths[-1]:
                measure(entrant.command, folder)
            (folder / path.replace("run/", "live/")).symlink_to(folder / path)

    ours = manifest(source="live", averages={"out": {"from": "run", "running": True}})
    ours = ours._replace(once=link_the_last, copies=2)  # its sum is a file of float64
    return Row("one more in a running mean", data, [ours], [torch_loop(data)])


def rows():
    yield mean_each_way(TINY_PT, torch_loop(TINY_PT), mergekit(TINY_PT))
    signed = [1.0, -0.25] * (GPT2_PT.count // 2)  # ema, linear and anneal run the same code with other weights
    yield Row("weighted", GPT2_PT, [averaging(method="weighted", weights=signed)], [torch_loop(GPT2_PT, signed)])
    data = Data("124M", "float16", "safetensors", 8)
    yield mean(data, torch_loop(data), floor=Floor())
    data = Data("124M", "float32", "adam", 4)
    peer = dvc_around_torch(data, 10)._replace(copies=0)  # a checkpoint is three times its weights
    yield Row("mean, optimizer dropped", data, [averaging(optimizer="drop")], [peer])
    yield running(GPT2_PT._replace(count=21))
