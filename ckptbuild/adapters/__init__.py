"""PEFT adapters: joined with each other, or folded into their base. Importing this loads no tensor code."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ckptbuild.errors import Error, NoCheckpoints
from ckptbuild.storage.entries import Entry, is_url
from ckptbuild.storage.memo import Memo

if TYPE_CHECKING:
    from ckptbuild.tensors.checkpoint import Checkpoint
    from ckptbuild.tensors.dtypes import DType

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def is_adapter(checkpoint: "Checkpoint") -> bool:
    """Whether it is a PEFT folder, or the file of weights from one."""
    from ckptbuild.adapters.peft import FACTOR
    from ckptbuild.formats.huggingface import side_files

    factors = (key for key in checkpoint.items if key.startswith("base_model.") and FACTOR.fullmatch(key))
    return side_files.is_adapter(checkpoint) or any(factors)


def base_named_by(adapter: Entry, root: str, memo: Memo) -> str:
    """The path or the URL of the model that an adapter's config names: a folder, or else one on the Hub."""
    config = adapter / "adapter_config.json"
    if not adapter.is_folder() or not config.is_file():
        raise Error(adapter, f"it has no {config.name}, so it names no base", "give 'base' the model's path")

    def read(file: Entry) -> list[str]:
        keys = found if isinstance(found := file.json(), dict) else {}
        return [str(keys.get(key) or "") for key in ("base_model_name_or_path", "revision")]

    name, revision = memo.recall("base", config, read)
    if not name or not name.isprintable() or is_url(name):  # a file may not send a build to a bucket
        raise Error(config, "it names no folder or Hub model as its base", "give 'base' the model's path")
    folders = folders_named(name, adapter, root)
    if len(folders) > 1:
        raise Error(config, f"its base, {name}, may be any of {len(folders)} folders", "give 'base' the model's path")
    if folders:
        return folders[0]
    if not HUB_NAME.fullmatch(name):
        raise NoCheckpoints(config, f"its base, {name}, is no folder here", "give 'base' the model's path")
    from urllib.parse import quote  # slow to import, and a no-op seldom comes here

    return f"hf://{name}@{quote(revision, safe='')}" if revision else f"hf://{name}"


def folders_named(name: str, adapter: Entry, root: str) -> list[str]:
    """The folders that a config may mean. Its trainer ran in the project, or in a folder on the way to the adapter."""
    starts, path = [root], adapter.path
    while (path := os.path.dirname(path)).startswith(root + os.sep):
        starts.append(path)
    paths = (os.path.normpath(os.path.join(start, name)) for start in starts)
    return list({os.path.realpath(path): path for path in paths if name and os.path.isdir(path)}.values())


def folded(
    base: "Checkpoint",
    adapter: "Checkpoint",
    dtype: "DType | None" = None,
    *,
    rename: Mapping[str, str] | None = None,
    allow_nonfinite: bool = False,
) -> "Checkpoint":
    """The base plus the adapter's update, read lazily. Changed weights have `dtype`, or else the base's type."""
    from ckptbuild.adapters.fold import Fold
    from ckptbuild.adapters.placement import Placement

    return Fold(Placement(base, adapter, rename or {}), allow_nonfinite).result(dtype)
