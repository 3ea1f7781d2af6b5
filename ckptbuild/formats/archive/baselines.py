"""Stable-Baselines3: a zip archive of `data`, which is JSON, and what `torch.save` wrote for each module and optimizer.

`pytorch_variables.pth` has the parameters that belong to no module, such as SAC's entropy coefficient.
"""

import json
from dataclasses import replace
from functools import cache, partial

from ckptbuild import limits
from ckptbuild.formats import archive, zips
from ckptbuild.formats.archive import rest as rest
from ckptbuild.formats.inner import Inner
from ckptbuild.options import Options
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.layout import FileLayout, Layout

_DATA, _VERSION = "data", "_stable_baselines3_version"
_VARIABLES = ("pytorch_variables.pth", "tensors.pth")
_END = 1 << 12


def recognise(entry: Entry, head: bytes) -> bool:
    if (first := zips.first_name(head)) == _DATA and b'"policy_class"' in head:
        return True
    if first not in (_DATA, _VERSION, "system_info.txt") and ("/" in first or not first.endswith(".pth")):
        return False
    file = entry.open()
    return _VERSION.encode() in file.read(max(0, file.size - _END), min(file.size, _END))


def read(entry: Entry) -> Checkpoint:
    zipped = zips.Archive(entry.open())
    limits.check(len(zipped.members), limits.MEMBERS, "members")
    members = {
        name: archive.Member(content, cache(partial(zipped.opened, name))) for name, content in zipped.files().items()
    }
    inner = []
    for name, own in archive.inside(entry, members, [name for name in members if name.endswith(".pth")]).items():
        inner.append(Inner(name, own, "" if name in _VARIABLES else name.removesuffix(".pth").replace(".", "_")))
    data = json.loads(zipped.read(_DATA)) if _DATA in members else {}
    values = {"num_timesteps": data["num_timesteps"]} if "num_timesteps" in data else {}
    return archive.assemble(entry, "stable-baselines3", archive.Native(members, inner, None), values, list(members))


def layout(checkpoint: Checkpoint, options: Options) -> Layout:
    if checkpoint.native and not checkpoint.has_optimizer:
        inner = [one._replace(checkpoint=_unstepped(one.checkpoint)) for one in checkpoint.native.inner]
        checkpoint = replace(checkpoint, native=checkpoint.native._replace(inner=inner))
    return [FileLayout("", zips.lay_out(archive.contents(checkpoint, options).items()))]


def _unstepped(member: Checkpoint) -> Checkpoint:
    """`load` insists on every optimizer, so one that is dropped is written as it was before its first step."""
    root = member.native.root if member.format == "torch" else None
    if type(root) is not dict or "param_groups" not in root:
        return member
    return replace(member, native=member.native._replace(root={"state": {}, "param_groups": root["param_groups"]}))
