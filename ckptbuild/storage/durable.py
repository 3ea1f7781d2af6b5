"""Writes that a crash cannot leave half done: stage beside the destination, flush, then rename."""

import errno
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from ckptbuild import progress
from ckptbuild.storage import system

STAGING = ".ckptbuild-tmp-"
UNFINISHED = "ckptbuild-unfinished"  # a file in a folder that is being copied to a bucket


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

        try:
            shutil.rmtree(path)
        except PermissionError:  # a command may have copied read-only folders
            for folder, _, _ in os.walk(path):
                os.chmod(folder, 0o700)
            shutil.rmtree(path)
    elif os.path.lexists(path):
        with suppress(FileNotFoundError):
            os.unlink(path)


@contextmanager
def locked(path: str, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a lock on a file, the kernel's where there is one. `waiting` is called once if another has it."""
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        attempt: Callable[[], bool] = partial(system.try_lock, descriptor)
        try:
            held = attempt()
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # as Lustre and NFS may say
                raise
            from ckptbuild.storage.folder_lock import FolderLock

            attempt = stack.enter_context(closing(FolderLock(f"{path}.held"))).attempt
            held = attempt()
        if not held:
            waiting()
            while not attempt():
                progress.current().advance(0)
                time.sleep(0.05)
        yield


def staging_for(path: str) -> str:
    """The name beside `path` under which the holder of the mutex stages it. Being fixed, a rerun clears it."""
    folder, name = os.path.split(path)
    return os.path.join(folder, STAGING + name)


def commit(staged: str, path: str) -> None:
    """Put a finished file in place."""
    system.sync(staged)
    os.replace(staged, path)
    system.sync(os.path.dirname(path))


@contextmanager
def replacing(path: str, *, shared: bool = True) -> Iterator[str]:
    """Yield a path to write one file at, and put that file at `path` on success.

    Where the folder is `shared` with writers that hold no common mutex, the staging name is unique.
    """
    make_folder(os.path.dirname(path))
    staged = staging_for(path) + (f".{os.urandom(6).hex()}" if shared else "")
    try:
        remove(staged)
        yield staged
        commit(staged, path)
    except OSError as error:
        if error.filename in (None, staged):
            error.filename = path
        raise
    finally:
        remove(staged)


def remove_rivals(folder: str, names: Collection[str]) -> None:
    """Delete what other writers, killed or still at work, have staged for these names in a shared folder."""
    for name in os.listdir(folder):
        if name.startswith(STAGING) and name[len(STAGING) :].rpartition(".")[0] in names:
            remove(os.path.join(folder, name))


def write_text(path: str, text: str) -> None:
    """Replace one of the project's own files, under the mutex."""
    with replacing(path, shared=False) as staged, open(staged, "w", encoding="utf-8", newline="\n") as file:
        file.write(text)
