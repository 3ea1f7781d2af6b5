"""Orbax: a folder whose `_METADATA` lists the leaves of a tree. Each is a Zarr array, named by its dotted path.

The arrays lie in folders of their own, or all in one OCDBT database. A step folder holds one such folder for each item
(`default`, unless they were named), and perhaps `metrics`. A save is renamed from `*.orbax-checkpoint-tmp` once whole.
"""

import re
from collections.abc import Iterator
from typing import Any

from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats import flat, translating
from ckptbuild.formats.orbax import writer
from ckptbuild.formats.orbax.arrays import STEP, TREE, Array, Path, TreeFolder
from ckptbuild.formats.orbax.roles import KERAS_METRICS, roles
from ckptbuild.options import Options
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Need, Role
from ckptbuild.tensors.layout import Layout
from ckptbuild.tensors.sources import Stored

_TEMPORARY = ".orbax-checkpoint-tmp"
_DATABASE = re.compile(r"manifest\.ocdbt|(d|ocdbt\.process_[^/]+)/.*")


def recognise(entry: Entry, head: bytes) -> bool:
    marks = (STEP, TREE, f"default/{TREE}")
    return entry.is_folder() and (_TEMPORARY in entry.name or any((entry / name).is_file() for name in marks))


def read(entry: Entry) -> Checkpoint:
    step = (entry / STEP).json() if (entry / STEP).exists() else {}
    # An object store cannot rename, so there the time of the commit is the only sign.
    if _TEMPORARY in entry.name or step.get("commit_timestamp_nsecs", True) is None:
        raise Unfinished(entry, "Orbax has not finished saving it", "wait for that, or leave it out")
    folders = [entry] if (entry / TREE).exists() else [entry / n for n in entry.names() if (entry / n / TREE).exists()]
    handlers = step.get("item_handlers")
    for name, handler in handlers.items() if isinstance(handlers, dict) else ():
        if re.search("PyTree|Standard", handler):
            (entry / name / TREE).open()  # which says so if a copy has left it out
    leaves: dict[Path, Array] = {}
    opened = {folder.name: TreeFolder(folder) for folder in folders}
    trees = {name: dict(folder.arrays()) for name, folder in opened.items()}
    # Keras adds its configuration as text, which should not change what the weights are called.
    several = sum(bool(tree) or name != "model_config" for name, tree in trees.items()) > 1
    native = []
    for name, tree in trees.items():
        place = "" if folders[0] is entry else f"{name}/"
        native += [writer.Tree(place, opened[name].metadata, (name,) * several)] * bool(tree)
        leaves |= {(name, *path) if several else path: array for path, array in tree.items()}
    if not leaves:
        raise BadFile(entry, f"it lists no arrays in a {TREE} file", "restore it with Orbax, and save it again")

    items: dict[str, Item] = {}
    values: dict[str, Any] = {}
    for path, role in roles(leaves).items():
        name = ".".join(path)
        if name in items:
            raise ValueError(f"two of its arrays are named '{name}'")
        items[name] = Item(leaves[path], role, name)
        if role is Role.OTHER and not leaves[path].shape and KERAS_METRICS not in path:
            level = values
            for key in path[:-1]:
                level = level.setdefault(key, {})
            level[path[-1]] = leaves[path]
    saved = [entry / f"metrics/{name}" for name in ("metrics", "metadata")]
    if metrics := dict(_numbers(next((file.json() for file in saved if file.is_file()), step.get("metrics")), "")):
        values["metrics"] = metrics
    return Checkpoint(entry.label, "orbax", items, native, values=values)


def rest(checkpoint: Checkpoint, entry: Entry, need: Need) -> Checkpoint:
    """All in the folder but the arrays: shardings, strings, metrics, and the items that are no trees."""
    files = entry.files(lambda file: file.name.startswith(".")) if need.whole else {}
    listings = {}
    for tree in checkpoint.native if need.whole else ():
        arrays = {".".join(path) for path in tree.arrays()}
        listings[tree.place + TREE] = Stored.whole(files.pop(tree.place + TREE).open())
        for name in [name for name in files if name.startswith(tree.place)]:
            inner = name.removeprefix(tree.place)
            if _DATABASE.fullmatch(inner) or any(inner[: slash.start()] in arrays for slash in re.finditer("/", inner)):
                del files[name]
    carried = {name: Stored.whole(file.open()) for name, file in files.items()}
    return Checkpoint(entry.label, "", flat.carried(listings), files=carried)


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    with translating(checkpoint.label):
        return writer.lay_out(checkpoint)


def _numbers(tree: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from _numbers(value, f"{name}.{key}" if name else key)
    elif type(tree) in (int, float):
        yield name or "metric", tree
