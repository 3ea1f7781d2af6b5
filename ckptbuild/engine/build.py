"""A build of a project, under its mutex."""

from collections.abc import Collection, Sequence

from ckptbuild.engine import graph, staleness
from ckptbuild.engine.job import Job
from ckptbuild.engine.outcome import Listener, Outcome
from ckptbuild.engine.schedule import Failures, Schedule
from ckptbuild.engine.target import Context, Settings
from ckptbuild.engine.workspace import Project, Workspace
from ckptbuild.storage import entries


def build(
    project: Project,
    wanted: Sequence[str],
    settings: Settings,
    listener: Listener,
    failures: Failures | None = None,
    pinned: Collection[str] = (),
) -> list[Outcome]:
    """Bring targets up to date. A dry run writes nothing at all. The `pinned` stay on the disk in spite of `keep`."""
    entries.refresh()
    names, failures = graph.ordered(project.targets, wanted), {} if failures is None else failures
    if settings.dry_run:
        return Schedule(Workspace(project), names, settings, listener, failures, pinned).finish()
    with project.home.exclusive(listener.waiting):
        workspace = Workspace(project, forgetful=settings.force)
        try:
            return Schedule(workspace, names, settings, listener, failures, pinned).finish()
        finally:
            workspace.save()


def compare_with_lock(project: Project, wanted: Sequence[str] | None) -> list[Outcome]:
    """Staleness by recipes and by the inputs that are here, for a clone that has no checkpoints."""
    workspace, settings = Workspace(project), Settings(dry_run=True)
    outcomes: dict[str, Outcome] = {}
    unpublished: list[Outcome] = []
    for name in graph.ordered(project.targets, project.targets if wanted is None else wanted):
        job = Job(project.targets[name], workspace, settings)
        outcome = outcomes[name] = job.outcome
        with job.attempt():
            outcome.reasons = staleness.of_recipe(job.target, job.record)
            outcome.reasons += (f"{other} is stale" for other in job.target.after if outcomes[other].state == "stale")
            if job.record and not outcome.reasons:
                outcome.reasons = job.target.changes(Context(workspace, settings, {}), job.record)
            if job.record and not outcome.reasons:
                job.conclude(job.record, "fresh")
        unpublished += [outcome] * job.is_unpublished()
    for outcome in unpublished:  # last, since it makes no other target stale
        outcome.state, outcome.reasons = "stale", ["not published yet"]
    for name, record in workspace.lock.targets.items() if wanted is None else ():
        if name not in project.targets and name.partition("@")[0] not in project.globbed:
            outcomes[name] = Outcome(name, "stale", record["output"], ["it has left the manifest"])
    return list(outcomes.values())
