"""Writes TF.js weights. On the tensors that tensorflowjs writes correctly, the shards equal its own."""

import json
from collections.abc import Mapping
from typing import Any

from ckptbuild import limits, progress
from ckptbuild.errors import Error, listing
from ckptbuild.formats.registry import TfjsOptions
from ckptbuild.options import Options
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.dtypes import DTYPES, FLOAT32, FLOAT64, real
from ckptbuild.tensors.layout import Deferred, FileLayout, Finding, Layout, ShardedLayout
from ckptbuild.tensors.quantize import Converted, Quantized, Range, Worst, quantize, ranges
from ckptbuild.tensors.sums import Casts
from ckptbuild.tensors.tensor import Tensor

_SHARD_SIZE = 4 << 20
_INT32 = DTYPES["int32"]
_TYPES = {"float": FLOAT32, "complex": DTYPES["complex64"], "int": _INT32, "bool": DTYPES["bool"]}


def layout(checkpoint: Checkpoint, options: Options, manifest_name: str) -> Layout:
    tensors, own = _loadable(checkpoint), options.view(TfjsOptions)
    worst = Worst()
    stored = tensors | _quantized(tensors, own.quantize, worst) if own.quantize else tensors

    size = own.shard_size or _SHARD_SIZE
    count = -(-sum(tensor.nbytes for tensor in stored.values()) // size)
    if count > limits.SHARDS:
        raise Error(
            f"{count:,} shards is past the limit of {limits.SHARDS:,}", f"raise 'shard_size', which is {size:,} B"
        )
    paths = [f"group1-shard{index + 1}of{count}.bin" for index in range(count)]

    def manifest() -> bytes:
        weights = [_fields(name, tensors[name], stored[name]) for name in tensors]
        return json.dumps([{"paths": paths, "weights": weights}], allow_nan=False).encode()

    return [
        ShardedLayout(paths, list(stored.values()), size),
        FileLayout(manifest_name, [Deferred(0, manifest)]),
        Finding("quantization", lambda: worst.name is not None and {"worst_error": worst.error, "tensor": worst.name}),
    ]


def _loadable(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors in the four types that TF.js has."""
    tensors = {name: item.tensor for name, item in checkpoint.items.items()}
    for name, tensor in tensors.items():
        if tensor.dtype.kind not in _TYPES:
            raise Error(f"tfjs cannot hold '{name}' ({tensor.dtype.name})", "leave it out with 'exclude'")
    if rounded := [name for name, tensor in tensors.items() if real(tensor.dtype) == FLOAT64]:
        progress.notice(f"TF.js has no float64, so these are rounded to float32: {listing(rounded)}")
    spans = ranges(tensor for tensor in tensors.values() if tensor.dtype.name in ("int64", "uint64", "uint32"))
    casts = Casts(checkpoint.label)

    def convert(name: str, tensor: Tensor) -> Tensor:
        dtype = _TYPES[tensor.dtype.kind]
        for end in spans.get(tensor, Range(0, 0)):
            if not -(2**31) <= end < 2**31:
                raise Error(f"'{name}' holds {end}, which is beyond TF.js's int32", "leave it out with 'exclude'")
        if tensor.dtype == dtype:
            return tensor
        return Converted(tensor, dtype) if dtype == _INT32 else casts.of(name, [tensor], dtype)

    return {name: convert(name, tensor) for name, tensor in tensors.items()}


def _quantized(tensors: Mapping[str, Tensor], form: str, worst: Worst) -> dict[str, Tensor]:
    """Those of the tensors that can be quantised."""
    floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype == FLOAT32 and tensor.count}
    spans = ranges(floats.values())
    results = {name: quantize(name, tensor, DTYPES[form], spans[tensor], worst) for name, tensor in floats.items()}
    if kept := [name for name, result in results.items() if result is None]:
        progress.notice(f"kept as float32, for a NaN, an infinity or a value beyond {form}: {listing(kept)}")
    return {name: result for name, result in results.items() if result}


def _fields(name: str, tensor: Tensor, stored: Tensor) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": name, "shape": tensor.shape, "dtype": tensor.dtype.name}
    if stored is not tensor:
        affine = stored.affine._asdict() if isinstance(stored, Quantized) else {}
        fields["quantization"] = {"dtype": stored.dtype.name, **affine, "original_dtype": tensor.dtype.name}
    return fields
