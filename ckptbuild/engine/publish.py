"""From staging to the output path, so that no output is ever partial and nothing foreign is lost."""

import itertools
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ckptbuild import progress
from ckptbuild.engine.lock import Record
from ckptbuild.engine.retention import Verdict
from ckptbuild.engine.workspace import OUTPUT, Workspace
from ckptbuild.errors import Error
from ckptbuild.storage import durable, system, trees
from ckptbuild.storage.entries import Entry


class Sealed(NamedTuple):
    """A staged output that is hashed and on the disk."""

    path: str
    files: dict[str, str]
    links: dict[str, str]
    size: int

    @property
    def digest(self) -> str:
        return trees.digest(self.files, self.links)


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


def remove(workspace: Workspace, output: str) -> None:
    with staging(workspace, output) as aside:
        os.rename(output, aside)  # a folder goes whole, or not at all


def seal(staged: str, known: Mapping[object, str] = {}) -> Sealed:
    """Hash the files whose digests are not `known`, while the last of it is flushed."""
    failures: list[OSError] = []

    def flush() -> None:
        try:
            if os.path.islink(staged):
                return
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
        files, links = trees.contents(entry, known)
    finally:
        flusher.join()
    if failures:
        raise failures[0]
    return Sealed(staged, files, links, sum(stamp.size for stamp in entry.seen.values() if stamp and not stamp.folder))


def publish(
    workspace: Workspace,
    sealed: Sealed,
    record: Record,
    output: Entry,
    verdict: Verdict,
    state: str | None,
    *,
    overwrite: bool,
) -> None:
    """`verdict` is about what lies at the output now."""
    path = output.path
    if verdict is Verdict.FOREIGN and not overwrite:
        raise Error(f"{output} {verdict.value}", "move it away, or pass --overwrite")
    workspace.claim(path, record)
    commit_state(state, output)  # first, since an output can be made from its sum
    if workspace.content(path) == sealed.digest and trees.modes(path) == trees.modes(sealed.path):
        return  # its stamps stay, so that nothing downstream is even read
    if verdict in (Verdict.EDITED, Verdict.IRREPLACEABLE):
        suffixes = (f".bak{number if number > 1 else ''}" for number in itertools.count(1))
        backup = next(output.plus(suffix) for suffix in suffixes if not os.path.lexists(path + suffix))
        os.rename(path, backup.path)
        progress.notice(f"{output} {verdict.value}; it is kept as {os.path.basename(backup.label)}")
    _put(sealed.path, path)
    system.sync(os.path.dirname(path))
    if not sealed.links:
        entry = Entry(path)
        if entry.is_folder():
            entry.files()
        if entry.stamp:
            workspace.memo.put(f"{OUTPUT} {path}", sealed.digest, entry.seen, clock=entry.stamp.ctime)


def commit_state(staged: str | None, output: Entry) -> None:
    if staged:
        durable.commit(staged, f"{output.path}.state")


def _put(staged: str, output: str) -> None:
    """What was at the output ends up in staging."""
    if not (os.path.lexists(output) and any(os.path.isdir(p) and not os.path.islink(p) for p in (staged, output))):
        os.replace(staged, output)
    elif not system.exchange(staged, output):
        aside = f"{staged}.old"
        os.rename(output, aside)
        try:
            os.rename(staged, output)
        except OSError:
            os.rename(aside, output)
            raise
