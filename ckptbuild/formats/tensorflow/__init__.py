"""TensorFlow checkpoints, read and written without TensorFlow.

A checkpoint is a prefix that its files share (`bundle`), or one old file (`v1`). TF1 restores by name, and may have
its graph beside it (`meta`). TF2 restores through an object graph that is stored among the tensors (`objects`).
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from ckptbuild import limits
from ckptbuild.errors import Error
from ckptbuild.formats import flat
from ckptbuild.formats.description import Flattening
from ckptbuild.formats.registry import BundleOptions
from ckptbuild.formats.tensorflow import bundle, objects, opaque, roles, table, v1, wire
from ckptbuild.options import Options
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.layout import FileLayout, Layout
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Tensor

_META = ".meta"
_COUNTS = ("/iter", "/iterations", "/_iterations")
_SHARDS = range(1, 17)  # the counts that are tried where nothing states one, since the folder is never listed
_V1_SHARD = re.compile(r"-(\d{5})-of-(\d{5})$")
_V1_HEAD = re.compile(rb"\0\0([\x80-\xff]{0,4}[\0-\x7f]\n){3}")  # the key '', then three messages, one in another
_PART = re.compile(r"\.(data-\d{5}-of-\d{5}|meta|tempstate\d+)$")


class Native(NamedTuple):
    graph: objects.Graph | None  # None where the names are all there is
    dtypes: Mapping[str, DType]  # of every key, as it was read


def recognise(entry: Entry, head: bytes) -> bool:
    if not entry.exists():
        return _is_bundle(entry) or _first_v1_shard(entry) is not None
    if not entry.is_file() or _PART.search(entry.name):
        return False
    if entry.name.endswith(".index"):
        return _is_bundle(_without(entry, ".index"))
    if (shard := _V1_SHARD.search(entry.name)) and int(shard[1]):
        return False  # the first stands for them all
    return bool(_V1_HEAD.match(head)) or table.is_table(entry.open())


def _without(entry: Entry, suffix: str) -> Entry:
    return Entry(entry.path.removesuffix(suffix), entry.label.removesuffix(suffix), entry.seen)


def _is_bundle(prefix: Entry) -> bool:
    """Either half will do, so that `read` can name the half that is missing or cut short."""
    if (index := prefix.plus(".index")).is_file() and table.is_table(index.open()):
        return True
    return any(prefix.plus(bundle.shard_suffix(0, count)).is_file() for count in _SHARDS)


def _first_v1_shard(prefix: Entry) -> Entry | None:
    return next((shard for count in _SHARDS if (shard := prefix.plus(f"-00000-of-{count:05}")).is_file()), None)


def read(entry: Entry) -> Checkpoint:
    prefix, tensors = _open(entry)
    checkpoint = of_tensors(entry.label, tensors)
    if checkpoint.native.graph is None and (meta := prefix.plus(_META)).is_file():
        return replace(checkpoint, files={_META: Stored.whole(meta.open())})
    return checkpoint


def _open(entry: Entry) -> tuple[Entry, dict[str, Tensor]]:
    """The prefix, and the tensors by key."""
    if not entry.is_file() and not entry.plus(".index").exists():
        entry = _first_v1_shard(entry) or entry
    if not entry.is_file() or entry.name.endswith(".index"):
        prefix = _without(entry, ".index") if entry.is_file() else entry
        return prefix, bundle.read(prefix)
    if shard := _V1_SHARD.search(entry.name):
        prefix = _without(entry, shard[0])
        return prefix, v1.read([prefix.plus(f"-{index:05}-of-{shard[2]}").open() for index in range(int(shard[2]))])
    return entry, v1.read([entry.open()])


def of_tensors(label: str, tensors: dict[str, Tensor]) -> Checkpoint:
    graph = None
    if stored := tensors.pop(objects.KEY, None):
        limits.check(stored.nbytes, limits.HEADER_BYTES, "bytes in an object graph")
        graph = objects.parse(opaque.strings_of(stored)[0])
    items = roles.by_graph(tensors, graph) if graph else roles.by_name(tensors)
    scalars = flat.scalars({item.name: item.tensor for item in items.values()})
    # Keras counts the steps in its optimizer, wherever that hangs and whatever this version calls the count.
    counts = [item for item in items.values() if item.role is Role.OPTIMIZER and item.name.endswith(_COUNTS)]
    steps = {"optimizer/iterations": counts[0].tensor} if counts else {}
    return Checkpoint(
        label,
        "tf_checkpoint",
        items,
        native=Native(graph, {key: tensor.dtype for key, tensor in tensors.items()}),
        structure=digests.of_bytes(graph.data) if graph else "",
        values=steps | scalars,
    )


def structural_keys(checkpoint: Checkpoint, chosen: Collection[str]) -> list[str] | None:
    """The keys that a slim TF2 checkpoint needs beside these weights. None if it restores by name."""
    if not isinstance(checkpoint.native, Native) or checkpoint.native.graph is None:
        return None
    return roles.structural(checkpoint.items, checkpoint.native.graph, chosen)


def ema_copies(checkpoint: Checkpoint) -> dict[str, str]:
    graph = checkpoint.native.graph
    pairs = graph.averages() if graph else {}
    return {key: copy for key, copy in pairs.items() if key in checkpoint.items and copy in checkpoint.items}


def also_read(checkpoint: Checkpoint, chosen: Collection[str]) -> list[str]:
    return structural_keys(checkpoint, chosen) or []


def export(checkpoint: Checkpoint, items: Mapping[str, Item], options: Flattening) -> Layout | None:
    if (structural := structural_keys(checkpoint, items)) is None:
        return None
    if options.rename:
        raise Error("a TF2 checkpoint's keys belong to its object graph, and cannot be renamed", "remove 'rename'")
    slim = checkpoint if options.optimizer == "keep" else checkpoint.without_optimizer()
    return layout(slim.with_items({**{key: checkpoint.items[key] for key in structural}, **items}), options)


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    prefix = options.view(BundleOptions).prefix
    if re.search(r"[\0/\\*?\[]", prefix):
        raise Error(f"TensorFlow would take the prefix {prefix!r} for a path or a pattern", "choose a plain name")
    files = bundle_files(checkpoint, prefix)
    if checkpoint.native and _META in checkpoint.files:
        files.append(FileLayout(prefix + _META, [checkpoint.files[_META]]))
    quoted = re.sub(rb'[^ -~]|"', lambda byte: b"\\%03o" % ord(byte[0]), wire.raw(prefix))
    state = b'model_checkpoint_path: "%b"\nall_model_checkpoint_paths: "%b"\n' % (quoted, quoted)
    return [*files, FileLayout("checkpoint", [state])]


def bundle_files(checkpoint: Checkpoint, prefix: str) -> list[FileLayout]:
    tensors = {key: item.tensor for key, item in checkpoint.items.items()}
    if objects.KEY in tensors:
        raise Error(f"TensorFlow keeps the name '{objects.KEY}' for itself", "give that tensor another with 'rename'")
    if checkpoint.native and (graph := checkpoint.native.graph):
        whole = checkpoint.has_optimizer and tensors.keys() == checkpoint.native.dtypes.keys()
        tensors[objects.KEY] = opaque.of_strings([graph.data if whole else graph.pruned(tensors)], ())
    return bundle.files(tensors, prefix)
