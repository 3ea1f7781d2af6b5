"""A folder whose files and folders are the components of one checkpoint: a diffusers pipeline, `unet` and `unet_ema`.

Each component is read and written by its own format. Its state dict is named after its path, without the suffix:
`unet`, `generator`, `actor/model`. Its tensors that are in no state dict are named as in `generator:rng_state`.

A run looks just the same, so only a pipeline is recognised. The caller says when any other folder is one checkpoint.
"""

import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptbuild import formats, limits, progress
from ckptbuild.errors import BadFile, Unfinished, listing
from ckptbuild.formats import configs, flat, huggingface, resuming
from ckptbuild.formats.description import Component, Flattening, Weights
from ckptbuild.formats.huggingface import side_files
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors import names
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Need, Role
from ckptbuild.tensors.layout import FileLayout, Layout, LayoutItem, ShardedLayout, moved
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Tensor

_PIPELINE = "model_index.json"
_SUFFIXES = (
    ".ckpt",
    *(suffix for one in formats.FORMATS if not one.converter for suffix in (*one.suffixes, *one.own_suffixes)),
)
_DEPTH = 4


def recognise(entry: Entry, head: bytes) -> bool:
    if not (entry.is_folder() and (entry / _PIPELINE).is_file()):
        return False
    return not huggingface.recognise(entry, head) or bool(_listed(entry))


def _listed(folder: Entry) -> list[str]:
    """The folders that a pipeline's index names."""
    index = (folder / _PIPELINE).json() if _PIPELINE in folder.names() else {}
    return [name for name in folder.names() if isinstance(index, dict) and isinstance(index.get(name), list)]


def read(entry: Entry) -> Checkpoint:
    tree = _FolderContents()
    tree.gather(entry, "")
    if not any(checkpoint.weights() for checkpoint, _ in tree.found.values()):
        raise BadFile(entry, "this folder holds no checkpoint", "check the path")
    components = [
        Component(place, name, *tree.found[place]) for place, name in zip(tree.found, _names(tree.found), strict=True)
    ]
    items: dict[str, Item] = {}
    files, notices = dict(tree.files), list(tree.notices)
    for component in components:
        items |= _items(component)
        files |= {component.key(name): file for name, file in component.checkpoint.files.items()}
        notices += (f"{component.place}: {text}" for text in component.checkpoint.notices)
    structure = digests.of_value([(c.place, c.checkpoint.format, c.checkpoint.structure) for c in components])
    values = _merged({c.name: c.checkpoint.values for c in components} | tree.values)
    whole = Checkpoint(entry.label, "parts", items, components, structure, values, files, notices=notices)
    return replace(whole, omits_optimizer=any(component.checkpoint.omits_optimizer for component in components))


