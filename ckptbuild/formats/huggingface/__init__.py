"""Hugging Face folders: safetensors or PyTorch shards, perhaps an index of them, and the config and tokenizer.

A sentence-transformers model has further weights in the folders of its stages. They are named `2_Dense/linear.bias`.

A variant goes before the last suffix: `model.fp16.safetensors`, `model.safetensors.index.fp16.json`. A folder stands
for the weights with no variant, as it does for `from_pretrained`, or else for its only variant. An index that is named
outright stands for its folder, with the shards that it lists.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckptbuild import formats
from ckptbuild.errors import BadFile, Unfinished, listing
from ckptbuild.formats.configs import as_file, is_adapter, is_diffusers, parsed, with_dtype
from ckptbuild.formats.description import Flattening, Sharding, Weights
from ckptbuild.formats.huggingface import side_files
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Need
from ckptbuild.tensors.layout import FileLayout, Layout
from ckptbuild.tensors.names import by_name
from ckptbuild.tensors.tensor import Tensor

# In the order in which transformers looks for them.
_BASES = (
    *("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"),
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
)
_STEMS = "|".join(dict.fromkeys(base.partition(".")[0] for base in _BASES))
_WHOLE = re.compile(rf"(?P<stem>{_STEMS})(\.(?P<variant>[^/]+))?\.(?P<suffix>safetensors|bin)")
# Older releases of diffusers put the variant before `index`.
_INDEX = re.compile(r"(?P<stem>.+)\.(?P<suffix>safetensors|bin)(\.(?P<old>[^.]+))?\.index(\.(?P<variant>.+))?\.json")
_SHARD = re.compile(rf".+-\d+-of-\d+(\.[^.]+)?\.safetensors|({_STEMS})(\..+)?-\d+-of-\d+(\.[^.]+)?\.bin")
# A word or a precision. Any other number may be a step.
_VARIANT = re.compile(r"[a-z_-]*((fp|bf|float|int)\d+\w*)?", re.IGNORECASE)
_OTHER_FRAMEWORKS = re.compile(r"(tf|flax|rust|diffusion_flax)_model([.-].*)?\.(h5|msgpack|ot|index\.json)")
_FURTHER = re.compile(r"model_[1-9]\.safetensors|pytorch_model_[1-9]\.bin")  # Accelerate's models after the first
_SHARD_SIZE = 5 * 10**9


class _Native(NamedTuple):
    shards: dict[str, Checkpoint]
    index_name: str  # or '' where there is one file
    metadata: dict[str, Any]


class _WeightsFile(NamedTuple):
    """A file of weights or an index of them. These sort in the order of preference."""

    rank: int
    indexed: bool
    name: str
    variant: str


def is_shard(name: str) -> bool:
    """Whether a file of this name holds only a part of a model."""
    return _SHARD.fullmatch(name) is not None


def _weights(name: str) -> _WeightsFile | None:
    if is_shard(name) or not (found := _INDEX.fullmatch(name) or _WHOLE.fullmatch(name)):
        return None
    base, indexed = f"{found['stem']}.{found['suffix']}", found.re is _INDEX
    if base not in _BASES and not (indexed and found["suffix"] == "safetensors"):
        return None
    variant = found["variant"] or found.groupdict().get("old") or ""
    return _WeightsFile((*_BASES, base).index(base), indexed, name, variant)


def _offered(names: Sequence[str]) -> list[_WeightsFile]:
    """`model.best.safetensors` is a variant only beside a config, and not beside a `model.100.safetensors`."""
    found = sorted(filter(None, map(_weights, names)))
    doubtful = [weights for weights in found if weights.variant and not weights.indexed]
    if "config.json" in names and all(_VARIANT.fullmatch(weights.variant) for weights in doubtful):
        return found
    return [weights for weights in found if weights not in doubtful]


def _main(folder: Entry, names: Sequence[str]) -> _WeightsFile:
    offered = _offered(names)
    if not offered:
        for name in filter(is_shard, names):
            if name.startswith("shard-"):  # those of torch.distributed.checkpoint get no index, and say what to do
                formats.read(folder / name)
        raise Unfinished(folder, "it has shards but no index of them", "copy it again, or leave it out")
    offered = [weights for weights in offered if not weights.variant] or offered
    first = offered[0]
    if first.variant or first.rank == len(_BASES):
        rivals = [w.name for w in offered if w is first or w.variant != first.variant or w.rank == len(_BASES)]
        if len(rivals) > 1:
            raise BadFile(
                folder,
                f"it has several variants and no default, {listing(rivals)}",
                f"name one by its file, such as {folder / first.name}",
            )
    return first


def recognise(entry: Entry, head: bytes) -> bool:
    if head:
        return (weights := _weights(entry.name)) is not None and weights.indexed
    names = entry.names()
    return bool(_offered(names)) or any(map(is_shard, names))


def read(entry: Entry) -> Checkpoint:
    label, named = entry.label, _weights(entry.name) if entry.is_file() else None
    entry = entry.parent if named else entry
    names = entry.names()
    chosen = named or _main(entry, names)
    main = chosen.name
    index = (entry / main).json() if chosen.indexed else {}
    shards = {name: _shard(entry / name) for name in (_listed(index) if chosen.indexed else [main])}
    shards |= {name: _shard(entry / name) for name in names if _FURTHER.fullmatch(name) and name not in shards}
    weights = {key: item.tensor for shard in shards.values() for key, item in shard.items.items()}
    files, notices = side_files.side_files(entry, [n for n in names if n not in shards and is_beside(n)], weights)
    others = [w for w in filter(None, map(_weights, names)) if w.variant != chosen.variant and w.name not in shards]
    if others and not named:
        notices.append(f"{main} is the model, so these variants are left out: {listing(w.name for w in others)}")
    shards |= {name: _shard(entry / name) for name in _take_stages(entry, files)}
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
        raise BadFile(entry, "it holds only the placeholders of DeepSpeed ZeRO-3", "name its global_step folder")
    native = _Native(shards, main if index else "", dict(index.get("metadata", {})))
    structure = [native.index_name, native.metadata, [(name, s.structure, list(s.items)) for name, s in shards.items()]]
    more: dict[str, Any] = {"files": files, "notices": notices, "values": next(iter(shards.values())).values}
    return Checkpoint(label, "huggingface", items, native, digests.of_value(structure), **more)


def is_beside(name: str) -> bool:
    """Whether it is neither the model's weights in some form, nor the trainer's."""
    trainers = side_files.is_trainer_state(name) or side_files.is_resume_copy(name)
    return not (trainers or _weights(name) or is_shard(name) or _OTHER_FRAMEWORKS.fullmatch(name))


def _take_stages(folder: Entry, files: dict[str, Tensor]) -> list[str]:
    """Remove the stages' weights from the side files, and give those that are loaded."""
    stages: dict[str, list[str]] = {}
    for name in list(files):
        stage, _, inner = name.rpartition("/")
        if stage and (_weights(inner) or is_shard(inner)):
            stages.setdefault(stage, ["config.json"]).append(inner)
            del files[name]
    mains = {stage: _main(folder / stage, names) for stage, names in stages.items()}
    if sharded := [stage for stage, main in mains.items() if main.indexed]:
        raise BadFile(folder / sharded[0], "this stage is in shards", "save it again with a larger max_shard_size")
    return [f"{stage}/{main.name}" for stage, main in mains.items()]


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
        raise Unfinished(entry, "truncated: it is all but empty", "copy it again, or leave it out")
    shard = formats.read(entry)
    if shard.format not in ("safetensors", "torch"):
        raise ValueError(f"{entry.name} is neither a safetensors nor a PyTorch file")
    return shard


