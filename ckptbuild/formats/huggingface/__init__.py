"""Hugging Face folders: safetensors or PyTorch shards, perhaps an index of them, and the config and tokenizer.

A sentence-transformers model has further weights in the folders of its stages. They are named `2_Dense/linear.bias`.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptbuild import formats
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats.huggingface.side_files import as_file, is_adapter, parsed, side_files, with_dtype
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Item
from ckptbuild.tensors.layout import Laid, Layout
from ckptbuild.tensors.tensor import Tensor

# In the order in which transformers looks for them.
_WEIGHTS = [
    name + index
    for name in (
        *("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"),
        *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    )
    for index in ("", ".index.json")
]
_SHARD = re.compile(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)")
_FURTHER = re.compile(r"model_[1-9]\.safetensors|pytorch_model_[1-9]\.bin")  # Accelerate's models after the first
_SHARD_SIZE = 5 * 10**9


class _Native(NamedTuple):
    shards: dict[str, Checkpoint]
    index_name: str  # or '' where there is one file
    metadata: dict[str, Any]


def recognise(entry: Entry, head: bytes) -> bool:
    return any(name in _WEIGHTS or _SHARD.fullmatch(name) for name in entry.names())


def read(entry: Entry) -> Checkpoint:
    names = entry.names()
    main = next((name for name in _WEIGHTS if name in names), None)
    if main is None:
        raise Unfinished(f"{entry}: it has shards but no index of them; copy it again, or leave it out")
    index = (entry / main).json() if main.endswith(".json") else {}
    shards = {name: _shard(entry / name) for name in (_listed(index) if main.endswith(".json") else [main])}
    shards |= {name: _shard(entry / name) for name in names if _FURTHER.fullmatch(name) and name not in shards}
    files = side_files(entry)
    for name in [name for name in files if name.rpartition("/")[2] in _WEIGHTS]:
        shards[name] = _shard(entry / name)
        del files[name]
    items: dict[str, Item] = {}
    for name, shard in shards.items():
        stage = _stage(name)
        own = {stage + key: item._replace(name=stage + item.name) for key, item in shard.items.items()}
        if repeated := items.keys() & own.keys():
            raise ValueError(f"'{min(repeated)}' is in {name} and in another shard")
        items |= own
    for key, name in index.get("weight_map", {}).items():
        if key not in shards[name].items:
            raise ValueError(f"its index puts '{key}' in {name}, which lacks it")
    if main.startswith("adapter") and not all(item.tensor.count for item in items.values()):
        raise BadFile(f"{entry}: it holds only the placeholders of DeepSpeed ZeRO-3; gather them with zero_to_fp32.py")
    native = _Native(shards, main if index else "", dict(index.get("metadata", {})))
    structure = [native.index_name, native.metadata, [(name, s.structure, list(s.items)) for name, s in shards.items()]]
    return Checkpoint(entry.label, "huggingface", items, native, digests.of_value(structure), files=files)


def _listed(index: Any) -> list[str]:
    """The shards of an index. An output has files of the same names, so none may lead out of the folder."""
    names = sorted(set(index["weight_map"].values())) if "weight_map" in index else []
    if not names:
        raise ValueError("its index lists no shard")
    if outside := [name for name in names if not re.fullmatch(r"[^/\\:]*[^/\\:.]", name)]:
        raise ValueError(f"its index lists '{outside[0]}', which is no file of this folder")
    return names


def _stage(name: str) -> str:
    """What the names of a file's tensors start with, where it holds a model of its own."""
    return f"{name.partition('.')[0]}/" if _FURTHER.fullmatch(name) else name[: name.rfind("/") + 1]


def _shard(entry: Entry) -> Checkpoint:
    if entry.open().size < 16:
        raise Unfinished(f"{entry}: truncated: it is all but empty; copy it again, or leave it out")
    shard = formats.read(entry)
    if shard.format not in ("safetensors", "torch"):
        raise ValueError(f"{entry.name} is neither a safetensors nor a PyTorch file")
    return shard


def layout(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Layout:
    native = checkpoint.native or _shard_anew(checkpoint, options.get("shard_size", _SHARD_SIZE))
    laid: list[Laid] = []
    weight_map: dict[str, str] = {}
    total = 0
    for name, shard in native.shards.items():
        stage = _stage(name)
        items = {key: checkpoint.items[stage + key] for key in shard.items if stage + key in checkpoint.items}
        (file,) = formats.layout(shard.format, replace(shard, items=items, has_optimizer=checkpoint.has_optimizer), {})
        assert isinstance(file, Laid)
        laid.append(file._replace(name=name))
        if not stage:
            weight_map |= dict.fromkeys(items, name)
            tensors = [item.tensor for item in items.values()]
            total += sum(tensor.nbytes for tensor in (set(tensors) if shard.format == "torch" else tensors))
    files: dict[str, Tensor] = with_dtype(checkpoint.files, options.get("dtype"))
    if native.index_name:
        index = {"metadata": {**native.metadata, "total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
        files[native.index_name] = as_file(index)
    return [*laid, *(Laid(name, [content]) for name, content in files.items())]


def _shard_anew(checkpoint: Checkpoint, limit: int) -> _Native:
    """Fill safetensors shards in order. PEFT loads only an adapter that is in one file."""
    adapter, config = is_adapter(checkpoint), parsed(checkpoint.files, "config.json")
    stem = "adapter_model" if adapter else "diffusion_pytorch_model" if "_diffusers_version" in config else "model"
    folders = set(map(_stage, checkpoint.files))
    stages: dict[str, dict[str, Item]] = {}
    groups: list[dict[str, Item]] = [{}]
    room = limit
    for key, item in checkpoint.items.items():
        if (stage := _stage(key)) and stage in folders:
            stages.setdefault(f"{stage}model", {})[key.removeprefix(stage)] = item
            continue
        if _FURTHER.fullmatch(f"{stage[:-1]}.safetensors") or _FURTHER.fullmatch(f"{stage[:-1]}.bin"):
            stages.setdefault(stage[:-1].removeprefix("pytorch_"), {})[key.removeprefix(stage)] = item
            continue
        if groups[-1] and item.tensor.nbytes > room and not adapter:
            groups.append({})
            room = limit
        groups[-1][key] = item
        room -= item.tensor.nbytes
    many = len(groups) > 1
    names = [f"{stem}-{number + 1:05}-of-{len(groups):05}" if many else stem for number in range(len(groups))]
    shards = {
        f"{name}.safetensors": Checkpoint(checkpoint.label, "safetensors", items)
        for name, items in (*zip(names, groups, strict=True), *stages.items())
    }
    return _Native(shards, f"{stem}.safetensors.index.json" if many else "", {})