class _FolderContents:
    """Sorts a folder's contents into components and side files."""

    def __init__(self) -> None:
        self.found: dict[str, tuple[Checkpoint, bool]] = {}  # by place, with whether it is a folder
        self.files: dict[str, Tensor] = {}
        self.notices: list[str] = []
        self.values: dict[str, Mapping[Any, Any]] = {}  # of the files that hold only numbers

    def gather(self, folder: Entry, prefix: str) -> None:
        every = [name for name in folder.names() if not side_files.is_clutter(name) or _is_model(folder / name)]
        every = [name for name in every if not formats.is_listed_shard(folder / name)]
        candidates = _listed(folder) or every
        kinds = {name: _kind(folder / name) for name in candidates}
        # As in a Hugging Face folder, the state of that trainer stays behind.
        has_model = "huggingface" in kinds.values()
        if has_model or _PIPELINE in every or "trainer_state.json" in every or "random_states_0.pkl" in every:
            every = [
                n for n in every if not (side_files.is_trainer_state(n) or (has_model and side_files.is_resume_copy(n)))
            ]
        rest, prefixes = [], []
        for name in every:
            child, kind = folder / name, kinds.get(name)
            if kind and kind != "parts":
                place = self.add(child, prefix + name).removeprefix(prefix)
                prefixes += [f"{place}."] * (place != name)
            elif name in kinds and _holds_checkpoint(child, _DEPTH - prefix.count("/")):
                self.gather(child, f"{prefix}{name}/")
            else:
                if name in kinds:
                    _check_begun(child, in_pipeline=_PIPELINE in every)
                rest.append(name)
        rest = [name for name in rest if not name.startswith(tuple(prefixes))]
        weights = {i.name: i.tensor for checkpoint, _ in self.found.values() for i in checkpoint.weights().values()}
        files, notices = side_files.side_files(folder, rest, weights, prefix)
        self.files |= files
        self.notices += notices

    def add(self, entry: Entry, place: str) -> str:
        checkpoint = formats.read(entry)
        if entry.is_file() and not checkpoint.suffix:  # one of several files that share a prefix
            place = posixpath.splitext(place)[0] if place.endswith(".index") else place
        elif entry.is_file() and not _has_weights(checkpoint, entry.name):
            if any(item.role is Role.OPTIMIZER for item in checkpoint.items.values()):
                other = {key: item._replace(role=Role.OTHER) for key, item in checkpoint.weights().items()}
                checkpoint = checkpoint.with_items({**checkpoint.items, **other})
            else:
                self.files[place], self.values[place] = Stored.whole(entry.open()), checkpoint.values
                if any(item.tensor.dtype.floating for item in checkpoint.items.values()):
                    self.notices.append(f"{place} holds no weights, so it is carried along unchanged")
                return place
        if entry.is_file() and place.endswith(".json"):  # an index, whose shards are written as one file
            place = place.removesuffix(".json") + posixpath.splitext(checkpoint.suffix)[1]
        self.found[place] = checkpoint, entry.is_folder()
        limits.check(sum(len(found.items) for found, _ in self.found.values()), limits.TENSORS, "tensors")
        return place


def _kind(entry: Entry) -> str:
    """transformers and diffusers put `flax_model` in the name of a model's Flax copy."""
    converted = side_files.CONVERTED.fullmatch(entry.name)
    if converted and ("flax_model" in entry.name or not entry.name.endswith(_SUFFIXES)):
        return ""
    return formats.checkpoint_format(entry) if entry.exists() else ""


def _is_model(entry: Entry) -> bool:
    """For a folder that is only named like a log."""
    return entry.name.isidentifier() and entry.afresh().is_folder() and bool(_kind(entry.afresh()))


def _holds_checkpoint(folder: Entry, depth: int) -> bool:
    children = (folder / name for name in folder.names()[: limits.SIDE_FILES] if not side_files.is_clutter(name))
    return depth > 0 and any(_kind(child) or _holds_checkpoint(child, depth - 1) for child in children)


def _check_begun(entry: Entry, *, in_pipeline: bool) -> None:
    """Refuse a component that is too short to be recognised, or has only its config so far."""
    if entry.is_file() and entry.name.endswith(_SUFFIXES):
        head = entry.head(128)
        if entry.name.endswith(".safetensors") or (len(head) < 128 and b"PK\3\4".startswith(head[:4])):
            raise Unfinished(entry, "truncated: it is all but empty", "copy it again, or leave it out")
    inside = [name for name in entry.names() if not side_files.is_clutter(name)]
    if converted := [name for name in inside if in_pipeline and side_files.CONVERTED.fullmatch(name)]:
        raise BadFile(entry, f"its weights are only in {converted[0]}", "use the pipeline that it was converted from")
    if "config.json" in inside and set(inside) <= {"config.json", "generation_config.json"}:
        config = (entry / "config.json").json()
        if isinstance(config, dict) and (configs.is_diffusers(config) or "architectures" in config):
            raise Unfinished(entry, "it has a config but no weights", "copy it again, or leave it out")


