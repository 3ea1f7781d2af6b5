"""Removes outputs, but only those that can be made again."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptbuild.engine.publish import remove
from ckptbuild.engine.retention import Retention, Verdict
from ckptbuild.engine.target import Settings
from ckptbuild.engine.workspace import Project, Workspace


class Cleaned(NamedTuple):
    removed: list[str]
    kept: list[str]  # edited by hand
    irreplaceable: list[str]


def clean(project: Project, names: Sequence[str], waiting: Callable[[], None], *, dry_run: bool) -> Cleaned:
    """With no names, also the outputs of targets that have left the manifest. Backups and running sums stay."""
    with project.home.exclusive(waiting):
        workspace = Workspace(project)
        records, retention = workspace.lock.targets, Retention(workspace, Settings())
        labels = [records[name]["output"] for name in names or records if name in records]
        recorded = map(workspace.entry, [*labels, *(() if names else workspace.lock.former)])
        declared = (output for name in names or project.targets for output in project.targets[name].outputs)
        outputs = {output.path: output.label for output in (*declared, *recorded)}
        # All are judged first, since one may be the input of another.
        verdicts = {path: retention.judge(path) for path in outputs if workspace.wrote(path) and os.path.lexists(path)}
        for path in () if dry_run else outputs:
            workspace.sweep(path)
            if verdicts.get(path) is Verdict.REPLACEABLE:
                remove(workspace, path)
    kinds = (Verdict.REPLACEABLE, Verdict.EDITED, Verdict.IRREPLACEABLE)
    return Cleaned(*([outputs[path] for path, verdict in verdicts.items() if verdict is kind] for kind in kinds))
