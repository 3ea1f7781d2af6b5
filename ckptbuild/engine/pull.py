"""Restores the outputs that the lock names from the cache. It needs none of their inputs."""

import time
from collections.abc import Sequence

from ckptbuild.engine import publish
from ckptbuild.engine.cache import Cache
from ckptbuild.engine.job import Job
from ckptbuild.engine.outcome import Listener, Outcome
from ckptbuild.engine.target import Settings
from ckptbuild.engine.workspace import Project, Workspace
from ckptbuild.errors import Error
from ckptbuild.storage import entries


def pull(project: Project, wanted: Sequence[str] | None, settings: Settings, listener: Listener) -> list[Outcome]:
    """With no names, all that the cache is meant to hold. The lock stays as it is."""
    assert settings.cache
    entries.refresh()
    cache, outcomes = Cache(settings.cache), []
    with project.home.exclusive(listener.waiting):
        workspace = Workspace(project)
        cached = [name for name, target in project.targets.items() if target.in_cache]
        for name in cached if wanted is None else wanted:
            job = Job(project.targets[name], workspace, settings)
            listener.started(name, job.progress)
            with job.attempt():
                _restore(job, cache, named=bool(wanted))
            job.outcome.seconds = round(time.monotonic() - job.began, 3)
            listener.finished(job.outcome)
            outcomes.append(job.outcome)
        workspace.memo.save()
    return outcomes


def _restore(job: Job, cache: Cache, *, named: bool) -> None:
    workspace, record = job.workspace, job.record
    if not record:
        if named:
            raise Error("the lock does not have it", "build it with --cache where its inputs are, and commit the lock")
        job.outcome.state, job.outcome.reasons = "skipped", ["never built"]
        return
    output = workspace.entry(record["output"])
    if output.path not in (one.path for one in job.target.outputs):
        raise Error(f"the lock has its output at {output}, and the manifest elsewhere", "build it, and commit the lock")
    if workspace.content(output.path) == record["digest"]:
        job.conclude(record, "fresh")
        return
    if not job.target.in_cache:
        raise Error("its output is never put in the cache", "build it")
    with publish.staging(workspace, output.path) as staged:
        if not (sealed := cache.restore_output(record["digest"], staged)):
            raise Error("the cache does not have it", "build with this --cache where it is; add -B if it was pruned")
        verdict = job.retention.judge(output.path, record)
        publish.publish(workspace, sealed, record, output, verdict, None, overwrite=job.settings.overwrite)
    job.conclude(record, "restored")
