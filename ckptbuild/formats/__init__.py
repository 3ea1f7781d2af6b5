"""The file formats. Each is a module, as `description.Code` says, and an entry in `registry`.

A module imports NumPy or another slow library only once it has work to do.
"""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, cast

from ckptbuild import limits
from ckptbuild.errors import BadFile, Error, Unfinished
from ckptbuild.formats.description import HEAD, Completing, Component, Composite, Format, Weights
from ckptbuild.formats.registry import FORMATS as FORMATS
from ckptbuild.options import Options
from ckptbuild.storage.durable import UNFINISHED
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint, Need
    from ckptbuild.tensors.layout import Layout
    from ckptbuild.tensors.tensor import Tensor

# What a parser raises on bytes that are not as its format says.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, EOFError, struct.error)
_SURROGATE = re.compile("[\ud800-\udfff]")


def named(name: str) -> Format:
    return next(one for one in FORMATS if one.name == name)


def average_of(own: Format) -> Format:
    return named(own.averaged_as) if own.averaged_as else own


def asked_by(output: str, *, from_file: bool = False) -> Format | None:
    """The format that an output's suffix names. `.ckpt` is PyTorch's for a file, and TensorFlow's for a folder."""
    suffix = os.path.splitext(output)[1].lower()
    return next(
        (one for one in FORMATS if (".pt" if suffix == ".ckpt" and from_file else suffix) in one.suffixes), None
    )


@cache
def average_suffixes() -> list[str]:
    """Those that the default output of an average may have."""
    return ["", *(suffix for one in FORMATS if not one.converter for suffix in (*one.suffixes[:1], *one.own_suffixes))]


def components(checkpoint: Checkpoint) -> Sequence[Component]:
    """The checkpoints that it consists of. Most have none."""
    return checkpoint.native if checkpoint.native and checkpoint.format and named(checkpoint.format).composite else []


def composite(checkpoint: Checkpoint) -> Composite | None:
    return cast(Composite, named(checkpoint.format).code) if components(checkpoint) else None


def strings_of(tensor: Tensor) -> list[bytes] | None:
    """The elements of a tensor of strings, whose bytes are as its format stores them."""
    from ckptbuild.formats.tensorflow import opaque

    return opaque.strings_of(tensor) if isinstance(tensor, opaque.Opaque) and tensor.dtype == opaque.STRING else None


def variable_names(meta: Entry, which: str) -> list[str]:
    """Those that a TF1 graph lists."""
    from ckptbuild.formats.tensorflow.meta import variable_names

    return variable_names(meta, which)


@contextmanager
def translating(place: object) -> Iterator[None]:
    """Report what a parser raises as a fault of the file."""
    try:
        yield
    except limits.Exceeded as error:
        raise BadFile(place, error, "if it is not damaged, save it in smaller parts") from error
    except _DAMAGE as error:
        raise BadFile(place, f"damaged ({str(error)[:200]})", "restore it from a copy, or leave it out") from error


def identify(entry: Entry) -> str:
    """The name of the format, 'unusable' for a known one that is not read, or '' for anything else."""
    head = entry.head(HEAD)
    return next(
        (one.name for one in FORMATS if one.module and hasattr(one.code, "read") and one.code.recognise(entry, head)),
        "",
    )


def checkpoint_format(entry: Entry) -> str:
    """As `identify`, but '' for a format that is not read. A Git LFS pointer counts: it may stand for any."""
    from ckptbuild.formats.unusable import is_pointer

    name = identify(entry)
    return "" if name == "unusable" and not is_pointer(entry) else name


def is_listed_shard(entry: Entry) -> bool:
    """Whether a file is part of a checkpoint that goes by the name of an index beside it."""
    from ckptbuild.formats.keras import shards

    return shards.index_of(entry) is not None


def read(entry: Entry) -> Checkpoint:
    """Open a checkpoint of any format. A folder that no format recognises is taken for the parts of one."""
    if entry.is_folder() and (entry / UNFINISHED).exists():
        raise Unfinished(
            entry, "it is still being published", "wait for that, or run the build that publishes it again"
        )
    name = identify(entry) or ("parts" if entry.is_folder() else "unusable")
    with translating(entry):
        checkpoint = named(name).code.read(entry)
        _check_size(checkpoint, entry)
    if named(checkpoint.format).completing and not checkpoint.rest:
        from dataclasses import replace

        return replace(checkpoint, rest=cache(partial(_rest, checkpoint, entry)))
    return checkpoint


def _rest(checkpoint: Checkpoint, entry: Entry, need: Need) -> Checkpoint:
    with translating(entry):
        rest = cast(Completing, named(checkpoint.format).code).rest(checkpoint, entry, need)
        _check_size(rest, entry)
    return rest


def check_dtype(form: Format, options: Options) -> None:
    if (dtype := options.view(Weights).dtype) in form.lacks:
        raise Error(f"the format {form.name} cannot store {dtype}", "remove 'dtype', or choose another format")


def _check_size(checkpoint: Checkpoint, entry: Entry) -> None:
    """Compression, views, ties and overlapping ranges each let a small file stand for a large output."""
    limits.check(len(checkpoint.items), limits.TENSORS, "tensors")
    tensors = [item.tensor for item in checkpoint.items.values()] + list(checkpoint.files.values())
    stored = sum(stamp.size for stamp in entry.seen.values() if stamp and not stamp.folder)
    limits.check_expansion(sum([tensor.count * tensor.dtype.size for tensor in tensors]), stored)


def layout(name: str, checkpoint: Checkpoint, options: Options | None = None) -> Layout:
    """Where the bytes of a checkpoint go in a format. `options` are the target's manifest keys."""
    from dataclasses import replace

    # TensorFlow allows any bytes in a name, and JSON and pickles allow half a character.
    if checkpoint.format != name and (odd := [key for key in checkpoint.items if _SURROGATE.search(key)]):
        raise Error(checkpoint.label, f"the name {odd[0]!a} is not Unicode text", "change it with 'rename'")
    own = checkpoint if checkpoint.format == name else replace(checkpoint, native=None)
    if own.native is None and not (named(name).export or named(name).holds_files):
        raise Error(own.label, f"only an unchanged structure of its own is written as {name}", "choose another format")
    check_dtype(named(name), options := options or Options())
    files = named(name).code.layout(own, options)
    return own.around(own, files, options) if own.around and own is checkpoint else files
