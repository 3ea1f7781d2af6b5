"""A known format that is not read is refused by its name, and a shard never passes for the model."""

import bz2
import gzip
import io
import pickle
import struct
import subprocess
import sys
import tarfile
import zipfile

import gguf
import joblib
import numpy as np
import onnx
import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS = {"w": np.ones((2, 2), "f4")}


def refusal(project, name):
    message = project.run("export", name, "-o", "out.safetensors", code=1)
    assert not (project / "out.safetensors").exists()
    text = " ".join((message.out + message.err).split())
    assert "check the path" not in text
    assert "damaged" not in text
    return text


def zipped(*names):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(name, "{}")

    return write


def tarred(name):
    def write(path):
        with tarfile.open(path, "w") as archive:
            archive.add(path.parent, ".", recursive=False)
            archive.addfile(tarfile.TarInfo(f"./{name}"), io.BytesIO())

    return write


def holding(data):
    return lambda path: path.write_bytes(data)


def write_onnx(path, **fields):
    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(WEIGHTS["w"], "w")])
    onnx.save(onnx.helper.make_model(graph, **fields), path, "protobuf")


def write_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w", WEIGHTS["w"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_tflite(path):
    import tensorflow as tf

    function = tf.function(lambda x: x * 2).get_concrete_function(tf.TensorSpec([2]))
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([function]).convert())


def write_pt2(path):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), file)


def write_package(path):
    (path / "Data/com.apple.CoreML").mkdir(parents=True)
    (path / "Manifest.json").write_text("{}")