def _has_weights(checkpoint: Checkpoint, name: str) -> bool:
    """Unlike a file of counters, scores or RNG state."""
    tensors = (item.tensor for item in checkpoint.weights().values())
    return not side_files.is_trainer_state(name) and any(
        len(t.shape) > (t.dtype.kind in ("int", "bool")) for t in tensors
    )


def _names(found: Mapping[str, tuple[Checkpoint, bool]]) -> list[str]:
    """A name has no dots, since `model` as a key would take `model.ema` too. It keeps its suffix only to be unique."""
    short = [
        (place if folder else posixpath.splitext(place)[0]).replace(".", "_") for place, (_, folder) in found.items()
    ]
    counts = Counter(short)
    result = [name if counts[name] == 1 else place.replace(".", "_") for name, place in zip(short, found, strict=True)]
    if len(set(result)) < len(result):
        raise ValueError(f"the names of its parts are too alike to tell apart: {listing(found)}")
    return result


def _items(component: Component) -> dict[str, Item]:
    single = len(names.groups(component.checkpoint)) == 1
    items = {}
    for key, item in component.checkpoint.items.items():
        if item.role is Role.WEIGHT and not item.loose:
            item = item._replace(
                group=f"{component.name}.{item.group}" if item.group and not single else component.name
            )
        else:
            item = item._replace(name=f"{component.name}:{names.full_name(item)}", group="")
        items[component.key(key)] = item
    return items


def _merged(values: Mapping[str, Mapping[Any, Any]]) -> dict[Any, Any]:
    """A value on which the components disagree is none of the whole's, so it goes under each one's name."""
    claims: dict[Any, dict[str, Any]] = {}
    for name, own in values.items():
        for key, value in own.items():
            claims.setdefault(key, {})[name] = value
    merged, apart = {}, dict[str, dict[Any, Any]]()
    for key, claim in claims.items():
        first, *others = claim.values()
        if all(_plain(other) == _plain(first) is not None for other in others):
            merged[key] = first
        else:
            for name, value in claim.items():
                apart.setdefault(name, {})[key] = value
    return apart | merged


def _plain(value: Any) -> str | None:
    value = value.number() if hasattr(value, "number") else value
    return str(value) if isinstance(value, int | float | str) else None


def rest(checkpoint: Checkpoint, entry: Entry, need: Need) -> Checkpoint:
    kinds = (formats.named(component.checkpoint.format) for component in formats.components(checkpoint))
    result = resuming.rest(checkpoint, entry, need, required=all(k.weights_only or k.holds_files for k in kinds))
    for component in formats.components(checkpoint):
        if component.checkpoint.rest:
            own = component.checkpoint.rest(need._replace(optimizer=""))
            items = flat.carried({component.place + key: item.tensor for key, item in own.items.items()})
            files = {component.key(name): file for name, file in own.files.items()}
            result = replace(result, items={**result.items, **items}, files={**result.files, **files})
            result = replace(result, notices=[*result.notices, *(f"{component.place}: {n}" for n in own.notices)])
    return result


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    result: list[LayoutItem] = []
    for component in checkpoint.native:
        own = component.checkpoint
        items = {
            key: item._replace(tensor=checkpoint.items[component.key(key)].tensor)
            for key, item in own.items.items()
            if component.key(key) in checkpoint.items
        }
        if not own.weights() and not checkpoint.has_optimizer:
            continue
        if own.weights() and all(checkpoint.items[component.key(k)].role is Role.OTHER for k in own.weights()):
            progress.notice(f"'key' does not name {component.place}, so it is taken from the newest")
        own = replace(own, items=items, files=_files_of(checkpoint, component), notices=())
        own = replace(own, has_optimizer=checkpoint.has_optimizer)
        cast = any(item.tensor.dtype.name == options.view(Weights).dtype for item in own.weights().values())
        settings = options if cast else options.replaced(dtype=None)
        if formats.named(own.format).averaged_as:
            result += _as_file(component, {key: checkpoint.items[component.key(key)] for key in own.weights()})
        elif component.is_folder or own.suffix:
            result += moved(formats.layout(own.format, own, settings), component.place)
        else:
            folder, prefix = posixpath.split(component.place)
            result += moved(formats.layout(own.format, own, settings.replaced(prefix=prefix)), folder)
    return _with_side_files(checkpoint, result)


