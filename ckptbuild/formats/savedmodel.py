"""A SavedModel: a folder with the program in `saved_model.pb`, a checkpoint in `variables/`, and assets.

The program names every variable with its type, so only the values can change. `fingerprint.pb` is not carried: it
identifies one model by its variables, and TensorFlow loads a model that has none.
"""

from dataclasses import replace

from ckptbuild.errors import BadFile, Error, Unfinished
from ckptbuild.formats import tensorflow
from ckptbuild.formats.tensorflow import bundle, wire
from ckptbuild.options import Options
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.layout import FileLayout, Layout
from ckptbuild.tensors.sources import Stored

_PROGRAMS = ("saved_model.pb", "saved_model.pbtxt", "saved_model.cpb")
_CARRIED = (*_PROGRAMS, "keras_metadata.pb", "assets", "assets.extra", "debug")
_VARIABLES = "variables/variables"


def recognise(entry: Entry, head: bytes) -> bool:
    return entry.is_folder() and any((entry / name).is_file() for name in (*_PROGRAMS, f"{_VARIABLES}.index"))


def read(entry: Entry) -> Checkpoint:
    if not any((entry / name).is_file() for name in _PROGRAMS[1:]):
        _check_program(entry / _PROGRAMS[0])
    if not (entry / "variables").names():
        raise BadFile(entry, "this SavedModel has no variables", "use one that was not frozen, or copy it again")
    files: dict[str, Entry] = {}
    for name in _CARRIED:
        part = entry / name
        files |= {name: part} if part.is_file() else {f"{name}/{inner}": file for inner, file in part.files().items()}
    checkpoint = tensorflow.of_tensors(entry.label, bundle.read(entry / _VARIABLES))
    carried = {name: Stored.whole(file.open()) for name, file in files.items()}
    return replace(checkpoint, format="saved_model", files=carried)


def _check_program(program: Entry) -> None:
    """TensorFlow writes it last, and it has no checksum, but its outermost lengths show whether it is whole."""
    file = program.open()
    try:
        whole = 2 in wire.record(wire.LazyBytes(file, 0, file.size))
    except ValueError, IndexError:
        whole = False
    if not whole:
        raise Unfinished(program, "truncated or damaged", "copy it again, or leave it out")


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    if checkpoint.native is None:
        raise Error(checkpoint.label, "a SavedModel needs the model's code", "name it with 'model'")
    for key, dtype in checkpoint.native.dtypes.items():
        if key not in checkpoint.items:
            raise Error(
                checkpoint.label,
                f"a SavedModel does not load without '{key}'",
                "remove 'optimizer: drop', or export the weights to another format",
            )
        if checkpoint.items[key].tensor.dtype != dtype:
            raise Error(
                checkpoint.label,
                f"a SavedModel loads '{checkpoint.items[key].name}' only as {dtype.name}",
                "remove 'dtype', or export the weights to another format",
            )
    # The program refers to the nodes of the object graph by number, so that is never pruned.
    variables = tensorflow.bundle_files(replace(checkpoint, has_optimizer=True), _VARIABLES)
    return [*variables, *(FileLayout(name, [file]) for name, file in checkpoint.files.items())]