def write_zero(path):
    saved = path.with_name("bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    torch.save({"optimizer_state_dict": {"zero_stage": 3, "fp32_flat_groups": [torch.ones(4)]}}, saved)
    saved.rename(path)


KNOWN = [
    ("a zip archive", zipped("train.py")),
    ("a tar archive", tarred("model.pt")),
    ("gzip", holding(gzip.compress(b"weights"))),
    ("bzip2", holding(bz2.compress(b"weights"))),
    ("detectron2", holding(pickle.dumps({"model": WEIGHTS, "__author__": "a zoo"}, 2))),
    ("Paddle", holding(pickle.dumps({**WEIGHTS, "StructuredToParameterName@@": {"w": "linear_0.w_0"}}, 4))),
    ("plain Python pickle", holding(pickle.dumps(WEIGHTS))),
    ("plain Python pickle", holding(pickle.dumps(WEIGHTS, 0))),
    ("joblib", lambda path: joblib.dump(WEIGHTS, path)),
    ("joblib", lambda path: joblib.dump(WEIGHTS, path, compress=3)),
    ("MXNet", holding(struct.pack("<QQQ", 0x112, 0, 1))),
    ("Core ML", holding(b"\x08\x01\x12\x1c\n\x0c\n\x01x\x1a\x07*\x05\n\x01\x02\x10\x01R\x0c\n\x01y")),
    ("Core ML", write_package),
    ("GGUF", write_gguf),
    ("ONNX", write_onnx),
    ("ONNX", lambda path: write_onnx(path, producer_name="pytorch")),
    ("TensorFlow Lite", write_tflite),
    (".pt2", write_pt2),
    ("DeepSpeed ZeRO", write_zero),
]


@pytest.mark.parametrize(("name", "write"), KNOWN, ids=[name for name, _ in KNOWN])
def test_a_known_format_is_named_by_its_content_and_is_a_bystander_in_a_run(project, name, write):
    write(project.path("run/other"))
    assert name in refusal(project, "run/other")
    assert name in refusal(project, "run")
    tiny.save_run(project, (1, 3))
    project.run("average", "run", "-o", "mean.safetensors")
    assert tiny.value(project, "mean.safetensors") == 2


@pytest.mark.parametrize(
    ("data", "look"),
    [
        (b"", "empty"),
        (bytes(900), "zeros"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        ("Entry not found: é\n".encode(), "text"),
        (bytes(range(1, 200)), "no known format"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_an_unknown_file_is_described(project, data, look):
    (project / "model.pt").write_bytes(data)
    assert look in refusal(project, "model.pt")


def test_such_files_travel_with_a_model(project):
    for step in (1, 3):
        tiny.save(project, f"run/checkpoint-{step}/model.safetensors", step)
        project.write(f"run/checkpoint-{step}/config.json", "{}")
        np.save(project / f"run/checkpoint-{step}/speakers.npy", np.ones(2))
        (project / f"run/checkpoint-{step}/vocab.gz").write_bytes(gzip.compress(b"words"))
    project.run("average", "run", "-o", "mean")
    assert np.load(project / "mean/speakers.npy").tolist() == [1, 1]
    assert gzip.decompress((project / "mean/vocab.gz").read_bytes()) == b"words"


def test_a_zip_of_a_folder_is_no_damaged_pytorch_file(project):
    zipped("code/data/train.csv", "code/main.py")(project / "code.zip")
    assert "unpack it" in refusal(project, "code.zip")


@pytest.mark.parametrize(
    "writer",
    [
        lambda path: dcp.HuggingFaceStorageWriter(path, save_distributed=True),
        lambda path: dcp.FileSystemWriter(path, serialization_format=SerializationFormat.SAFETENSORS),
    ],
    ids=["hugging face", "file system"],
)
def test_a_distributed_checkpoint_in_its_safetensors_form_is_refused(project, writer):
    dcp.save(nn.Linear(2, 2).state_dict(), storage_writer=writer(str(project / "saved")))
    (shard,) = (project / "saved").glob("[!.]*")
    assert "in its safetensors form" in refusal(project, "saved")
    shard.rename(project / "model.safetensors")
    assert "one shard" in refusal(project, "model.safetensors")


@pytest.mark.parametrize("options", [{}, {"save_distributed": True, "enable_consolidation": True}])
def test_its_whole_forms_are_read(project, options):
    state = nn.Linear(2, 2).state_dict()
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(project / "saved"), **options))
    project.run("export", "saved", "-o", "out.safetensors")
    torch.testing.assert_close(load_file(project / "out.safetensors"), dict(state), rtol=0, atol=0)


def test_one_file_of_a_distributed_checkpoint_is_no_model(project):
    dcp.save(nn.Linear(2, 2).state_dict(), checkpoint_id=project / "saved")
    assert "name its folder" in refusal(project, "saved/__0_0.distcp")


RANK = """
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, StateDictType, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
torch.save({**model.state_dict(), "scale": torch.ones(1)}, "dtensor.pt")
slots = {"state": {0: {"exp_avg": model.weight.detach()}}, "param_groups": []}
torch.save({"model": {"weight": torch.ones(4, 4)}, "optimizer": slots}, "gathered.pt")

places = ["rank:0/cpu", "rank:1/cpu"]
spec = dist._shard.sharding_spec.ChunkShardingSpec(0, places)
torch.save({"weight": sharded_tensor.ones(spec, 4, 4), "scale": torch.ones(1)}, "sharded.pt")

model = FSDP(torch.nn.Linear(4, 4), device_id=torch.device("cpu"))
torch.save({name: value.detach().clone() for name, value in model.named_parameters()}, "flat.pt")
"""


def test_the_file_of_one_rank_is_called_a_shard(project):
    subprocess.run([sys.executable, "-c", RANK], cwd=project.root, check=True)
    torch.save({"module": nn.Linear(2, 2).state_dict(), "ds_version": "0.18", "mp_world_size": 2}, project / "mp.pt")
    for name, fact in {
        "dtensor.pt": "DTensor shards",
        "sharded.pt": "ShardedTensor shards",
        "flat.pt": "shards of FSDP's flat parameters",
        "mp.pt": "model-parallel shards",
    }.items():
        assert fact in refusal(project, name)
    project.run("export", "gathered.pt", "-o", "whole.pt")
    torch.testing.assert_close(torch.load(project / "whole.pt"), {"weight": torch.ones(4, 4)})
