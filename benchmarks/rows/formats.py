"""Each format, read and written, beside its own framework."""

import sys
from pathlib import Path

from data import HERE, Data
from timing import CKPTBUILD

from rows.entrants import (
    GPT2_PT,
    GPT2_SAFETENSORS,
    TINY_PT,
    TINY_SAFETENSORS,
    Entrant,
    Floor,
    Row,
    averaging,
    framework,
    interfaces,
    manifest,
    script,
)

# What the peer writes its mean as, for each format that it reads.
WRITERS = {kind: kind for kind in ("dcp", "saved_model", "npz", "orbax", "sb3", "nemo", "msgpack")}
WRITERS |= {"legacy": "pt", "tfjs": "safetensors", "zero3": "safetensors", "dtensor": "safetensors"}


def export(data, writer, goal=2, **keys):
    ours = manifest(source=data.paths[-1], exports={"out": {"from": "run", **keys}})
    return Row(f"export to {writer}", data, [ours], [framework(data, writer, data.paths[-1:], goal)])


def diff(data):
    pair = data.paths[:2]
    peer = Entrant("framework", script("torch_diff.py", *pair), {}, 2)
    return Row("diff", data, [Entrant("command", [*CKPTBUILD, "diff", *pair], {})], [peer])


def exports():
    yield from (export(data, "safetensors", format="safetensors") for data in (TINY_PT, GPT2_PT))
    for data in (TINY_SAFETENSORS, GPT2_SAFETENSORS):
        yield from (diff(data), export(data, "pt", format="torch"))
    yield export(GPT2_PT, "safetensors:bfloat16", format="safetensors", dtype="bfloat16")
    yield export(GPT2_PT, "hf", format="safetensors", shard_size="200MB")
    yield export(GPT2_PT, "npz", format="npz")
    yield export(GPT2_PT, "npz:compressed", format="npz", compress=True)
    yield export(GPT2_PT, "npy", format="npy")


def tensorflow():
    data = Data("124M", "float32", "tf", 8)
    yield Row("mean", data, [averaging()], [framework(data, "tf", data.paths, 8)], Floor())
    yield export(data, "tfjs:uint8", 8, format="tfjs", quantize="uint8")
    yield export(data, "tfjs:float16", 8, format="tfjs", quantize="float16")
    yield export(data, "tf", format="tf_checkpoint")


def sharded():
    for data in (Data("tiny", "float32", "shards", 3), Data("124M", "float32", "hf", 3)):
        yield Row("mean of shards", data, interfaces("average", "run", ""), [framework(data, "hf", data.paths)])
    data = Data("124M", "float32", "zero3", 3)
    arguments = ["run/zero_to_fp32.py", "run", "out", "--safe_serialization", "--tag", Path(data.paths[-1]).name]
    peer = Entrant("zero_to_fp32.py", ["env", "DS_ACCELERATOR=cpu", sys.executable, *arguments], {}, 5, copies=2)
    yield Row("export to safetensors", data, interfaces("export", data.paths[-1], ".safetensors"), [peer])


def onnx(model):
    """Both run PyTorch's exporter, so there is no goal. ckptbuild also checks the result with onnxruntime."""
    data, files = Data(model, "float32", "pt", 1), {"net.py": (HERE / "peers/torch_onnx.py").read_text()}
    ours = interfaces("export", data.paths[0], ".onnx", files, format="onnx", model="net.py:build")
    peer = Entrant("torch.onnx.export", script("torch_onnx.py", "out.onnx", data.paths[0]), {})
    *ours, peer = (entrant._replace(copies=8) for entrant in (*ours, peer))
    return Row("export to onnx", data, ours, [peer], limits={}, most_repeats=1)


def rows():
    yield from (*exports(), *tensorflow(), *sharded(), onnx("tiny_convnet"), onnx("convnet"))
    for kind, writer in WRITERS.items():
        data = Data("124M", "float32", kind, 3)
        yield Row("mean", data, [averaging()], [framework(data, writer, data.paths)])
