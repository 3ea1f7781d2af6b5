"""Imports a user's function, and notes which of the user's files that reads."""

import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from .protocol import Failure, line, require

_PROJECT = Path.cwd()
_LIBRARIES = [
    Path(sysconfig.get_path("stdlib")),
    *(folder for folder in map(Path, sys.path) if folder != _PROJECT and any(folder.glob("*.dist-info"))),
]
_read: set[str] = set()


def note(file: str) -> bool:
    """Count a file among the inputs, unless it was installed or generated."""
    path = Path(os.path.abspath(file))
    installed = {"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, _LIBRARIES))
    if installed or path.name.startswith("__autograph_generated") or not path.is_file():
        return False
    _read.add(str(path))
    return True


def inputs() -> list[str]:
    """Relative where they lie in the project, whose folder the build may know by a link."""
    return sorted(os.path.relpath(file, _PROJECT) if _PROJECT in Path(file).parents else file for file in _read)


def tensorflow() -> Any:
    """TensorFlow, made ready for a user's code."""
    require("tensorflow", "tensorflow")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # A trainer may hold the GPU, and Keras would write GPU-only kernels into the model.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
    import tensorflow as tf

    if not hasattr(tf, "estimator"):  # gone since 2.16, and `import gin.tf` derives a class from it
        tf.estimator = SimpleNamespace(SessionRunHook=tf.compat.v1.train.SessionRunHook)
    return tf


def function(key: str, name: str) -> Callable[[], Any]:
    """What `pkg.mod:fn` or `file.py:fn` names. `key` is the manifest's."""
    watch_imports()
    sys.path.insert(0, str(_PROJECT))
    place, _, attribute = name.rpartition(":")
    found: object = _import_file(key, place) if place.endswith(".py") else _import_module(key, place)
    for part in attribute.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise Failure(f"{place}: it has no function '{attribute}'; correct '{key}'")
    return found


def watch_imports() -> None:
    """Compile the user's files afresh: Python would trust a `.pyc` after an edit of the same size and second."""
    cached = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if note(loader.path):
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        return cached(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]


def _import_module(key: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise Failure(f"{name}: no such module, in the project or installed; correct '{key}'") from error


def _import_file(key: str, file: str) -> ModuleType:
    """Under the name that its neighbours use: a second copy would register everything with gin again."""
    path = Path(os.path.abspath(file))
    if not path.is_file():
        raise Failure(f"{file}: no such file; give '{key}' a path relative to the manifest")
    top = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(top))
    sys.path.append(str(path.parent))
    name = ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__")
    if "." not in path.stem and (spec := importlib.util.find_spec(name)) and spec.origin == str(path):
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location("__user__", path)  # its name is taken, or is no name at all
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def explain(error: BaseException) -> str:
    """The error, at the last line of the user's own that led to it."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    fact = line(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((os.path.abspath(error.filename), error.lineno))
        fact = error.msg
    fact = f"{type(error).__name__}: {fact}".rstrip(".: ")
    for file, number in reversed(places):
        if file in _read:
            return f"{os.path.relpath(file, _PROJECT)}:{number}: {fact}; correct that line"
    return fact
