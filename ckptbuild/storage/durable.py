"""Writes that a crash cannot leave half done: stage beside the destination, flush, then rename."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptbuild.storage import system

STAGING = ".ckptbuild-tmp-"


def make_folder(path: str) -> None:
    """Create a folder and its parents, so that they outlast a power cut."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        make_folder(parent)
        os.makedirs(path, exist_ok=True)
        system.sync(parent)


def remove(path: str) -> None:
    """Delete a file, a link or a whole folder, if it is there."""
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)


def staging_for(path: str) -> str:
    """The name beside `path` under which the holder of the mutex stages it. Being fixed, a rerun clears it."""
    folder, name = os.path.split(path)
    return os.path.join(folder, STAGING + name)


@contextmanager
def replacing(path: str, *, shared: bool = True) -> Iterator[str]:
    """Yield a path to write one file at, and put that file at `path` on success.

    Where the folder is `shared` with writers that hold no common mutex, the staging name is unique.
    """
    folder = os.path.dirname(path)
    make_folder(folder)
    staged = staging_for(path) + (f".{os.urandom(6).hex()}" if shared else "")
    try:
        remove(staged)
        yield staged
        system.sync(staged)
        os.replace(staged, path)
        system.sync(folder)
    finally:
        remove(staged)


def write_text(path: str, text: str) -> None:
    """Replace one of the project's own files, under the mutex."""
    with replacing(path, shared=False) as staged, open(staged, "w", encoding="utf-8", newline="\n") as file:
        file.write(text)
