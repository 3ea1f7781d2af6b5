"""Loads what Keras saves: a whole model, or weights for a model that the user's code built."""

import json
import os
import shutil
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np

from . import user_code
from .protocol import Failure, require

_CHECK = "check the model's code and its configuration"


class KerasFile:
    """`shapes` are those of its weights. With `ema`, the optimizer's averages take the place of the trained ones."""

    def __init__(self, path: str, label: str, shapes: Sequence[Sequence[int]], *, ema: bool) -> None:
        self.path, self.label, self.shapes, self.ema = path, label, shapes, ema
        if zipfile.is_zipfile(path) and not h5py.is_hdf5(path):
            with zipfile.ZipFile(path) as archive:
                self.version = json.loads(archive.read("metadata.json")).get("keras_version", "")
            self.suffix, self.has_model = ".keras", True
        else:
            with h5py.File(path) as file:
                self.version, self.has_model = file.attrs.get("keras_version", ""), "model_config" in file.attrs
                self.suffix = ".h5" if self.has_model or self.version else ".weights.h5"

    @contextmanager
    def _loading(self, remedy: str) -> Iterator[str]:
        """Gives a path with the suffix that Keras goes by."""
        with TemporaryDirectory() as folder:
            path = self.path
            if not path.endswith(self.suffix) or path.endswith(".weights.h5") != (self.suffix == ".weights.h5"):
                path = shutil.copyfile(path, os.path.join(folder, f"model{self.suffix}"))
            try:
                yield path
            except Exception as error:
                raise Failure(f"{self.label}: Keras cannot load it ({user_code.explain(error)}); {remedy}") from error

    def load(self) -> Any:
        """The model that the file describes. Keras's safe mode runs no code from the file."""
        if not self.has_model:
            raise Failure(f"{self.label}: it holds only weights; name the function that builds the model with 'model'")
        import keras

        if str(self.version).startswith("2") and not keras.__version__.startswith("2"):
            if self.suffix == ".h5":  # which Keras 2 loads without a safe mode
                raise Failure(f"{self.label}: its model is of Keras 2; name the function that builds it with 'model'")
            require("tf_keras", "tensorflow")
            import tf_keras as keras
        remedy = "for layers, losses or functions of your own, build the model in a function and name it with 'model'"
        with self._loading(remedy) as path:
            model = keras.models.load_model(path, compile=self.ema, safe_mode=True)
        self._finish(model, "remove 'ema_weights', or train with use_ema=True and keep the optimizer in the file")
        return model

    def restore(self, model: Any) -> None:
        if not hasattr(model, "load_weights"):
            raise Failure(f"{self.label}: Keras wrote it; have 'model' return a Keras model")
        if self.ema and getattr(model, "optimizer", None) and not getattr(model.optimizer, "built", False):
            model.optimizer.build(model.trainable_variables)
        with self._loading(_CHECK) as path:
            model.load_weights(path)
        # Keras misses any weight that the file lacks, but passes over those that the model lacks.
        if unused := Counter(map(tuple, self.shapes)) - Counter(tuple(weight.shape) for weight in model.weights):
            shape = list(next(iter(unused)))
            raise Failure(f"{self.label}: the model has no variable for its weight of shape {shape}; {_CHECK}")
        self._finish(model, "have 'model' freeze and compile the model as the trainer did, with use_ema=True")

    def _finish(self, model: Any, remedy: str) -> None:
        if not self.ema:
            return
        optimizer = getattr(model, "optimizer", None)
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        # Where an optimizer's stored variables do not fit, Keras only warns, and leaves its count of steps at 0.
        if not getattr(optimizer, "use_ema", False) or not int(optimizer.iterations.numpy()):  # type: ignore[union-attr]
            raise Failure(f"{self.label}: Keras finds no EMA copy in it; {remedy}")
        trained = [np.asarray(weight.numpy(), "float32") for weight in model.trainable_variables]
        optimizer.finalize_variable_values(model.trainable_variables)  # type: ignore[union-attr]
        # The slots have no names, so a momentum loads as well as an average. It is no nearer to a weight than 0 is.
        for old, new in zip(trained, model.trainable_variables, strict=True):
            copy = np.asarray(new.numpy(), "float32")
            if old.ndim > 1 and np.linalg.norm(copy - old) > max(np.linalg.norm(copy), 0.9 * np.linalg.norm(old)):
                name = getattr(new, "path", new.name)
                raise Failure(f"{self.label}: what its optimizer keeps for '{name}' is no average of it; {remedy}")
