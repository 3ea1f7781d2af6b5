"""safetensors: the length of a JSON header as 8 bytes, the header, then the tensors' bytes with no gaps."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ckptbuild import limits
from ckptbuild.errors import BadFile, Error
from ckptbuild.formats import flat
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.blank import Blank
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.dtypes import DTYPES
from ckptbuild.tensors.layout import FileLayout, Layout, Part
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Tensor, as_shape

_NAMES = {
    **{f"{code}{bits}": f"{kind}{bits}" for code, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _NAMES.items()}
_METADATA = "__metadata__"
_CORNERS = "DCP_SHARDING_INFO"  # torch.distributed.checkpoint's record of where each piece lies in its whole tensor


def recognise(entry: Entry, head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{" and head[9:].lstrip()[:1] in (b'"', b"}", b"")


def read(entry: Entry) -> Checkpoint:
    file = entry.open()
    offset = 8 + int.from_bytes(file.read(0, 8), "little")
    try:
        outline, corners = _outline(file.read(8, offset - 8))
    except _UnknownType as error:
        raise BadFile(entry, f"{error}, which ckptbuild does not read", "") from None
    if corners is not None:
        _refuse_shard(entry, json.loads(corners))
    tensors: dict[Tensor, Tensor] = {}
    for blank in [item.tensor for item in outline.items.values()]:
        tensors[blank] = Stored(blank.dtype, blank.shape, file, offset)
        offset += blank.count * blank.dtype.size
    if offset != file.size:
        raise ValueError("it has bytes after its last tensor")
    scalars = {name: tensors[blank] for name, blank in outline.values.items()}
    return outline.filled(entry.label, tensors, outline.native | scalars)


class _UnknownType(Exception):
    pass


@lru_cache(maxsize=1)
def _outline(text: bytes) -> tuple[Checkpoint, str | None]:
    """All that a header says, with the tensors in the file's order, and the record of a shard's corners."""
    header = json.loads(text)
    metadata = dict(sorted((header.pop(_METADATA, None) or {}).items()))
    if not all(type(value) is str for value in metadata.values()):
        raise ValueError("its metadata is not all text")
    structure, corners = digests.of_value(metadata), metadata.pop(_CORNERS, None)
    limits.check(len(header), limits.TENSORS, "tensors")
    tensors: dict[str, Tensor] = {}
    end = 0
    for name, fields in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
        if fields["dtype"] not in _NAMES:
            raise _UnknownType(f"'{name}' has the type {fields['dtype']}")
        tensor = tensors[name] = Blank(name, DTYPES[_NAMES[fields["dtype"]]], as_shape(fields["shape"]))
        if fields["data_offsets"] != [end, (end := end + tensor.nbytes)]:
            raise ValueError(f"the offsets of '{name}' do not fit its shape and its neighbours")
    items, values = flat.items(tensors), flat.scalars(tensors)
    return Checkpoint("", "safetensors", items, metadata, structure, values, suffix=".safetensors"), corners


def _refuse_shard(entry: Entry, corners: dict[str, Any]) -> None:
    """The first rank's pieces look like whole tensors. Only a save that is not distributed gets an index of them."""
    index = entry.parent / "model.safetensors.index.json"
    listed = index.is_file() and entry.name in index.json()["weight_map"].values()
    if not listed or any(any(corner["saved_offsets"]) for corner in corners.values()):
        raise BadFile(
            entry,
            "one shard of a torch.distributed.checkpoint in its safetensors form, not the model",
            "save it with HuggingFaceStorageWriter(enable_consolidation=True), or join the shards with "
            "torch.distributed.checkpoint._consolidate_hf_safetensors.consolidate_safetensors_files",
        )


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    tensors = {key: item.tensor for key, item in checkpoint.items.items()}
    return [FileLayout("", parts(tensors, checkpoint.native))]


def parts(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> list[Part]:
    """One file. The format has no ties, so each name gets its own bytes."""
    # transformers asks which framework's conventions a file follows.
    metadata = {"format": "pt"} if metadata is None else metadata
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    ordered = sorted(tensors.items(), key=lambda pair: -pair[1].dtype.size)  # widest first keeps each one aligned
    end = 0
    for name, tensor in ordered:
        if tensor.dtype.name not in _CODES or name == _METADATA:
            raise Error(f"safetensors cannot hold '{name}' ({tensor.dtype.name})", "leave it out with 'exclude'")
        span = [end, end + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return [len(text).to_bytes(8, "little") + text, *(tensor for _, tensor in ordered)]