def rest(checkpoint: Checkpoint, entry: Entry, need: Need) -> Checkpoint:
    from ckptbuild.formats import resuming

    return resuming.rest(checkpoint, entry.parent if entry.is_file() else entry, need, required=True)


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    native = checkpoint.native or _shard_anew(checkpoint, options.view(Sharding).shard_size or _SHARD_SIZE)
    laid: list[FileLayout] = []
    weight_map: dict[str, str] = {}
    total = 0
    for name, shard in native.shards.items():
        stage = _stage(name)
        items = {key: checkpoint.items[stage + key] for key in shard.items if stage + key in checkpoint.items}
        (file,) = formats.layout(shard.format, replace(shard, items=items, has_optimizer=checkpoint.has_optimizer))
        assert isinstance(file, FileLayout)
        laid.append(file._replace(name=name))
        if not stage:
            weight_map |= dict.fromkeys(items, name)
            tensors = [item.tensor for item in items.values()]
            total += sum(tensor.nbytes for tensor in (set(tensors) if shard.format == "torch" else tensors))
    files: dict[str, Tensor] = with_dtype(checkpoint.files, options.view(Weights).dtype)
    if native.index_name:
        index = {"metadata": {**native.metadata, "total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
        files[native.index_name] = as_file(index)
    return [*laid, *(FileLayout(name, [content]) for name, content in files.items()), side_files.report(checkpoint)]


def export(checkpoint: Checkpoint, items: Mapping[str, Item], options: Flattening) -> Layout | None:
    if checkpoint.format != "huggingface":
        return None
    named = by_name(checkpoint.label, items.items())
    bare = Checkpoint(checkpoint.label, "", named, files=checkpoint.files, notices=checkpoint.notices)
    return formats.layout("huggingface", bare, options)


def also_read(checkpoint: Checkpoint, chosen: Collection[str]) -> list[str]:
    return []


def _shard_anew(checkpoint: Checkpoint, limit: int) -> _Native:
    """Fill safetensors shards in order. PEFT loads only an adapter that is in one file."""
    adapter, config = is_adapter(checkpoint), parsed(checkpoint.files, "config.json")
    stem = "adapter_model" if adapter else "diffusion_pytorch_model" if is_diffusers(config) else "model"
    folders = {_stage(name) for name in checkpoint.files if side_files.STAGE.match(name)}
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
