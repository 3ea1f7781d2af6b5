"""From staging to the output path, so that no output is ever partial and nothing foreign is lost."""

import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ckptbuild import progress
from ckptbuild.engine.workspace import CONTENT, Workspace
from ckptbuild.errors import Error
from ckptbuild.storage import digests, durable, system
from ckptbuild.storage.entries import Entry, relative


class Sealed(NamedTuple):
    """A staged output that is hashed and on the disk."""

    path: str
    files: dict[str, str]
    size: int

    @property
    def digest(self) -> str:
        return digests.of_listing(self.files)


@contextmanager
def staging(workspace: Workspace, output: str) -> Iterator[str]:
    """A path with the output's name, on its filesystem, in a folder that goes afterwards."""
    folder = durable.staging_for(output)
    durable.make_folder(os.path.dirname(output))
    workspace.sweep(output)
    with workspace.holding(output):
        try:
            # The children of a killed build may still be writing, each in its own attempt's folder.
            attempt = os.path.join(folder, os.urandom(4).hex())
            os.makedirs(attempt)
            yield os.path.join(attempt, os.path.basename(output))
        finally:
            with suppress(OSError):
                durable.remove(folder)


def seal(staged: str) -> Sealed:
    """Hash while the last of it is flushed."""
    failures: list[OSError] = []

    def flush() -> None:
        try:
            for folder, _, names in os.walk(staged):
                for path in (*(os.path.join(folder, name) for name in names), folder):
                    if not os.path.islink(path):
                        system.sync(path)
            if os.path.isfile(staged):
                system.sync(staged)
        except OSError as error:
            failures.append(error)

    flusher = threading.Thread(target=flush)
    flusher.start()
    try:
        entry = Entry(staged)
        files = digests.of_files(entry)
    finally:
        flusher.join()
    if failures:
        raise failures[0]
    return Sealed(staged, files, sum(stamp.size for stamp in entry.seen.values() if stamp and not stamp.folder))


def publish(workspace: Workspace, sealed: Sealed, output: str, *, overwrite: bool, precious: bool) -> None:
    label, digest = relative(workspace.root, output), sealed.digest
    present, ours = workspace.content(output), workspace.wrote(output)
    foreign = present not in (digest, *ours) and not _is_vacant(output)
    edited = foreign and bool(ours)
    if foreign and not edited and not overwrite:
        raise Error(f"{label} is there already, and ckptbuild did not write it; move it away, or pass --overwrite")
    workspace.claim(output, digest)
    if present == digest:
        return  # its stamps stay, so that nothing downstream is even read
    if edited or (precious and present in ours):
        backups = (f"{output}.bak{number if number > 1 else ''}" for number in itertools.count(1))
        backup = next(path for path in backups if not os.path.lexists(path))
        os.rename(output, backup)
        why = "was edited by hand" if edited else "was made from checkpoints that are gone"
        progress.notice(f"{label} {why}; it is kept as {os.path.basename(backup)}")
    _put(sealed.path, output)
    system.sync(os.path.dirname(output))
    entry = Entry(output)
    if entry.is_folder():
        entry.files()
    if entry.stamp:
        workspace.memo.put(f"{CONTENT} {output}", digest, entry.seen, clock=entry.stamp.ctime)


def _is_vacant(path: str) -> bool:
    """Nothing, or an empty folder. A link is something, wherever it leads."""
    return not os.path.islink(path) and (not os.path.exists(path) or (os.path.isdir(path) and not os.listdir(path)))


def _put(staged: str, output: str) -> None:
    """What was at the output ends up in staging."""
    if not (os.path.lexists(output) and (os.path.isdir(staged) or os.path.isdir(output))):
        os.replace(staged, output)
    elif not system.exchange(staged, output):
        aside = f"{staged}.old"
        os.rename(output, aside)
        try:
            os.rename(staged, output)
        except OSError:
            os.rename(aside, output)
            raise
