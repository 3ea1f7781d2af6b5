"""Runs a graph of targets. Checks happen on the calling thread, in order; stale targets are made side by side."""

import heapq
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from queue import Empty, SimpleQueue

from ckptbuild.engine import graph, staleness
from ckptbuild.engine.job import Job
from ckptbuild.engine.outcome import Listener, Outcome
from ckptbuild.engine.target import Settings
from ckptbuild.engine.workspace import Project, Workspace
from ckptbuild.errors import Error, InputChanged, TooFew, Unavailable
from ckptbuild.storage import entries
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.threads import THREADS

_ATTEMPTS = 4  # for a target whose inputs a trainer replaces while it is being built
_PASSING = InputChanged, TooFew, Unavailable, OSError  # failures that `watch` tries again with the same inputs
_SAVE_SECONDS = 2.0
_CLUSTER_JOBS = 64
_PAUSE_SECONDS = 0.25  # between looks for new checkpoints to sum, while other targets are being made

# For each target that failed: what it was built from, and why it failed. It is not tried again on the same.
Failures = dict[str, tuple[object, str]]


def build(
    project: Project,
    wanted: Sequence[str],
    settings: Settings,
    listener: Listener,
    failures: Failures | None = None,
) -> list[Outcome]:
    """Bring targets up to date. A dry run writes nothing at all."""
    entries.refresh()
    names, failures = graph.ordered(project.targets, wanted), {} if failures is None else failures
    if settings.dry_run:
        return _Schedule(Workspace(project), names, settings, listener, failures).finish()
    with project.home.exclusive(listener.waiting):
        workspace = Workspace(project, forgetful=settings.force)
        try:
            return _Schedule(workspace, names, settings, listener, failures).finish()
        finally:
            workspace.save()


def compare_with_lock(project: Project, wanted: Sequence[str]) -> list[Outcome]:
    """Staleness by recipes alone, for a clone that has no checkpoints."""
    workspace = Workspace(project)
    outcomes: dict[str, Outcome] = {}
    for name in graph.ordered(project.targets, wanted):
        job = Job(project.targets[name], workspace, Settings(dry_run=True))
        outcome = outcomes[name] = job.outcome
        outcome.reasons = staleness.of_recipe(job.target, job.record)
        outcome.reasons += (f"{other} is stale" for other in job.target.after if outcomes[other].state == "stale")
        if job.record and not outcome.reasons:
            job.conclude(job.record, "fresh")
    return list(outcomes.values())


