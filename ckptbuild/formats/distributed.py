"""torch.distributed.checkpoint: a folder with a `__<rank>_<n>.distcp` file or more from each rank, and `.metadata`.

The latter is a pickle, written last. It gives each tensor's flat key, its place in the nest, and the boxes that the
ranks held of it. Each box, and each value that is no tensor, is the output of `torch.save` at some offset in a file.

An average keeps the newest input's files, boxes and values, so each rank still loads only its own share.
"""

import copy
import posixpath
import re
import threading
from dataclasses import replace
from typing import Any, NamedTuple

from ckptbuild import limits
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats import flat, pickles, safetensors, translating, trees
from ckptbuild.formats.huggingface import side_files
from ckptbuild.options import Options
from ckptbuild.storage.base import File, Window
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Need, Role
from ckptbuild.tensors.dtypes import DTYPES, DType
from ckptbuild.tensors.layout import FileLayout, Layout, Part, size_of
from ckptbuild.tensors.sources import FileTensor, Stored, sources_of
from ckptbuild.tensors.tensor import Shape, Tensor, as_shape

_METADATA = ".metadata"
_VALUE_BYTES = 4096  # a saved number or word takes less; a data loader's state may take far more
_SAVED = re.compile(r"optim(izer)?[._/]")  # an optimizer that is saved beside the checkpoint
_MEGATRON_FILES = ("common.pt", "metadata.json")
_MEGATRON_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.(state|distributed|param_groups)\b")  # in a flat key


class _Native(NamedTuple):
    metadata: Any  # the inert `Metadata` object
    protocol: int
    items: dict[str, str]  # for each tensor's flat key, that of its item
    values: dict[str, Tensor]  # the bytes of each value that is no tensor
    optimizer: set[str]  # the flat keys that go when the optimizer is dropped


def recognise(entry: Entry, head: bytes) -> bool:
    return any(name.endswith(".distcp") for name in entry.names()) or (
        entry.is_folder() and (entry / _METADATA).is_file()
    )


def read(entry: Entry) -> Checkpoint:
    root, protocol = _metadata(entry)
    metadata = root.state
    blobs = _blobs(entry, metadata["storage_data"])
    described = metadata["state_dict_metadata"]
    paths = _paths({key: tuple((metadata.get("planner_data") or {}).get(key, [key])) for key in described})
    tree: dict[Any, Any] = {}
    native = _Native(root, protocol, {}, {}, set())
    slots: dict[str, Item] = {}
    lineages: dict[str, list[int]] = {}
    for key, description in described.items():
        *parents, name = paths[key]
        levels = [tree]
        for parent in parents:
            levels.append(levels[-1].setdefault(parent, {}))
        if name in levels[-1]:
            raise ValueError(f"'{key}' has the place of another key")
        lineages[key] = [id(level) for level in levels]
        if is_slot := not parents and bool(_MEGATRON_OPTIMIZER.match(key)):
            native.optimizer.add(key)
        if not description.path.endswith(".TensorStorageMetadata"):
            # Perhaps a step or a score. An optimizer's settings are many, and are neither.
            levels[-1][name] = None if is_slot or "param_groups" in parents else _value(blobs[key, None])
            native.values[key] = Stored.whole(blobs[key, None])
        elif is_slot:
            slots[key] = Item(_tensor(entry, key, description.state, blobs), Role.OPTIMIZER, key)
        else:
            levels[-1][name] = trees.Leaf(_tensor(entry, key, description.state, blobs), key)
    items, leaves, optimizers = trees.classify(tree)
    inside = set(map(id, optimizers))
    native.optimizer.update(key for key, lineage in lineages.items() if not inside.isdisjoint(lineage))
    native.items.update({leaf.origin: own for own, leaf in leaves.items()} | {key: key for key in slots})
    return Checkpoint(entry.label, "torch_distributed", items | slots, native, values=tree)


