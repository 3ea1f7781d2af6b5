"""The scalars in a TensorBoard event file, read without TensorFlow.

The file is a row of records: a length of 8 bytes, its checksum, an `Event` message, and its checksum.

    Event   1 wall_time, 2 step, 5 summary, whose field 1 repeats a Value
    Value   1 tag, 2 simple_value, 8 tensor, 9 metadata, whose field 1 has the plugin's name in its field 1
    Tensor  1 dtype, 4 tensor_content, 5 float_val, 6 double_val
"""

import math
import struct
from collections.abc import Iterator
from typing import Any

from ckptbuild import formats, limits
from ckptbuild.errors import BadFile
from ckptbuild.formats.tensorflow import table, wire
from ckptbuild.storage.base import File
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.crc import CRC32C

_HEAD, _TAIL = 12, 4
_LARGE = 64 << 10  # a longer record is stepped through, and read whole only if it holds a scalar
_PAGE = 1 << 20
_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")
_DTYPES = {1: (_FLOAT, 5), 2: (_DOUBLE, 6)}  # each with the field that lists its values


def read(entry: Entry) -> dict[str, list[list[Any]]]:
    """Each tag's [step, value, wall time], in the file's order. A value that is NaN or infinite is None."""
    series: dict[str, list[list[Any]]] = {}
    plugins: dict[str, bytes] = {}
    count = 0
    with formats.translating(entry):
        for data, checksum in _records(entry.open()):
            event = wire.record(data)
            if 5 not in event or not (scalars := list(_scalars(event[5], plugins))):
                continue
            if isinstance(data, wire.LazyBytes):
                _check(bytes(data), checksum, data.offset)
            step = (event.get(2, 0) + 2**63) % 2**64 - 2**63
            time = _number(_DOUBLE, event.get(1, bytes(8))) or 0.0
            for tag, value in scalars:
                series.setdefault(tag, []).append([step, value, time])
            if (count := count + len(scalars)) > limits.SCALARS:
                remedy = "give the scores in a CSV under 'metrics'"
                raise BadFile(entry, f"past the limit of {limits.SCALARS:,} scalars", remedy)
    return series


def _records(file: File) -> Iterator[tuple[wire.Data, bytes]]:
    """Each whole record and its checksum. That of a large record is not yet checked."""
    offset, start, page = 0, 0, b""
    while offset + _HEAD <= file.size:
        if start + len(page) < min(offset + _HEAD + _LARGE + _TAIL, file.size):
            start, page = offset, file.read(offset, min(_PAGE, file.size - offset))
        at = offset - start
        _check(length := page[at : at + 8], page[at + 8 : at + _HEAD], offset)
        size = int.from_bytes(length, "little")
        offset, at = offset + _HEAD, at + _HEAD
        if offset + size + _TAIL > file.size:
            return  # the logger is still writing it, or was killed
        if size > _LARGE:
            rest = wire.LazyBytes(file, offset, size + _TAIL, (start, page))
            yield rest[:size], bytes(rest[size:])
        else:
            data, checksum = page[at : at + size], page[at + size : at + size + _TAIL]
            _check(data, checksum, offset)
            yield data, checksum
        offset += size + _TAIL


def _check(data: bytes, checksum: bytes, offset: int) -> None:
    if table.masked(CRC32C.compute(data)) != checksum:
        raise ValueError(f"the checksum fails at byte {offset:,}")


def _scalars(summary: wire.Data, plugins: dict[str, bytes]) -> Iterator[tuple[str, float | None]]:
    """`plugins` keeps each tag's plugin, which a writer may name only with its first value."""
    for data in wire.repeated(summary, 1):
        value = wire.record(data)
        if 2 not in value and 8 not in value:
            continue
        limits.check_metric_name(tag := wire.whole(value.get(1, b"")).decode(errors="replace"))
        if 2 in value:
            yield tag, _number(_FLOAT, value[2])
            continue
        if tag not in plugins and 9 in value:
            plugins[tag] = wire.whole(wire.record(wire.record(value[9]).get(1, b"")).get(1, b""))
        if plugins.get(tag) == b"scalars" and (tensor := wire.record(value[8])).get(1) in _DTYPES:
            layout, field = _DTYPES[tensor[1]]
            yield tag, _number(layout, tensor.get(4) or tensor.get(field, bytes(layout.size)))


def _number(layout: struct.Struct, data: wire.Data) -> float | None:
    number: float = layout.unpack(wire.whole(data))[0]
    return number if math.isfinite(number) else None
