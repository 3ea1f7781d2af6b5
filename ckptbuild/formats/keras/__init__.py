"""Keras files, each of which holds one HDF5 tree.

- `.h5`: a group for each layer, which lists its datasets in the attribute `weight_names`. A whole model has those
  groups under `model_weights`, beside `optimizer_weights`, and its configuration in attributes of the root.
- `.weights.h5`: a group for each object, at the path of attributes that leads to it, with datasets `vars/<i>`.
- `.keras`: a zip archive of `metadata.json`, `config.json`, any assets, and such a tree as `model.weights.h5`.
- `.weights.json`: the index of such a tree in shards. It is written back as one `.weights.h5`.
"""

import json
from typing import Any, NamedTuple

from ckptbuild.errors import BadFile
from ckptbuild.formats import translating, zips
from ckptbuild.formats.keras import archive, ema, hdf5, roles, shards
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.layout import FileLayout, Layout


class _Native(NamedTuple):
    nodes: dict[str, hdf5.Hdf5Node]
    optimizers: list[str]  # the paths of their groups
    config: bytes


def recognise(entry: Entry, head: bytes) -> bool:
    in_archive = zips.first_name(head) in ("metadata.json", archive.CONFIG, archive.TREE)
    return in_archive or head.startswith(hdf5.SIGNATURE) or shards.is_index(head)


def read(entry: Entry) -> Checkpoint:
    if index := shards.index_of(entry):
        raise BadFile(entry, "one shard of sharded Keras weights, not the model", f"name their index, {index}")
    file = entry.open()
    if file.read(0, 2) == b"PK":
        unpacked, checked, config, files = archive.read(file)
        tree, suffix = hdf5.read(unpacked, checked), ".keras"
    else:
        tree = shards.read(entry) if file.read(0, 1) == b"{" else hdf5.read(file, file)
        config, files, suffix = b"", {}, ""
    if roles.has_layer_groups(tree):
        items, optimizers = roles.of_layer_groups(tree)
        suffix = suffix or ".h5"
    elif roles.has_objects(tree):
        items, optimizers = roles.of_objects(tree)
        suffix = suffix or ".weights.h5"
    else:
        raise BadFile(entry, "an HDF5 file, but not one that Keras wrote", "leave it out")
    iterations = roles.iterations(tree, optimizers)
    return Checkpoint(
        entry.label,
        "keras",
        items,
        native=_Native(tree.nodes, optimizers, config),
        structure=digests.of_value([suffix, hdf5.describe(tree.nodes), digests.of_bytes(config), list(files)]),
        values={} if iterations is None else {"iterations": iterations},
        files=files,
        suffix=suffix,
    )


def ema_copies(checkpoint: Checkpoint) -> dict[str, str]:
    """Those of a `.h5` file are known by their names."""
    nodes, _, config = checkpoint.native
    return {} if checkpoint.suffix == ".h5" else ema.copies(checkpoint, nodes, config)


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    nodes, optimizers, config = checkpoint.native
    tensors = {path: item.tensor for path, item in checkpoint.items.items()}
    if not checkpoint.has_optimizer:
        # What is left is an uncompiled model. Keras would otherwise make an optimizer, and then miss its variables.
        needed = {group for path in tensors for group in hdf5.lineage(path)}
        nodes = {p: node for p, node in nodes.items() if p in needed or not set(hdf5.lineage(p)) & set(optimizers)}
        nodes[""] = nodes[""].without("training_config")
        with translating(checkpoint.label):
            config = config and json.dumps(json.loads(config, object_hook=_uncompiled)).encode()
    parts = hdf5.parts(nodes, tensors)
    return [FileLayout("", archive.parts(checkpoint.files, config, parts) if config else parts)]


def _uncompiled(fields: dict[str, Any]) -> dict[str, Any]:
    if "class_name" in fields:
        fields.pop("compile_config", None)
    return fields
