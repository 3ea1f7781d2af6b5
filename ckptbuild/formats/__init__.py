"""The file formats. Each is a module with some of these functions, and one line below.

- `recognise(entry, head) -> bool`: by content, cheaply, and also when the rest is missing. `head` is the start of a
  file, and empty for a folder or a prefix.
- `read(entry) -> Checkpoint`: checks every bound, and reads no tensor data.
- `layout(checkpoint, options) -> Layout`: `checkpoint.native` is that of its own reader, or None for bare tensors.

A module imports NumPy or another slow library only once it has work to do.
"""

import importlib
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ckptbuild import limits
from ckptbuild.errors import BadFile, Error
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint
    from ckptbuild.tensors.layout import Layout

# Name and module, in the order in which they are asked to recognise a path.
FORMATS = {
    "torch": "pytorch",
    "safetensors": "safetensors",
    "parts": "parts",
    "huggingface": "huggingface",
    "tf_checkpoint": "tensorflow",
    "saved_model": "savedmodel",
    "npz": "npz",
    "npy": "npy",
    "tfjs": "tfjs",
    "keras": "keras",
    "orbax": "orbax",
    "torch_distributed": "distributed",
    "running_sum": "running_sum",
    "unusable": "unusable",
}

# The suffixes that ask for a format. Its first is its default.
SUFFIXES = {
    ".safetensors": "safetensors",
    ".pt": "torch",
    ".pth": "torch",
    ".bin": "torch",
    ".npz": "npz",
    ".npy": "npy",
}

# What a parser raises on bytes that are not as its format says.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, EOFError, struct.error)
HEAD = 512
_SURROGATE = re.compile("[\ud800-\udfff]")


def module_of(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{FORMATS[name]}")


@contextmanager
def translating(place: object) -> Iterator[None]:
    """Report what a parser raises as a fault of the file."""
    try:
        yield
    except limits.Exceeded as error:
        raise BadFile(f"{place}: {error}; if it is not damaged, save it in smaller parts") from error
    except _DAMAGE as error:
        raise BadFile(f"{place}: damaged ({str(error)[:200]}); restore it from a copy, or leave it out") from error


def identify(entry: Entry) -> str:
    """The name of the format, 'unusable' for a known one that is not read, or '' for anything else."""
    head = b""
    if entry.is_file():
        file = entry.open()
        head = file.read(0, min(file.size, HEAD))
    return next((name for name in FORMATS if module_of(name).recognise(entry, head)), "")


def checkpoint_format(entry: Entry) -> str:
    """As `identify`, but '' for a format that is not read. A Git LFS pointer counts: it may stand for any."""
    name = identify(entry)
    return "" if name == "unusable" and not module_of(name).is_pointer(entry) else name


def read(entry: Entry) -> "Checkpoint":
    """Open a checkpoint of any format. A folder that no format recognises is taken for the parts of one."""
    name = identify(entry) or ("parts" if entry.is_folder() else "unusable")
    with translating(entry):
        checkpoint: Checkpoint = module_of(name).read(entry)
        _check_size(checkpoint, entry)
    return checkpoint


def _check_size(checkpoint: "Checkpoint", entry: Entry) -> None:
    """Compression, views, ties and overlapping ranges each let a small file stand for a large output."""
    if len(checkpoint.items) > limits.TENSORS:
        raise limits.Exceeded(limits.TENSORS, "tensors")
    tensors = [item.tensor for item in checkpoint.items.values()] + list(checkpoint.files.values())
    stored = sum(stamp.size for stamp in entry.seen.values() if stamp and not stamp.folder)
    limits.check_expansion(sum([tensor.count * tensor.dtype.size for tensor in tensors]), stored)


def layout(name: str, checkpoint: "Checkpoint", options: Mapping[str, Any]) -> "Layout":
    """Where the bytes of a checkpoint go in a format. `options` are the target's manifest keys."""
    from dataclasses import replace

    # TensorFlow allows any bytes in a name, and JSON and pickles allow half a character.
    if checkpoint.format != name and (odd := [key for key in checkpoint.items if _SURROGATE.search(key)]):
        raise Error(f"{checkpoint.label}: the name {odd[0]!a} is not Unicode text; change it with 'rename'")
    own = checkpoint if checkpoint.format == name else replace(checkpoint, native=None)
    result: Layout = module_of(name).layout(own, options)
    return result
