"""Reads TF.js weights, with the values that TF.js decodes."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from ckptbuild import progress
from ckptbuild.errors import BadFile
from ckptbuild.formats import flat
from ckptbuild.storage.base import File
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.dtypes import DTYPES
from ckptbuild.tensors.quantize import Affine, Converted, Dequantized
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Tensor, as_shape

# Each type, and what it may be quantised to.
_FORMS = {"float32": ("uint8", "uint16", "float16"), "int32": ("uint8", "uint16"), "bool": (), "complex64": ()}


class _Shards(File):
    """The files of a group, as one."""

    def __init__(self, label: str, files: Sequence[File]) -> None:
        self.files = files
        self.starts = [0, *accumulate(file.size for file in files)]
        super().__init__(label, self.starts[-1])

    def _runs(self, offset: int, size: int) -> Iterator[tuple[File, int, int]]:
        stop = offset + size
        while offset < stop:
            index = bisect_right(self.starts, offset) - 1
            end = min(stop, self.starts[index + 1])
            yield self.files[index], offset - self.starts[index], end - offset
            offset = end

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for file, within, size in self._runs(offset, len(buffer)):
            file.read_into(buffer[:size], within)
            buffer = buffer[size:]

    def expect(self, offset: int, size: int) -> None:
        for file, within, length in self._runs(offset, size):
            file.expect(within, length)


def read(label: str, manifest: Entry) -> Checkpoint:
    groups = manifest.json()
    if isinstance(groups, dict):
        groups = groups.get("weightsManifest")
    if not groups:
        raise BadFile(manifest, "this TF.js model has no weights", "save it again with them")
    items: dict[str, Item] = {}
    for group in groups:
        shards = _Shards(f"{manifest}'s shards", [(manifest.parent / path).open() for path in group["paths"]])
        for fields, tensor in _tensors(manifest, group["weights"], shards):
            name = fields["name"]
            if not isinstance(name, str) or name in items:
                raise ValueError(f"the name {name!r} is repeated, or is not text")
            items[name] = Item(tensor, Role.OPTIMIZER if fields.get("group") == "optimizer" else Role.WEIGHT, name)
    values = flat.scalars({name: item.tensor for name, item in items.items()})
    return Checkpoint(label, "tfjs", items, values=values, suffix=".safetensors")


def _tensors(manifest: Entry, weights: list[dict[str, Any]], shards: File) -> Iterator[tuple[dict[str, Any], Tensor]]:
    offset = 0
    for fields in weights:
        name, kind, shape = fields["name"], fields["dtype"], as_shape(fields["shape"])
        if kind == "string":
            progress.notice(f"{manifest}: its string tensors are left out")
            offset = _after_strings(shards, offset, math.prod(shape))
            continue
        quantization = fields.get("quantization")
        form = quantization["dtype"] if quantization else kind
        if kind not in _FORMS or (quantization and form not in _FORMS[kind]):
            raise BadFile(manifest, f"'{name}' is {kind} stored as {form}, which TF.js does not read", "export it anew")
        tensor: Tensor = Stored(DTYPES[form], shape, shards, offset)
        offset += tensor.nbytes
        if form == "float16":
            tensor = Converted(tensor, DTYPES[kind])
        elif quantization:
            tensor = Dequantized(tensor, DTYPES[kind], Affine(float(quantization["min"]), float(quantization["scale"])))
        yield fields, tensor
    if offset != shards.size:
        raise ValueError("its shards hold more bytes than its manifest lists")


def _after_strings(shards: File, offset: int, count: int) -> int:
    """Each string is its length, in 4 bytes, and then its own."""
    shards.check(offset, 4 * count)
    stream = shards.stream()
    for _ in range(count):
        stream.seek(offset)
        offset += 4 + int.from_bytes(stream.read(4), "little")
        shards.check(0, offset)
    return offset
