"""An Orbax checkpoint as plain, uncompressed Zarr. OCDBT's files have random names, so its bytes would not repeat."""

import json
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ckptbuild.formats import configs, npy
from ckptbuild.formats.huggingface import side_files
from ckptbuild.formats.orbax.arrays import STEP, TREE, Path, is_array, path_of
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.layout import FileLayout, Layout, LayoutItem, ShardedLayout
from ckptbuild.tensors.tensor import Tensor

CHUNK_BYTES = 256 << 20  # a host that restores part of an array reads whole chunks


class Tree(NamedTuple):
    place: str  # its folder with a slash, or '' where that is the checkpoint
    metadata: dict[str, Any]
    prefix: Path  # what the names of its items begin with

    def arrays(self) -> list[Path]:
        return [path_of(leaf) for leaf in self.metadata["tree_metadata"].values() if is_array(leaf)]


def lay_out(checkpoint: Checkpoint) -> Layout:
    result: list[LayoutItem] = []
    files = dict(checkpoint.files)
    for tree in checkpoint.native:
        items = {path: checkpoint.items.get(".".join((*tree.prefix, *path))) for path in tree.arrays()}
        tensors = {path: item.tensor for path, item in items.items() if item}
        if not tensors:  # an item that is only the optimizer
            files = _without_item(files, tree.place)
            continue
        # A node goes with its last array, and takes along the leaves that hold nothing, such as Optax's empty states.
        kept = _nodes(tensors)
        gone = _nodes(items) - kept
        leaves = {
            key: leaf for key, leaf in tree.metadata["tree_metadata"].items() if not gone & _nodes([path_of(leaf)])
        }
        metadata = {**tree.metadata, "tree_metadata": leaves, "use_ocdbt": False, "use_zarr3": False}
        result.append(FileLayout(tree.place + TREE, [json.dumps(metadata).encode()]))
        for path, tensor in tensors.items():
            result += _array(tree.place + ".".join(path), tensor)
    carried = (FileLayout(name, [file]) for name, file in files.items())
    return [*result, *carried, side_files.report(replace(checkpoint, files=files))]


def _nodes(paths: Iterable[Path]) -> set[Path]:
    return {path[: depth + 1] for path in paths for depth in range(len(path))}


def _without_item(files: dict[str, Tensor], place: str) -> dict[str, Tensor]:
    files = {name: file for name, file in files.items() if not name.startswith(place)}
    if isinstance(handlers := (step := configs.parsed(files, STEP)).get("item_handlers"), dict):
        handlers.pop(place.removesuffix("/"), None)
        files[STEP] = configs.as_file(step)
    return files


def _array(folder: str, tensor: Tensor) -> Layout:
    """Each chunk is whole rows, so the tensor is written in order. Zarr wants the last one padded."""
    dtype, length = tensor.dtype, (tensor.shape or (1,))[0]
    rows = max(1, math.ceil(length / max(1, math.ceil(tensor.nbytes / CHUNK_BYTES))))
    description = {
        "chunks": [rows, *(max(1, size) for size in tensor.shape[1:])][: len(tensor.shape)],
        "compressor": None,
        "dimension_separator": ".",
        "dtype": f"{'<' if dtype.size > 1 else '|'}{npy.CODES[dtype]}" if dtype in npy.CODES else dtype.name,
        "fill_value": None,
        "filters": None,
        "order": "C",
        "shape": tensor.shape,
        "zarr_format": 2,
    }
    header = FileLayout(f"{folder}/.zarray", [json.dumps(description).encode()])
    if not tensor.count:
        return [header]
    names = [f"{folder}/{index}{'.0' * (len(tensor.shape) - 1)}" for index in range(math.ceil(length / rows))]
    if len(names) == 1:
        return [header, FileLayout(names[0], [tensor])]
    size = tensor.nbytes // length * rows
    return [header, ShardedLayout(names, [tensor, bytes(size * len(names) - tensor.nbytes)], size)]
