"""torch.distributed.checkpoint: a folder with a `__<rank>_<n>.distcp` file or more from each rank, and `.metadata`.

The latter is a pickle, written last. It gives each tensor's flat key, its place in the nest, and the boxes that the
ranks held of it. Each box, and each value that is no tensor, is the output of `torch.save` at some offset in a file.
"""

import threading
from typing import Any

from ckptbuild import limits
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats import pickles, safetensors, translating, trees
from ckptbuild.storage.base import File, Window
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.dtypes import DTYPES, DType
from ckptbuild.tensors.sources import FileTensor, sources_of
from ckptbuild.tensors.tensor import Shape, Tensor, as_shape

_METADATA = ".metadata"
_VALUE_BYTES = 4096  # a saved number or word takes less; a data loader's state may take far more


def recognise(entry: Entry, head: bytes) -> bool:
    return any(name.endswith(".distcp") for name in entry.names()) or (
        entry.is_folder() and (entry / _METADATA).is_file()
    )


def read(entry: Entry) -> Checkpoint:
    metadata = _metadata(entry)
    blobs = _blobs(entry, metadata["storage_data"])
    described = metadata["state_dict_metadata"]
    paths = _paths({key: tuple((metadata.get("planner_data") or {}).get(key, [key])) for key in described})
    tree: dict[Any, Any] = {}
    for key, description in described.items():
        *parents, name = paths[key]
        level = tree
        for parent in parents:
            level = level.setdefault(parent, {})
        if description.path.endswith(".TensorStorageMetadata"):
            level[name] = trees.Leaf(_tensor(entry, key, description.state, blobs))
        else:  # perhaps a step or a score. An optimizer's settings are many, and are neither.
            level[name] = None if "param_groups" in parents else _value(blobs[key, None])
    items = trees.classify(tree).items
    return Checkpoint(entry.label, "torch_distributed", items, values=tree, suffix=".safetensors")


def _metadata(entry: Entry) -> Any:
    if not (entry / _METADATA).exists():
        if (entry / f"__0{_METADATA}").exists():
            raise BadFile(entry, "each rank saved on its own", "load it, and save it again with use_collectives=True")
        raise Unfinished(entry, f"it has no {_METADATA}, which is written last", "wait for that, or leave it out")
    try:
        return pickles.load((entry / _METADATA).read(), scale=limits.DISTRIBUTED).value.state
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
    boxes = sorted((_size(chunk.state["offsets"]), _size(chunk.state["sizes"])) for chunk in fields["chunks"])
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
