"""Removes outputs, but only those that are still as ckptbuild wrote them."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ckptbuild.engine.publish import staging
from ckptbuild.engine.target import Target
from ckptbuild.engine.workspace import Home, Workspace
from ckptbuild.storage.entries import relative, resolve


class Cleaned(NamedTuple):
    removed: list[str]
    kept: list[str]  # edited by hand
    irreplaceable: list[str]  # which go only when their targets are named


def clean(
    home: Home, targets: Mapping[str, Target], names: Sequence[str], waiting: Callable[[], None], *, dry_run: bool
) -> Cleaned:
    """With no names, also the outputs of targets that have left the manifest. Backups and running sums stay."""
    result = Cleaned([], [], [])
    with home.exclusive(waiting):
        workspace = Workspace(home, targets)
        records = workspace.lock.targets
        paths = [path for name in names or targets for path in targets[name].outputs]
        paths += (workspace.output_of(name, records[name]) for name in names or records if name in records)
        paths += () if names else (resolve(home.root, output) for output in workspace.lock.former)
        unnamed = (name for name in targets if name in records and name not in names)
        precious = {workspace.output_of(n, records[n]) for n in unnamed if targets[n].is_irreplaceable(records[n])}
        for path in dict.fromkeys(paths):
            if not dry_run:
                workspace.sweep(path)
            if (ours := workspace.wrote(path)) and (digest := workspace.content(path)):
                label = relative(home.root, path)
                if digest not in ours:
                    result.kept.append(label)
                elif path in precious:
                    result.irreplaceable.append(label)
                else:
                    result.removed.append(label)
                    if not dry_run:
                        with staging(workspace, path) as aside:
                            os.rename(path, aside)  # a folder goes whole, or not at all
    return result
