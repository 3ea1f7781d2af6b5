"""Where the model is that an adapter's config names. A relative path and a name on the Hub look just the same."""

import os
import re
from collections.abc import Collection, Sequence

from ckptbuild import progress
from ckptbuild.errors import Error, NoCheckpoints
from ckptbuild.storage.entries import Entry, is_url
from ckptbuild.storage.memo import Memo

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# What people call the folders that hold their models. Anyone may take such a name on the Hub.
_USUAL_FOLDER = re.compile(
    r"(((base|hf|local|pretrained|saved|trained)[_-]?)?(model|checkpoint|ckpt|weight)s?|(output|result|run|save)s?"
    r"|exp(eriment)?s?|out|build|cache|data|merged|pretrained|tmp|(output|work)_dirs?)/.*|.*/checkpoint-\d+",
    re.IGNORECASE,
)


def base_named_by(config: Entry, root: str, memo: Memo, known: Collection[str]) -> str:
    """The path or the URL of an adapter's base. `known` has the paths that builds read or write, here or not."""

    def read(file: Entry) -> list[str]:
        keys = found if isinstance(found := file.json(), dict) else {}
        return [str(keys.get(key) or "") for key in ("base_model_name_or_path", "revision")]

    remedy, (name, revision) = "give 'base' the model's path", memo.recall("base", config, read)
    if not name or not name.isprintable() or is_url(name):  # a file may not send a build to a bucket
        raise Error(config, "it names no folder or Hub model as its base", remedy)
    folders = folders_named(name, config.parent, root)
    if len(folders) > 1:
        raise Error(config, f"its base, {name}, may be any of {len(folders)} folders", remedy)
    starts = _starts(config.parent, root)
    paths = [os.path.normpath(os.path.join(start, name)) for start in starts]
    if found := folders or [path for path in paths if path in known]:
        return found[0]
    if not _HUB_NAME.fullmatch(name):
        raise NoCheckpoints(config, f"its base, {name}, is no folder here", remedy)
    url = hub_url(name, revision)
    outside = (os.path.join(folder, name) for path in (root, config.path) for folder in _above(path))
    if not is_hub_name(name, starts) or any(map(os.path.isdir, outside)):
        fact = f"its base, {name}, is no folder here, but may have been one where it was trained"
        raise NoCheckpoints(config, fact, f"{remedy}, or set 'base: {url}' if the Hub's is meant")
    progress.notice(f"'base: auto' stands for {url}, as no folder here has that name")
    return url


def is_hub_name(name: str, starts: Sequence[str]) -> bool:
    """Whether it has the form of one, and nothing suggests a path from one of these folders."""
    tops = (os.path.join(start, name.partition("/")[0]) for start in starts)
    return bool(_HUB_NAME.fullmatch(name)) and not _USUAL_FOLDER.fullmatch(name) and not any(map(os.path.lexists, tops))


def hub_url(name: str, revision: str) -> str:
    from urllib.parse import quote  # slow to import, and a no-op seldom comes here

    return f"hf://{name}@{quote(revision, safe='')}" if revision else f"hf://{name}"


def folders_named(name: str, adapter: Entry, root: str) -> list[str]:
    """The folders that a config may mean."""
    paths = (os.path.normpath(os.path.join(start, name)) for start in _starts(adapter, root))
    return list({os.path.realpath(path): path for path in paths if name and os.path.isdir(path)}.values())


def _starts(adapter: Entry, root: str) -> list[str]:
    """Its trainer ran in the project, or in a folder on the way to the adapter."""
    return [root, *(folder for folder in _above(adapter.path) if folder.startswith(root + os.sep))]


def _above(path: str) -> list[str]:
    parent = os.path.dirname(path)
    return [] if parent == path or is_url(path) else [parent, *_above(parent)]
