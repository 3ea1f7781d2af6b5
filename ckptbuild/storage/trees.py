"""A local output as it lies on the disk: its files, links, folders and modes. No link is followed."""

import os
import stat
from collections.abc import Iterator, Mapping

from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry

LINKED = "linked-"  # starts the digest of a tree with links, which says nothing about what they lead to


def path_of(top: str, name: str) -> str:
    return os.path.join(top, name) if name else top


def walk(top: str, name: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """All that is there, by its name inside `top`. That of `top` itself is ''."""
    status = os.lstat(path := path_of(top, name))
    yield name, status
    for inner in sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else ():
        yield from walk(top, f"{name}/{inner}" if name else inner)


def modes(top: str) -> dict[str, int]:
    return {name: status.st_mode for name, status in walk(top)}


def contents(top: Entry, known: Mapping[object, str] = {}) -> tuple[dict[str, str], dict[str, str]]:
    """Each file's digest, and each link's text. Some digests may be `known` by path and stamp."""
    files, links = {}, {}
    for name, status in walk(top.path):
        entry = Entry(path_of(top.path, name), path_of(top.label, name), top.seen)
        if stat.S_ISLNK(status.st_mode):
            links[name] = os.readlink(entry.path)
        elif not entry.is_folder():
            files[name] = known.get((entry.path, entry.stamp)) or digests.of_file(entry.open())
    return files, links


def digest(files: dict[str, str], links: dict[str, str]) -> str:
    return (
        LINKED + digests.of_value([sorted(files.items()), sorted(links.items())])
        if links
        else digests.of_listing(files)
    )
