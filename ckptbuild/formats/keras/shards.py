"""Sharded weights: `m.weights.json` says which of `m_00000.weights.h5` and the rest hold each object's variables."""

import re

from ckptbuild import limits
from ckptbuild.errors import Unfinished
from ckptbuild.formats.keras import hdf5
from ckptbuild.storage.entries import Entry

INDEX = ".weights.json"
_SHARD = re.compile(r"(.*)_([0-9]{5})\.weights\.h5")


def is_index(head: bytes) -> bool:
    return re.match(rb'\{.*"weight_map": *\{\s*"[^"]*vars": *[\["]', head, re.DOTALL) is not None


def index_of(entry: Entry) -> Entry | None:
    """The index beside a shard. Nothing in a shard says that it is one."""
    shard = _SHARD.fullmatch(entry.name)
    if not shard:
        return None
    # Keras takes any name that ends in `weights.json`, and drops only a `.weights` from its shards' names.
    names = [shard[1] + INDEX, *[f"{shard[1]}.json"] * shard[1].endswith("weights")]
    return next((entry.parent / name for name in names if (entry.parent / name).is_file()), None)


def read(entry: Entry) -> hdf5.Hdf5Tree:
    index = entry.json()
    groups: dict[str, list[str]] = {}
    for group, names in index["weight_map"].items():
        for name in [names] if type(names) is str else names:
            groups.setdefault(name, []).append(group.removeprefix("/"))
    limits.check(len(groups), limits.SHARDS, "shards")
    whole = hdf5.Hdf5Tree({}, {}, {})
    for name in sorted(groups):
        file = (entry.parent / name).open()
        tree = hdf5.read(file, file)
        if lacking := [group for group in groups[name] if group not in tree.nodes]:
            raise ValueError(f"it puts '{lacking[0]}' in {name}, which lacks it")
        for path, node in tree.nodes.items():
            if path not in whole.nodes:
                whole.nodes[path] = node
            elif whole.nodes[path].dtype is not None or node.dtype is not None:
                raise ValueError(f"'{path}' is in {name} and in another shard")
        whole.tensors.update(tree.tensors)
        whole.counters.update(tree.counters)
        limits.check(len(whole.nodes), limits.TENSORS, "groups and datasets")
    # Keras writes the index anew as it closes each shard, by when it has counted the first variable of the next.
    if index["metadata"]["total_size"] > sum(tensor.nbytes for tensor in whole.tensors.values()):
        raise Unfinished(entry, "its shards hold less than its total_size", "wait for the rest, or leave it out")
    return whole._replace(nodes=dict(sorted(whole.nodes.items(), key=lambda pair: pair[0].split("/"))))
