"""CPU time and peak memory at ten times the usual size: `python benchmarks/limits.py [tensors|inputs|large]...`.

Each figure is of one whole `ckptbuild` process under `ulimit -n 256`. The real consumer judges each output.
It needs the tests' environment, and for `large` 9 GB in the temporary folder and as much memory.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
from data import Data
from timing import isolated

SUFFIXES = {"safetensors": ".safetensors", "torch": ".pt", "npz": ".npz", "npy": ".npy", "tf_checkpoint": ""}
# A small parent, since a child's peak memory starts at that of the process that made it.
METER = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
subprocess.run([sys.executable, "-m", "ckptbuild", *sys.argv[1:], "-q"], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime, usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))
"""


def run(*arguments, label=""):
    shutil.rmtree(".ckptbuild", ignore_errors=True)  # so nothing is remembered, and an output may be an input
    printed = subprocess.check_output([sys.executable, "-c", METER, *arguments], env=isolated("."))
    user, system, megabytes = map(float, printed.split())
    if label:
        print(f"{label:52} {user:5.1f} s user {system:5.1f} s system {megabytes:6.0f} MB", flush=True)


def loaded(path, kind, names):
    """These tensors, as the format's own library reads them."""
    if kind == "torch":
        import torch

        state = torch.load(path, mmap=True, weights_only=True)
        return [state[name].numpy() for name in names]
    if kind == "safetensors":
        import safetensors

        with safetensors.safe_open(path, "pt") as file:
            return [file.get_tensor(name).numpy() for name in names]
    if kind == "tf_checkpoint":
        import tensorflow as tf

        return list(map(tf.train.load_checkpoint(path).get_tensor, names))
    state = np.load(path) if kind == "npz" else np.load(path, allow_pickle=True).item()
    return [state[name] for name in names]


def convert(source, stem, kind, label=""):
    run("export", source, "--format", kind, "-o", stem + SUFFIXES[kind], label=label)
    return stem + SUFFIXES[kind]


def tensors():
    for model, count in (("10k_tensors", 10_000), ("100k_tensors", 100_000)):
        sources = sorted(Data(model, "float32", "safetensors", 2).generated(model).iterdir())
        names = ["layers.0.weight", f"layers.{count - 1}.weight"]
        expected = np.mean([loaded(source, "safetensors", names) for source in sources], axis=0, dtype=np.float64)
        for kind in ("safetensors", "torch", "npz", "tf_checkpoint"):
            inputs = [convert(source, f"{count}-{step}", kind) for step, source in enumerate(sources, 1)]
            output = f"mean-{count}{SUFFIXES[kind]}"
            run("average", *inputs, "-o", output, label=f"mean of 2 inputs of {count:,} tensors, {kind}")
            assert np.array_equal(loaded(output, kind, names), expected.astype(np.float32))


def inputs():
    """Each input is a sparse file with one tensor of 4 MiB."""
    for count in (200, 2000):
        os.mkdir(f"run-{count}")
        for step in range(count):
            sparse(f"run-{count}/step-{step}.safetensors", 1 << 20, step)
        run("average", f"run-{count}", "-o", f"{count}.safetensors", label=f"mean of {count:,} inputs of 4 MiB")
        judge(f"{count}.safetensors", "safetensors", 1 << 20, (count - 1) / 2)


def marks(count):
    """Places on both sides of each limit of 32 bits."""
    return [place for place in (0, 2**29 - 1, 2**29, 2**30 - 1, 2**30) if place < count] + [count - 1]


def sparse(path, count, value):
    """A safetensors file whose `w` is zeros but for the marks, and whose `z` lies behind that."""
    spans = {"w": (0, count), "z": (count, count + 1)}
    header = {k: {"dtype": "F32", "shape": [b - a], "data_offsets": [4 * a, 4 * b]} for k, (a, b) in spans.items()}
    text = json.dumps(header).encode().ljust(248)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for index, place in enumerate([*marks(count), count]):
            file.seek(256 + 4 * place)
            file.write(np.float32(value + index).tobytes())


def judge(path, kind, count, value):
    w, z = loaded(path, kind, ["w", "z"])
    expected = value + np.arange(len(marks(count)) + 1)
    assert w.shape == (count,) and [*w[marks(count)], *z] == list(expected)
    assert np.count_nonzero(w) == len(marks(count))


def remove(path):
    (shutil.rmtree if os.path.isdir(path) else os.remove)(path)


def large():
    for count in (2**30 // 10, 2**30 + 2**20):
        size = f"{count * 4 / 2**30:.2f} GiB"
        for value in (1, 3):
            sparse(f"{value}.safetensors", count, value)
        run(
            "average",
            "1.safetensors",
            "3.safetensors",
            "-o",
            "mean.safetensors",
            label=f"mean of 2 x {size}, safetensors",
        )
        judge("mean.safetensors", "safetensors", count, 2)
        remove("mean.safetensors")
        for kind in ("torch", "npz", "npy", "tf_checkpoint") if count > 2**30 else ():
            path = convert("1.safetensors", "export", kind, f"export of {size} to {kind}")
            judge(path, kind, count, 1)
            if kind != "npy":  # which is never read
                label = f"mean of 2 x {size}, {kind} and safetensors"
                run("average", path, "3.safetensors", "-o", "mean.safetensors", label=label)
                judge("mean.safetensors", "safetensors", count, 2)
                remove("mean.safetensors")
            remove(path)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tensors, inputs, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            parts[name]()