def rest(checkpoint: Checkpoint, entry: Entry, need: Need) -> Checkpoint:
    from ckptbuild.formats import resuming

    of_trainer = side_files.is_resume_copy(entry.name)
    result = resuming.rest(checkpoint, entry, need if of_trainer else need._replace(optimizer=""))
    if not need.whole:
        return result
    native: _Native = checkpoint.native
    own = {_METADATA, *(p.state["relative_path"].split("/")[0] for p in native.metadata.state["storage_data"].values())}
    names = [name for name in entry.names() if name not in own and not name.endswith(".distcp")]
    weights = {item.name: item.tensor for item in checkpoint.weights().values()}
    files, notices = side_files.side_files(entry, [name for name in names if name not in _MEGATRON_FILES], weights)
    files |= {name: Stored.whole((entry / name).open()) for name in names if name in _MEGATRON_FILES}
    used = flat.carried({**native.values, _METADATA: Stored.whole((entry / _METADATA).open())})
    return replace(result, items={**result.items, **used}, files=files, notices=notices)


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    with translating(checkpoint.label):
        files = _files(checkpoint)
    carried = {n: file for n, file in checkpoint.files.items() if checkpoint.has_optimizer or not _SAVED.match(n)}
    files |= {name: [file] for name, file in carried.items()}
    finding = side_files.report(replace(checkpoint, files=carried))
    return [*(FileLayout(name, parts) for name, parts in files.items()), finding]


def _files(checkpoint: Checkpoint) -> dict[str, list[Part]]:
    from ckptbuild.formats.pytorch.writer import one_tensor
    from ckptbuild.tensors.cuts import Cuts

    native: _Native = checkpoint.native
    old = native.metadata.state
    dropped = set() if checkpoint.has_optimizer else native.optimizer
    tensors = {key: checkpoint.items[own].tensor for key, own in native.items.items() if own in checkpoint.items}
    described = {
        key: _retyped(description, tensors[key].dtype) if key in tensors else description
        for key, description in old["state_dict_metadata"].items()
        if key in tensors or (key in native.values and key not in dropped)
    }
    boxes = {key: dict(_boxes(described[key].state)) for key in tensors}
    files: dict[str, list[Part]] = {place.state["relative_path"]: [] for place in old["storage_data"].values()}
    ends, places, cuts = dict.fromkeys(files, 0), {}, Cuts()
    for index, place in old["storage_data"].items():
        key, name = index.state["fqn"], place.state["relative_path"]
        if key in tensors:
            corner = _size(index.state["offset"])
            parts = one_tensor(cuts.of(tensors[key], corner, boxes[key][corner]))
        elif key in described:
            parts = [native.values[key]]
        else:
            continue
        places[index] = _with(place, offset=ends[name], length=(length := sum(map(size_of, parts))))
        files[name] += parts
        ends[name] += length
    paths = old.get("planner_data") and {key: path for key, path in old["planner_data"].items() if key in described}
    root = _with(native.metadata, state_dict_metadata=described, storage_data=places, planner_data=paths)
    return files | {_METADATA: [pickles.dump(root, native.protocol)]}


def _with(call: Any, **fields: object) -> Any:
    """A copy of a pickled dataclass, with other values in some fields."""
    changed = copy.copy(call)
    changed.state = {**call.state, **fields}
    return changed


def _retyped(description: Any, dtype: DType) -> Any:
    properties, kind = copy.copy(description.state["properties"]), pickles.Global("torch", dtype.name)
    state = properties.state
    properties.state = {**state, "dtype": kind} if isinstance(state, dict) else (kind, *state[1:])
    return _with(description, properties=properties)


def _boxes(fields: dict[str, Any]) -> list[tuple[Shape, Shape]]:
    """The corner and the shape of each. An empty one may share its corner with a full one, which then comes later."""
    return sorted((_size(chunk.state["offsets"]), _size(chunk.state["sizes"])) for chunk in fields["chunks"])


def _metadata(entry: Entry) -> tuple[Any, int]:
    if not (entry / _METADATA).exists():
        if (entry / f"__0{_METADATA}").exists():
            raise BadFile(entry, "each rank saved on its own", "load it, and save it again with use_collectives=True")
        raise Unfinished(entry, f"it has no {_METADATA}, which is written last", "wait for that, or leave it out")
    try:
        loaded = pickles.load((entry / _METADATA).read(), scale=limits.DISTRIBUTED)
        return loaded.value, loaded.protocol
    except EOFError as error:
        raise Unfinished(entry / _METADATA, f"truncated: {error}", "copy it again, or leave it out") from error


def _size(size: Any) -> Shape:
    """A `torch.Size`."""
    return as_shape(size.args[0] if type(size) is pickles.Call else size)


