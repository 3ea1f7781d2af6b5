"""What a row is made of, and the entrants that several subjects share."""

import json
import math
import sys
from collections.abc import Callable
from typing import NamedTuple

from data import HERE, Data
from timing import CKPTBUILD, measure

PEERS = HERE.parent / ".venv-peers/bin"

TINY_PT = Data("tiny", "float32", "pt", 8)
TINY_SAFETENSORS = Data("tiny", "bfloat16", "safetensors", 8)
GPT2_PT = Data("124M", "float32", "pt", 8)
GPT2_SAFETENSORS = Data("124M", "bfloat16", "safetensors", 8)


class Entrant(NamedTuple):
    """It runs in a folder that holds only `run`, and the files given."""

    name: str
    command: list
    files: dict
    goal: float | None = None  # how many times faster ckptbuild should be
    copies: float = 0  # the memory that it allocates, in checkpoints
    once: Callable = lambda entrant, folder: None  # sets the folder up
    before: Callable | None = None  # before each timing; by default the folder is made anew
    timer: Callable = measure


class Floor(NamedTuple):
    goal: float | None = None  # how many times slower ckptbuild may be


class Row(NamedTuple):
    work: str
    data: Data
    ours: list  # an entrant for each interface
    peers: list
    floor: Floor | None = None
    limits: dict = {"megabytes": 256}  # noqa: RUF012  the most that each field of our Timing may be
    outputs: int = 1  # how many checkpoints it writes
    cold: bool = False
    patience: float = 8  # seconds after which a peer is not timed again; ckptbuild and the floor get three times that
    most_repeats: float = math.inf

    def __str__(self):
        return f"{self.work}, {self.data}"


def script(name, *arguments):
    return [sys.executable, HERE / "peers" / name, *arguments]


def floor(outputs, size):
    return Entrant("floor", script("floor.py", outputs, size, "run"), {})


def manifest(*flags, source="run", **sections):
    text = json.dumps({"sources": {"run": source}, **sections})
    return Entrant("manifest", [*CKPTBUILD, *flags], {"ckptbuild.yaml": text})


def averaging(*flags, **keys):
    return manifest(*flags, averages={"out": {"from": "run", **keys}})


def python(call, files):
    return Entrant("Python", [sys.executable, "-c", f"import ckptbuild; ckptbuild.{call}"], files)


def flag_value(value):
    if isinstance(value, dict):
        return ",".join(f"{key}={inner}" for key, inner in value.items())
    return ",".join(map(str, value)) if isinstance(value, list) else value


def interfaces(kind, inputs, suffix, files=(), metrics=None, **keys):
    """One `average` or `export`, through the manifest, the one-shot command and Python."""
    output, files, scores = f"build/out{suffix}", dict(files), {"metrics": metrics} if metrics else {}
    listed = isinstance(inputs, list)
    target = {"from": inputs if listed else "run", "output": output, **keys}
    declared = manifest(source={"path": "run" if listed else inputs, **scores}, **{f"{kind}s": {"out": target}})
    keys |= scores
    flags = [f"--{key.replace('_', '-')}={flag_value(value)}" for key, value in keys.items()]
    return [
        declared._replace(files=declared.files | files),
        Entrant("command", [*CKPTBUILD, kind, *(inputs if listed else [inputs]), "-o", output, *flags], files),
        python(f"{kind}({inputs!r}, {output!r}, **{keys!r})", files),
    ]


def torch_loop(data, weights=None, goal=3, device="cpu", paths=None):
    paths = paths or data.paths
    command = script("torch_loop.py", f"out{data.suffix}", device, flag_value(weights or [1] * len(paths)), *paths)
    name = "torch loop" if device == "cpu" else "torch CUDA loop"
    return Entrant(name, command, {}, goal, copies=2 if data.dtype == "float32" else 4)


def framework(data, writer, paths, goal=2):
    return Entrant("framework", script("frameworks.py", data.format, writer, "out", *paths), {}, goal, copies=4)


def dvc(stages, goal):
    config = "[core]\nno_scm = true\ncheck_update = false\nanalytics = false\n"
    files = {"dvc.yaml": json.dumps({"stages": stages}), ".dvc/config": config}
    return Entrant("DVC", [PEERS / "dvc", "repro"], files, goal)


def dvc_around_torch(data, goal):
    loop = torch_loop(data)
    stage = {"cmd": " ".join(map(str, loop.command)), "deps": ["run"], "outs": [f"out{data.suffix}"]}
    return dvc({"out": stage}, goal)._replace(copies=loop.copies)
