"""Checkpoints of one number, for tests that are not about a format."""

import numpy as np
from safetensors.numpy import load_file, save_file


def save(project, name, value, **metadata):
    tensors = {"w": np.full((2, 3), value, np.float32)}
    save_file(tensors, project.path(name), {key: str(text) for key, text in metadata.items()} or None)


def save_run(project, steps, name="run/step-{}.safetensors"):
    """Each checkpoint's weights equal its step."""
    for step in steps:
        save(project, name.format(step), step)


def value(project, name):
    (only,) = np.unique(load_file(project / name)["w"])
    return only


def names(target):
    return [row["path"].rpartition("/")[2] for row in target["inputs"]]


def steps(target):
    return [row["step"] for row in target["inputs"]]


def contents(path):
    """The bytes of a file, or of each file in a folder."""
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    return {str(file.relative_to(path)): file.read_bytes() for file in files}
