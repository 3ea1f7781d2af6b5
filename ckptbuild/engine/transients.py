"""Outputs with `keep: false`. Each is on the disk only while something needs it, and only a few are at once."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from ckptbuild.engine.job import Job
from ckptbuild.engine.target import Context, Target
from ckptbuild.errors import Cancelled

_AT_ONCE = 4


class Transients:
    def __init__(self, context: Context, pinned: Collection[str]) -> None:
        self.context, self.workspace, self.pinned = context, context.workspace, pinned
        self.needed = set(pinned)  # these are stale without their files
        self.present: set[str] = set()  # on the disk, or being written
        self.writing: set[str] = set()
        self.scored: set[str] = set()
        self.winners: set[str] = set()

    def room(self, *, idle: bool) -> int:
        """How many more may be begun. A target that needs many at once gets them, once nothing else can be done."""
        return max(_AT_ONCE - len(self.present - self.winners), _AT_ONCE * idle, 0)

    def starting(self, job: Job) -> None:
        if job.target.transient:
            self.present.add(job.target.name)
            self.writing.add(job.target.name)

    def score(self, job: Job, followers: Sequence[Target]) -> None:
        """Have a new output evaluated at once, on its own job's thread, so that it need not wait for its peers."""
        name = job.target.name
        if job.target.transient and job.record and job.concluded:
            with suppress(Cancelled), job.progress.active():
                judges = [target for target in followers if name in target.scored]
                if all([target.score_now(self.context, name, job.record) for target in judges]):  # noqa: C419
                    self.scored.add(name)

    def ended(self, job: Job) -> None:
        if job.target.transient and not self.context.settings.dry_run:
            name = job.target.name
            self.writing.discard(name)
            self.needed.discard(name)
            there = job.concluded and os.path.lexists(self.context.outputs[name].path)
            (self.present.add if there and name not in self.pinned else self.present.discard)(name)

    def release(self, is_awaited: Callable[[str], bool]) -> None:
        """Remove those that nothing waits for. A winner stays, since the trainer may delete its inputs."""
        if not (written := self.present - self.writing):
            return
        from ckptbuild.engine import publish

        workspace = self.workspace
        judges = [target for target in workspace.targets.values() if target.scored]
        self.winners = {name for target in judges for name in target.winners(self.context)}
        for name in written - self.winners:
            if not is_awaited(name):
                self.present.remove(name)
                if workspace.content(path := self.context.outputs[name].path) == workspace.lock.targets[name]["digest"]:
                    publish.remove(workspace, path)
