"""Paths that remember what was seen through them.

Readers reach files only through an `Entry`. So the stamps of all that a result rests on, absent files included, are
known without anyone listing them: the memo keeps them, and a build checks them before it publishes.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ckptbuild import environment
from ckptbuild.errors import BadFile, InputChanged, Unfinished
from ckptbuild.storage.base import File, Stamp, Store
from ckptbuild.storage.local import LocalStore

type Seen = dict[str, Stamp | None]

_LOCAL = LocalStore()
_noting: dict[int, Seen] = {}
# A path in its normal form. Most are, and `os.path` is slow where a large graph has many.
_PLAIN = re.compile(r"/?\w[^/]*(?:/\w[^/]*)*" if os.sep == "/" else "(?!)")


def is_url(path: str) -> bool:
    return "://" in path


def store_of(path: str) -> Store:
    if not is_url(path):
        return _LOCAL
    from ckptbuild.storage import remote

    return remote.store_of(path)


def stamp_at(path: str) -> Stamp | None:
    stamp = (store_of(path) if "://" in path else _LOCAL).stamp(path)
    for seen in [*_noting.values()]:
        seen.setdefault(path, stamp)
    return stamp


@contextmanager
def noting() -> Iterator[Seen]:
    """Yields the first stamp of each path that any thread looks at meanwhile."""
    seen: Seen = {}
    _noting[id(seen)] = seen
    try:
        yield seen
    finally:
        del _noting[id(seen)]


def _is_remote_root(path: str) -> bool:
    if not is_url(path):
        return False
    from ckptbuild.storage import remote

    return remote.is_root(path)


def refresh() -> None:
    """Drop the listings that remote stores keep."""
    if remote := sys.modules.get("ckptbuild.storage.remote"):
        remote.refresh()


def resolve(root: str, path: str) -> str:
    """A path as the user typed it, made absolute."""
    if is_url(path):
        return path.rstrip("/")
    if _PLAIN.fullmatch(path):
        return path if path[0] == "/" else f"{root.rstrip('/')}/{path}"
    full = os.path.join(root, os.path.expanduser(path))
    if ".." in path:  # after a link, it leads up from where the link leads
        head, up, tail = f"{full}/".rpartition("/../")
        if up and os.path.realpath(head + up) != os.path.realpath(os.path.normpath(head + up)):
            full = os.path.join(os.path.realpath(head + up), tail)
    return os.path.normpath(full)


def relative(root: str, path: str) -> str:
    """A path as it is shown and recorded: the same wherever the project lies."""
    if is_url(path):
        return path
    inside = path.startswith(root + os.sep)
    return (path[len(root) + 1 :] if inside else os.path.relpath(path, root)).replace(os.sep, "/")


class RealPaths(dict[str, str]):
    """Where each folder leads, through any links. Keys and values end in a separator."""

    def __missing__(self, folder: str) -> str:
        self[folder] = os.path.join(os.path.realpath(folder), "")
        return self[folder]

    def of(self, path: str) -> str:
        """One spelling for a place, whichever links lead to its folder."""
        cut = path.replace("/", os.sep).rfind(os.sep) + 1
        return self[path[:cut]] + path[cut:]


def verify(entries: Iterable[Entry]) -> None:
    """Raise if anything seen through these entries has changed since."""
    refresh()
    for entry in entries:
        if any(stamp_at(path) != stamp for path, stamp in entry.seen.items()):
            raise InputChanged(entry.label)


def upload_json(entry: Entry, value: object) -> None:
    """Put a small file in any store, where it appears whole or not at all."""
    store_of(entry.path).upload(json.dumps(value).encode(), entry.path)


class Entry:
    """A file, a folder or nothing, at an absolute path or a URL. It prints as messages should name it."""

    __slots__ = ("label", "path", "seen")

    def __init__(self, path: str, label: str | None = None, seen: Seen | None = None) -> None:
        self.path = path
        self.label = path if label is None else label
        self.seen: Seen = {} if seen is None else seen

    @classmethod
    def at(cls, root: str, path: str) -> Entry:
        """The entry for a path that the user typed in the project at `root`."""
        if type(path) is str and _PLAIN.fullmatch(path) and path[0] != "/":
            return cls(f"{root.rstrip('/')}/{path}", path)
        full = resolve(root, path)
        if isinstance(path, environment.Filled):
            return cls(full, path.typed.removeprefix("./").rstrip("/"))
        return cls(full, relative(root, full) if full.startswith(root + os.sep) or not os.path.isabs(path) else full)

    def __str__(self) -> str:
        return self.label

    def __truediv__(self, name: str) -> Entry:
        """A path inside this folder. The name may come from a file, so it may not lead out."""
        if ".." in name.replace("\\", "/").split("/") or os.path.isabs(name) or "\0" in name or not name:
            raise BadFile(self, f"it names {name!r}, which is not inside its folder", "restore it from a copy")
        path = f"{self.path}/{name}" if is_url(self.path) else os.path.join(self.path, name)
        return Entry(path, name if self.label == "." else f"{self.label}/{name}", self.seen)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def spelled(self) -> str:
        """The label with any values from the environment in it. It is never shown or recorded."""
        return str(environment.expand(self.label))

    @property
    def parent(self) -> Entry:
        if _is_remote_root(self.path):
            return self
        name = os.path.basename(self.label)  # a variable may stand for any number of folders
        label = f"{self.label}/.." if name in (".", "..") or environment.names(name) else os.path.dirname(self.label)
        return Entry(os.path.dirname(self.path), label or ".", self.seen)

    def plus(self, suffix: str) -> Entry:
        """The sibling whose name is this one's and `suffix`."""
        if _is_remote_root(self.path):  # its sibling would be another bucket
            return self / suffix
        return Entry(self.path + suffix, self.label + suffix, self.seen)

    def afresh(self) -> Entry:
        """The same path, with nothing seen yet."""
        return Entry(self.path, self.label)

    @property
    def stamp(self) -> Stamp | None:
        """The stamp at the first look."""
        if self.path not in self.seen:
            self.seen[self.path] = stamp_at(self.path)
        return self.seen[self.path]

    def agrees_with(self, seen: Seen) -> bool:
        """Whether another look saw what this one does. If so, this one now rests on all of it too."""
        now = {path: self.seen[path] if path in self.seen else stamp_at(path) for path in seen}
        if now == seen:
            self.seen.update(seen)
        return now == seen

    def exists(self) -> bool:
        return self.stamp is not None

    def is_folder(self) -> bool:
        return (stamp := self.stamp) is not None and stamp.folder

    def is_file(self) -> bool:
        return (stamp := self.stamp) is not None and not stamp.folder

    def names(self) -> list[str]:
        return store_of(self.path).names(self.path) if self.is_folder() else []

    def files(self, skip: Callable[[Entry], bool] = lambda entry: False) -> dict[str, Entry]:
        """Every file below this folder, by relative name."""
        found: dict[str, Entry] = {}
        for name in self.names():
            child = self / name
            if skip(child):
                continue
            if child.is_folder():
                found |= {f"{name}/{inner}": file for inner, file in child.files(skip).items()}
            elif child.exists():
                found[name] = child
        return found

    def open(self) -> File:
        stamp = self.stamp
        if stamp is None or stamp.folder:
            raise Unfinished(self, "this file is missing", "copy the whole checkpoint again, or leave it out")
        return store_of(self.path).open(self.path, stamp, self.label)

    def read(self) -> bytes:
        file = self.open()
        return file.read(0, file.size)

    def head(self, most: int) -> bytes:
        """The first bytes of a file. Anything else has none."""
        return (file := self.open()).read(0, min(file.size, most)) if self.is_file() else b""

    def json(self) -> Any:
        try:
            return json.loads(self.read())
        except (ValueError, RecursionError) as error:
            raise Unfinished(self, f"not whole JSON ({error})", "copy it again, or leave it out") from error
