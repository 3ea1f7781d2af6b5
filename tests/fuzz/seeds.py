"""Has the real frameworks write small valid files for the fuzzer to start from: `seeds.py FOLDER`."""

import argparse
import collections
import contextlib
import json
import os
import pickle
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import flax
import keras
import numpy as np
import onnx
import orbax.checkpoint
import safetensors.torch
import stable_baselines3
import tensorflow as tf
import torch
import torch.distributed.checkpoint
import yaml
from stable_baselines3.common.save_util import save_to_zip_file
from torch.utils.tensorboard import SummaryWriter

import ckptbuild

MANIFEST = """\
vars: {dir: run, sizes: [1, 2], deep: '${dir}/x'}
sources:
  run: ${dir}/*.safetensors
  scored: {path: [a.pt, b.pt], key: model, metrics: scores.csv, step: '(\\d+)'}
averages:
  last: &shared {from: run, last: '${n}', matrix: {n: '${sizes}'}, copy: ['bn\\.']}
  best: {from: scored, best: {count: 3, metric: loss, mode: min}, steps: {min: 1000}}
  ema: {<<: *shared, method: ema, decay: 0.9, optimizer: drop, output: 'build/e${n}.pt'}
  mix: {from: [best, last@1], method: weighted, weights: [1, -0.5], normalize: false}
  soup: {from: run, method: greedy, evaluate: 'score ${checkpoint}', mode: max}
exports:
  web: {from: best, format: tfjs, quantize: uint8, shard_size: 4MB, rename: {'^(a)': '\\1b'}, exclude: x}
commands:
  score: {needs: [web, eval.py], run: 'python eval.py ${web} "$${HOME}" > ${output}', output: build/score.json}
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def rezip(source, name, method):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(name, "w", method) as new:
        for member in old.namelist():
            new.writestr(member, old.read(member))


def pytorch():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    base = torch.arange(6.0).reshape(2, 3)
    views = {"base": base, "turned": base.T, "row": base[1], "wide": base[0, 0].expand(3), "none": base[:0]}
    extras = [argparse.Namespace(a={1}), np.float64(0.5), b"x", collections.deque([2**70]), frozenset([(1, 2)])]
    trainer = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 3, "extras": extras}
    os.makedirs("torch")
    for name, value in {"trainer": trainer, "views": views, "module": model}.items():
        torch.save(value, f"torch/{name}.pt")
        torch.save(value, f"torch/{name}.legacy", _use_new_zipfile_serialization=False)
    torch.save({**trainer, "new": base.to(torch.uint16), "p": model[0].bias}, "torch/protocol4.pt", pickle_protocol=4)
    torch.serialization.set_crc32_options(False)
    torch.save(views, "torch/unchecked.pt")
    torch.serialization.set_crc32_options(True)
    shadow = [weight.detach().clone() for weight in model.parameters()]
    torch.save({**trainer, "ema": {"shadow_params": shadow}, "scale": model[0].bias}, "torch/ema.pt")
    rezip("torch/views.pt", "torch/deflated.pt", zipfile.ZIP_DEFLATED)
    ckptbuild.export("torch/views.pt", "torch/zip64.pt")
    torch.distributed.checkpoint.save({"model": model.state_dict(), "step": 3}, checkpoint_id="dcp")

    os.makedirs("project/run")
    for step in (1, 2, 3):
        tensors = {"w": base * step, "b": base[0].bfloat16(), "n": torch.tensor(step)}
        safetensors.torch.save_file(tensors, f"project/run/step-{step}.safetensors", {"step": str(step)})
    ckptbuild.export("project/run", "huggingface", format="safetensors", shard_size=24)
    ckptbuild.export("project/run", "tfjs", format="tfjs", quantize="uint8", shard_size=8)


def numpy():
    arrays = {"w": np.ones((2, 3), ">f4"), "f": np.ones((2, 3), order="F"), "step": 3, "text": "a"}
    arrays["bfloat16"] = np.ones(2, "u2").view("V2")
    np.savez("stored.npz", **arrays)
    np.savez_compressed("deflated.npz", **arrays)


def ranks():
    subprocess.run([sys.executable, Path(__file__).parents[1] / "rank_runs.py", "ranks", "2"], check=True)


def msgpack():
    flax.serialization.MAX_CHUNK_SIZE = 16
    params = {"w": np.ones((2, 3), "f4"), "b": np.ones(2, "f2")}
    slots = ({"count": np.int32(3), "mu": params}, {})
    state = {"step": 3, "params": params, "opt_state": slots, "notes": [None, -200, 0.5, 1j, "a", b"b"]}
    Path("flax.msgpack").write_bytes(flax.serialization.to_bytes(state))


def tensorflow():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.save("stored.keras")
    model.save_weights("m.weights.json", max_shard_size=5 / 2**30)
    rezip("stored.keras", "deflated.keras", zipfile.ZIP_DEFLATED)
    weight, optimizer = tf.Variable([1.0, 2.0]), tf.compat.v1.train.AdamOptimizer()
    optimizer.apply_gradients([(tf.ones(2), weight)])
    tf.train.Checkpoint(model=tf.train.Checkpoint(w=weight), optimizer=optimizer).write("tf2/model")
    v1 = tf.compat.v1
    os.makedirs("v1")
    with tf.Graph().as_default(), v1.Session() as session:
        halves = v1.fixed_size_partitioner(2)
        v1.get_variable("w", (4, 2), partitioner=halves)
        v1.get_variable(
            "words",
            initializer=lambda shape, **_: ["a"] * shape[0],
            shape=2,
            dtype=tf.string,
            partitioner=halves,
            trainable=False,
        )
        v1.train.get_or_create_global_step()
        session.run(v1.global_variables_initializer())
        v1.train.Saver(write_version=2).save(session, "tf1/model", write_meta_graph=False)
        v1.train.Saver(write_version=1).save(session, "v1/model", write_meta_graph=False)
        graph = v1.train.export_meta_graph()
    graph.ClearField("graph_def")  # which is large, and which the reader steps over
    graph.ClearField("meta_info_def")
    Path("model.meta").write_bytes(graph.SerializeToString())


def archives():
    model = stable_baselines3.SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": []}, buffer_size=1)
    save_to_zip_file(
        "stored.zip",
        data={"policy_class": "a", "num_timesteps": 3},
        params={"policy": model.actor.state_dict(), "actor.optimizer": model.actor.optimizer.state_dict()},
        pytorch_variables={"log_ent_coef": model.log_ent_coef},
    )
    rezip("stored.zip", "deflated.zip", zipfile.ZIP_DEFLATED)
    write("nemo/model_config.yaml", "a: 1")
    for name, mode, weights, place in (
        ("plain", "w:", "torch/views.pt", "model_weights.ckpt"),
        ("gzipped", "w:gz", "torch/views.pt", "mp_rank_00/model_weights.ckpt"),
        ("shards", "w:gz", "dcp", "model_weights"),
    ):
        with tarfile.open(f"{name}.nemo", mode) as archive:
            archive.add("nemo", ".")
            archive.add(weights, f"./{place}")
    tree = {"params": {"w": np.ones((2, 3))}, "opt_state": [{"count": 1}, None], "step": 3, "tag": "a"}
    orbax.checkpoint.PyTreeCheckpointer().save(os.path.abspath("orbax"), tree)


def events():
    with tf.summary.create_file_writer("events").as_default(step=1):
        tf.summary.scalar("loss", 0.5)
        tf.summary.text("note", "a")
        tf.summary.flush()
    with SummaryWriter("events") as writer:
        writer.add_scalar("loss", 0.5, 1)
        writer.add_scalar("exact", 0.1, 2, new_style=True, double_precision=True)


def unusable():
    """Files that are only named."""
    write("unusable/page", "<!DOCTYPE html><html></html>")
    Path("unusable/pickle").write_bytes(pickle.dumps({"model": {"w": np.ones(2)}, "__author__": "a"}))
    Path("unusable/onnx").write_bytes(
        onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])).SerializeToString()
    )
    with tarfile.open("unusable/tar", "w") as archive:
        archive.add("unusable/page", "model_config.yaml")
    model = torch.nn.Linear(1, 1)
    torch.export.save(torch.export.export(model, (torch.ones(1),)), "unusable/model.pt2")
    writer = torch.distributed.checkpoint.HuggingFaceStorageWriter("unusable", save_distributed=True)
    torch.distributed.checkpoint.save(model.state_dict(), storage_writer=writer)


def project():
    write("manifest.yaml", MANIFEST)
    write("manifest.json.yaml", json.dumps(yaml.safe_load(MANIFEST)))
    write("metrics/a.csv", 'step,file,loss\n1,a.pt,0.5\n"2,000",b.pt,25%\ntotal,,n/a\n')
    write("metrics/b.csv", "# made by a logger\r\nEpoch;Loss\r\n1;0,5\r\n1.200.000;−1e-3\r\n")  # noqa: RUF001
    write("metrics/c.jsonl", "# a note\n" + json.dumps({"step": 1, "val": {"loss": 0.5}}) + '\n{"step": 2, "lo')
    with contextlib.chdir("project"):
        write("notes.txt", "")
        write("cached.yaml", "sources: {run: run}\nexports: {web: {from: run, format: tfjs, needs: notes.txt}}")
        write("running.yaml", "sources: {run: run}\naverages: {sum: {from: run, method: ema, running: true}}")
        write(
            "locked.yaml",
            "sources: {run: run}\naverages:\n  all: {from: run, running: true, needs: notes.txt}\n"
            "  best: {from: run, best: {count: 2, metric: n, mode: max}}",
        )
        ckptbuild.build(manifest="cached.yaml", cache="cache")
        ckptbuild.build(manifest="locked.yaml")
        os.rename("run/step-3.safetensors", "later")  # so that the stored sum has an input to add
        ckptbuild.build(manifest="running.yaml")
        os.rename("later", "run/step-3.safetensors")


if __name__ == "__main__":
    with contextlib.chdir(sys.argv[1]):
        for make in (pytorch, ranks, msgpack, numpy, tensorflow, archives, unusable, events, project):
            make()