def is_tree(checkpoint: Checkpoint) -> bool:
    models = sum(bool(component.checkpoint.weights()) for component in formats.components(checkpoint))
    return models > (0 if _PIPELINE in checkpoint.files else 1)


def export(checkpoint: Checkpoint, items: Mapping[str, Item], options: Flattening) -> Layout:
    """A folder of safetensors files: the same tree, or the model folder of the one component that is chosen."""
    chosen = {
        index: own
        for index, component in enumerate(checkpoint.native)
        if (own := {key: items[key] for key in map(component.key, component.checkpoint.items) if key in items})
    }
    if len(chosen) == 1 and (options.key or not is_tree(checkpoint)):
        component = checkpoint.native[min(chosen)]
        shared = {} if _PIPELINE in checkpoint.files else _side_files(checkpoint)
        files = {name: file for name, file in shared.items() if not name.endswith(_SUFFIXES)}
        files |= _files_of(checkpoint, component) if component.checkpoint.format == "huggingface" else {}
        bare = Checkpoint(checkpoint.label, "", names.by_name(checkpoint.label, items.items()), files=files)
        return formats.layout("huggingface", replace(bare, notices=checkpoint.notices), options)
    result: list[LayoutItem] = []
    files = _side_files(checkpoint)
    for index, own in chosen.items():
        component = checkpoint.native[index]
        if component.checkpoint.format == "huggingface":
            bare = Checkpoint(checkpoint.label, "", _unprefixed(component, own), files=_files_of(checkpoint, component))
            result += moved(formats.layout("huggingface", bare, options), component.place)
            files |= {component.key(name): file for name, file in bare.files.items()}
        else:
            result += _as_file(component, own, named=True)
    return _with_side_files(replace(checkpoint, files=files), result)


def _unprefixed(component: Component, items: Mapping[str, Item]) -> dict[str, Item]:
    """Items that go by their full names, under those that they have in the component."""
    own = ((key, item._replace(name=item.name.removeprefix(f"{component.name}."))) for key, item in items.items())
    return names.by_name(component.checkpoint.label, own)


def _as_file(component: Component, items: Mapping[str, Item], *, named: bool = False) -> Layout:
    """Its weights as one safetensors file, in place of a file or folder of another format."""
    if not named:
        items = {key: item._replace(name=names.full_name(item)) for key, item in items.items()}
    bare = Checkpoint(component.checkpoint.label, "", _unprefixed(component, items))
    return moved(formats.layout("safetensors", bare), f"{component.name}.safetensors") if items else []


def _files_of(checkpoint: Checkpoint, component: Component) -> dict[str, Tensor]:
    return {name: checkpoint.files[component.key(name)] for name in component.checkpoint.files}


def _side_files(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Those that belong to no component."""
    inner = {c.key(name) for c in checkpoint.native for name in c.checkpoint.files}
    return {name: file for name, file in checkpoint.files.items() if name not in inner}


def _with_side_files(checkpoint: Checkpoint, written: Layout) -> Layout:
    """Where a writer makes a file of its own, such as TensorFlow's `checkpoint`, that one stands."""
    files = {file.names[0] if isinstance(file, ShardedLayout) else file.name: file for file in written}
    carried = {name: file for name, file in _side_files(checkpoint).items() if name not in files}
    inner = {name: file for name, file in checkpoint.files.items() if name in files}
    finding = side_files.report(replace(checkpoint, files=carried | inner))
    return [*files.values(), *(FileLayout(name, [file]) for name, file in carried.items()), finding]
