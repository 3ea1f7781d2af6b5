"""`<output>.state`: the float64 sums of a running average, what is in them, and all else that its output holds.

The file is a 64-byte heading, each sum's little-endian bytes, the template's bytes, a JSON index, the index's digest as
32 characters, and its length as 8 bytes. The index has the format version, the inputs, and each sum's name, shape and
CRC-32. Its template, which release 0.1 did not write, gives each file of the output as a row of stored ranges and sums.
"""

import json
import math
import operator
from typing import TYPE_CHECKING, Any

from ckptbuild import formats, progress
from ckptbuild.engine import lock
from ckptbuild.errors import BadFile, Error
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint
    from ckptbuild.tensors.tensor import Tensor

VERSION = 1
HEADING = b"ckptbuild running sum\n".ljust(64)
_TRAILER = 40


def recognise(entry: Entry, head: bytes) -> bool:
    return head.startswith(HEADING)


def index_of(entry: Entry) -> dict[str, Any]:
    file = entry.open() if entry.is_file() else None
    if file is None or file.read(0, min(file.size, len(HEADING))) != HEADING:
        raise Error(f"{entry} is there already, and is no running sum of ckptbuild's", "move it away")
    trailer = file.read(file.size - _TRAILER, _TRAILER)
    size = int.from_bytes(trailer[32:], "little")
    text = file.read(file.size - _TRAILER - size, size) if size < file.size - _TRAILER else b""
    if digests.of_bytes(text).encode() != trailer[:32]:
        raise BadFile(entry, "damaged", "restore it from a copy, or move it away and pass -B to start over")
    with formats.translating(entry):
        index: dict[str, Any] = json.loads(text)
        if index["version"] != VERSION:
            raise BadFile(entry, f"its format version is {index['version']}", "upgrade ckptbuild")
        lock.check(index, ("terms", "sources", "inputs", "sums"))
        for row in index["inputs"]:
            lock.check(row, ("step",))
        if "template" in index:
            lock.check(index["template"]["newest"], ("path", "digest", "step"))
        index["fixed"] = dict(index["fixed"])
    return index


def trailer(index: dict[str, Any]) -> bytes:
    text = json.dumps({"version": VERSION, **index}).encode()
    return text + digests.of_bytes(text).encode() + len(text).to_bytes(8, "little")


def sums_of(entry: Entry, rows: list[Any]) -> dict[str, Tensor]:
    from ckptbuild.tensors.crc import CRC32
    from ckptbuild.tensors.dtypes import DTYPES
    from ckptbuild.tensors.sources import Stored
    from ckptbuild.tensors.tensor import as_shape

    file = entry.open()
    tied: dict[object, Tensor] = {}
    with formats.translating(entry):
        return {
            name: tied.setdefault(
                (offset, *shape),
                Stored(DTYPES[dtype], as_shape(shape), file, operator.index(offset), name, CRC32, checksum),
            )
            for name, dtype, shape, offset, checksum in rows
        }


def write_output(entry: Entry, path: str) -> None:
    """Make the output again from the template, byte for byte."""
    from ckptbuild.tensors import layout
    from ckptbuild.tensors.dtypes import DTYPES

    index = index_of(entry)
    sums, files = sums_of(entry, index["sums"]), []
    with formats.translating(entry):
        template = index["template"]
        stored = sums_of(entry, template["ranges"])
        for name, pieces in template["files"].items():
            inside = (Entry(path) / name).path[len(path) + 1 :] if name else ""
            parts = [
                _mean(entry, key, sums[key], template["divisor"], DTYPES[dtype]) if dtype else stored[key]
                for key, dtype in pieces
            ]
            files.append(layout.FileLayout(inside, parts))
    layout.write(files, path)


def _mean(entry: Entry, name: str, total: Tensor, divisor: float, dtype: Any) -> Tensor:
    from ckptbuild.tensors.sums import Formula, Sum

    return Sum(name, [total], Formula([entry.label], [1.0], float(divisor), subtotal=True, allow_nonfinite=True), dtype)


def read(entry: Entry) -> Checkpoint:
    """The average that it holds."""
    import tempfile
    import weakref

    if "template" not in (index := index_of(entry)):
        return _sums_alone(entry, index)
    folder = tempfile.TemporaryDirectory()
    write_output(entry, path := f"{folder.name}/output")
    output = Entry(path, entry.label)
    prefixes = [name.removesuffix(".index") for name in output.names() if name.endswith(".index")]
    checkpoint = formats.read(output / prefixes[0] if prefixes and not formats.identify(output) else output)
    weakref.finalize(checkpoint, folder.cleanup)
    return checkpoint


def _sums_alone(entry: Entry, index: dict[str, Any]) -> Checkpoint:
    from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role

    decay, debias = index["terms"]["method"][1] or (1.0, True)
    divisor = math.fsum(decay**age for age in range(len(index["inputs"]))) if debias else 1.0
    sums = sums_of(entry, index["sums"])
    progress.notice(f"{entry} is from release 0.1, so it has only the averaged weights, in float64")
    items = {name: Item(_mean(entry, name, t, divisor, t.dtype), Role.WEIGHT, name) for name, t in sums.items()}
    return Checkpoint(entry.label, "running_sum", items, suffix=".safetensors")