class _Schedule:
    def __init__(
        self, workspace: Workspace, names: list[str], settings: Settings, listener: Listener, failures: Failures
    ) -> None:
        self.workspace, self.names, self.settings = workspace, names, settings
        self.listener, self.failures = listener, failures
        self.outcomes: dict[str, Outcome] = {}
        self.outputs: dict[str, Entry] = {}
        self.blockers = {name: set(workspace.targets[name].after) for name in names}
        self.followers: dict[str, list[tuple[int, str]]] = {name: [] for name in names}
        for place, name in enumerate(names):
            for other in self.blockers[name]:
                self.followers[other].append((place, name))
        self.ready = [(place, name) for place, name in enumerate(names) if not self.blockers[name]]
        self.running: dict[Job, threading.Thread] = {}
        self.made: SimpleQueue[Job] = SimpleQueue()
        self.attempts: Counter[str] = Counter()
        self.stopping = False
        self.saved = time.monotonic()

    def finish(self) -> list[Outcome]:
        most = self.settings.jobs or (_CLUSTER_JOBS if self.settings.scheduler else min(THREADS, 4))
        self.workspace.memo.listings = {} if len(self.names) > 1 else None
        try:
            while self.ready or self.running:
                if self.ready and len(self.running) < most and self.made.empty():
                    self.begin(heapq.heappop(self.ready)[1])
                else:
                    job = self.wait()
                    self.running.pop(job).join()
                    self.end(job)
        finally:
            self.workspace.memo.listings = None
            for job in self.running:
                job.progress.cancelled = True
            for job, thread in self.running.items():
                if thread.ident:
                    thread.join()
                self.note(job)
        return [self.outcomes[name] for name in self.names]

    def wait(self) -> Job:
        """The next job to end. Under `watch`, the running sums meanwhile take in the checkpoints that arrive."""
        sums = (
            [name for name in self.names if self.workspace.targets[name].accumulates] if self.settings.interval else []
        )
        pause = _PAUSE_SECONDS
        while True:
            try:
                return self.made.get(timeout=min(pause, self.settings.interval or pause) if sums else None)
            except Empty:
                began, busy = time.monotonic(), {job.target.name for job in self.running}
                entries.refresh()
                for name in sums:
                    if name not in busy and all(other in self.outputs for other in self.workspace.targets[name].after):
                        self.extend_sum(name)
                pause = max(_PAUSE_SECONDS, 4 * (time.monotonic() - began))

    def extend_sum(self, name: str) -> None:
        """A command may be reading the output, so that waits for the next round, which also reports any failure."""
        job = Job(self.workspace.targets[name], self.workspace, replace(self.settings, force=False))
        job.check(self.outputs)
        if job.outcome.state == "stale" and job.plan and job.plan.reasons and not self.has_failed(job):
            job.make(sum_only=True)
            self.remember_failure(job)

    def has_failed(self, job: Job) -> bool:
        return job.target.name in self.failures and self.failures[job.target.name][0] == job.failure_key

    def remember_failure(self, job: Job) -> None:
        if job.plan and job.outcome.error and not isinstance(job.outcome.cause, _PASSING):
            self.failures[job.target.name] = job.failure_key, job.outcome.error

    def begin(self, name: str) -> None:
        job = Job(self.workspace.targets[name], self.workspace, self.settings)
        outcome, before = job.outcome, [self.outcomes[other] for other in job.target.after]
        if broken := [other.name for other in before if other.state in ("failed", "skipped")]:
            outcome.state, outcome.reasons = "skipped", [f"{other} was not built" for other in broken]
        elif self.stopping:
            outcome.state, outcome.reasons = "skipped", ["stopped after a failure; -k keeps going"]
        elif stale := [other.name for other in before if other.state == "stale"]:
            outcome.reasons = staleness.of_recipe(job.target, job.record) + [f"{other} is stale" for other in stale]
        else:
            job.check(self.outputs)
        if outcome.state != "fresh":  # it may write to a run, or have seen one change
            self.workspace.memo.listings = None
        if outcome.state == "stale" and not self.settings.dry_run:
            if self.has_failed(job):
                job.fail(Error(self.failures[name][1]))
            else:
                self.listener.started(name, job.progress)
                self.running[job] = threading.Thread(target=self.make, args=(job,))
                self.running[job].start()
                return
        self.end(job)

    def make(self, job: Job) -> None:
        try:
            job.make()
        finally:
            self.made.put(job)

    def note(self, job: Job) -> None:
        if job.record and job.outcome.state in ("built", "restored", "fresh"):
            self.workspace.lock.set(job.target.name, job.record)
            self.outputs[job.target.name] = self.workspace.entry(job.record["output"])

    def end(self, job: Job) -> None:
        name, outcome = job.target.name, job.outcome
        self.attempts[name] += 1
        if isinstance(outcome.cause, InputChanged) and self.attempts[name] < _ATTEMPTS:
            entries.refresh()
            heapq.heappush(self.ready, (-1, name))  # select again
            return
        self.note(job)
        if outcome.cause:
            self.stopping |= not (self.settings.keep_going or self.settings.dry_run)
            self.remember_failure(job)
        elif outcome.state in ("built", "restored") and time.monotonic() - self.saved > _SAVE_SECONDS:
            self.workspace.lock.save()
            self.saved = time.monotonic()
        self.outcomes[name] = outcome
        self.listener.finished(outcome)
        for place, follower in self.followers[name]:
            self.blockers[follower].remove(name)
            if not self.blockers[follower]:
                heapq.heappush(self.ready, (place, follower))