def _blobs(entry: Entry, places: dict[Any, Any]) -> dict[tuple[str, Shape | None], File]:
    """What each call of `torch.save` wrote, by the key and the corner of the box."""
    files = {name: (entry / name).open() for name in sorted({p.state["relative_path"] for p in places.values()})}
    blobs: dict[tuple[str, Shape | None], File] = {}
    sampled = False  # one tensor shows the form of all
    for name in files:
        if name == _METADATA or posixpath.normpath(name) != name:
            raise ValueError(f"it keeps tensors in '{name}'")
    for index, place in ((index.state, place.state) for index, place in places.items()):
        if place.get("transform_descriptors"):
            raise BadFile(entry, "an extension has compressed or encrypted it", "load it, and save it without that")
        corner = None if index.get("offset") is None else _size(index["offset"])
        file = files[place["relative_path"]]
        if corner is not None and not sampled:
            sampled = True
            if safetensors.recognise(entry, file.read(place["offset"], min(16, file.size - place["offset"]))):
                raise BadFile(
                    entry,
                    "a torch.distributed.checkpoint in its safetensors form, which ckptbuild does not read",
                    "save it with FileSystemWriter's default serialization_format",
                )
        blobs[index["fqn"], corner] = Window(file, place["offset"], place["length"])
    return blobs


def _paths(paths: dict[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
    """Give an optimizer its two parts back, where `flatten_optimizer_state_dict` has made them prefixes."""
    flattened = {path[:-1] for path in paths.values() if str(path[-1]).startswith("param_groups.")}
    return {
        key: (*path[:-1], *path[-1].split(".", 1)) if path[:-1] in flattened else path for key, path in paths.items()
    }


def _value(blob: File) -> int | float | str | None:
    from ckptbuild.formats.pytorch.storages import open_container

    value = open_container(blob).pickle.value if blob.size <= _VALUE_BYTES else None
    return value if type(value) in (int, float, str) else None


def _tensor(entry: Entry, key: str, fields: dict[str, Any], blobs: dict[tuple[str, Shape | None], File]) -> Tensor:
    from ckptbuild.tensors.pieces import Assembled, Piece

    properties = fields["properties"].state
    kind = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
    if kind not in DTYPES:
        raise BadFile(entry, f"'{key}' has the type {kind}, which ckptbuild does not read", "")
    dtype, shape = DTYPES[kind], _size(fields["size"])
    boxes = _boxes(fields)
    pieces = [Piece(corner, _Chunk(dtype, sizes, blobs[key, corner], key)) for corner, sizes in boxes if all(sizes)]
    whole = Assembled(dtype, shape, pieces)
    return pieces[0].tensor if len(pieces) == 1 else whole


class _Chunk(FileTensor):
    """Parses its archive when first read, so that opening a checkpoint costs nothing for the chunks left alone."""

    __slots__ = ("lock", "saved")

    def __init__(self, dtype: DType, shape: Shape, file: File, name: str) -> None:
        super().__init__(dtype, shape, file, name)
        if self.nbytes > file.size:
            raise ValueError(f"a chunk of '{name}' claims to hold more than its stored bytes can")
        self.lock = threading.Lock()
        self.saved: Tensor | None = None

    def expect(self) -> None:
        self.file.expect(0, self.file.size)

    def fetch(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        with self.lock:
            saved = self.saved = self.saved or self._open(scratch)
        return saved.fetch(start, stop, scratch) if isinstance(saved, FileTensor) else saved.read(start, stop, scratch)

    def _open(self, scratch: Scratch) -> Tensor:
        from ckptbuild.formats.pytorch.reader import load

        with translating(f"{self.file.label}: a chunk of '{self.name}'"):
            if self.file.read(0, 2) != b"PK":
                raise ValueError("it is not as torch.save writes one")
            (saved,) = (item.tensor for item in load(self.file).items.values())
            if (saved.dtype, saved.shape) != (self.dtype, self.shape):
                raise ValueError(f"it is not as {_METADATA} describes it")
        if isinstance(saved, FileTensor):  # its checksum becomes ours, so that each block is hashed only once
            self.crc, self.stored = saved.crc, saved.stored
        else:  # a view may skip part of the storage that the checksum covers
            for source in sources_of([saved]):
                for _ in source.blocks(scratch):
                    pass
        return saved
