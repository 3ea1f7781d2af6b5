"""safetensors: the length of a JSON header as 8 bytes, the header, then the tensors' bytes with no gaps."""

import json
from collections.abc import Mapping
from typing import Any

from ckptbuild import limits
from ckptbuild.errors import BadFile, Error
from ckptbuild.formats import flat
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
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
    start = 8 + int.from_bytes(file.read(0, 8), "little")
    header = json.loads(file.read(8, start - 8))
    metadata = dict(sorted((header.pop(_METADATA, None) or {}).items()))
    if not all(type(value) is str for value in metadata.values()):
        raise ValueError("its metadata is not all text")
    structure = digests.of_value(metadata)
    if _CORNERS in metadata:
        _refuse_shard(entry, json.loads(metadata.pop(_CORNERS)))
    limits.check(len(header), limits.TENSORS, "tensors")
    tensors: dict[str, Tensor] = {}
    end = 0
    for name, fields in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
        if fields["dtype"] not in _NAMES:
            raise BadFile(entry, f"'{name}' has the type {fields['dtype']}, which ckptbuild does not read", "")
        tensor = tensors[name] = Stored(DTYPES[_NAMES[fields["dtype"]]], as_shape(fields["shape"]), file, start + end)
        if fields["data_offsets"] != [end, end + tensor.nbytes]:
            raise ValueError(f"the offsets of '{name}' do not fit its shape and its neighbours")
        end += tensor.nbytes
    if start + end != file.size:
        raise ValueError("it has bytes after its last tensor")
    return Checkpoint(
        entry.label,
        "safetensors",
        flat.items(tensors),
        native=metadata,
        structure=structure,
        values={**metadata, **flat.scalars(tensors)},
        suffix=".safetensors",
    )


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
