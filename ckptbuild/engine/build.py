"""Runs a graph of targets. Checks happen on the calling thread, in order; stale targets are made side by side."""

import heapq
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from queue import SimpleQueue

from ckptbuild.engine import graph, staleness
from ckptbuild.engine.job import Job
from ckptbuild.engine.outcome import Listener, Outcome
from ckptbuild.engine.target import Settings, Target
from ckptbuild.engine.workspace import Home, Workspace
from ckptbuild.errors import InputChanged, TooFew
from ckptbuild.storage import entries
from ckptbuild.storage.threads import THREADS

_ATTEMPTS = 4  # for a target whose inputs a trainer replaces while it is being built
_SAVE_SECONDS = 2.0
_CLUSTER_JOBS = 64

# For each target that failed: what it was built from, and why it failed. It is not tried again on the same.
Failures = dict[str, tuple[object, Exception]]


def build(
    home: Home,
    targets: Mapping[str, Target],
    wanted: Sequence[str],
    settings: Settings,
    listener: Listener,
    failures: Failures | None = None,
) -> list[Outcome]:
    """Bring targets up to date. A dry run writes nothing at all."""
    entries.refresh()
    names, failures = graph.ordered(targets, wanted), {} if failures is None else failures
    if settings.dry_run:
        return _Run(Workspace(home, targets), names, settings, listener, failures).finish()
    with home.exclusive(listener.waiting):
        workspace = Workspace(home, targets, forgetful=settings.force)
        try:
            return _Run(workspace, names, settings, listener, failures).finish()
        finally:
            workspace.save()


def compare_with_lock(home: Home, targets: Mapping[str, Target], wanted: Sequence[str]) -> list[Outcome]:
    """Staleness by recipes alone, for a clone that has no checkpoints."""
    workspace = Workspace(home, targets)
    outcomes: dict[str, Outcome] = {}
    for name in graph.ordered(targets, wanted):
        job = Job(targets[name], workspace, Settings(dry_run=True))
        outcome = outcomes[name] = job.outcome
        outcome.reasons = staleness.of_recipe(job.target, job.record)
        outcome.reasons += (f"{other} is stale" for other in job.target.after if outcomes[other].state == "stale")
        if job.record and not outcome.reasons:
            job.conclude(job.record, "fresh")
    return list(outcomes.values())


class _Run:
    def __init__(
        self, workspace: Workspace, names: list[str], settings: Settings, listener: Listener, failures: Failures
    ) -> None:
        self.workspace, self.names, self.settings = workspace, names, settings
        self.listener, self.failures = listener, failures
        self.outcomes: dict[str, Outcome] = {}
        self.outputs: dict[str, str] = {}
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
        try:
            while self.ready or self.running:
                if self.ready and len(self.running) < most and self.made.empty():
                    self.begin(heapq.heappop(self.ready)[1])
                else:
                    job = self.made.get()
                    self.running.pop(job).join()
                    self.end(job)
        finally:
            for job in self.running:
                job.progress.cancelled = True
            for job, thread in self.running.items():
                if thread.ident:
                    thread.join()
                self.note(job)
        return [self.outcomes[name] for name in self.names]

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
        if outcome.state == "stale" and not self.settings.dry_run:
            if name in self.failures and self.failures[name][0] == job.circumstances:
                job.fail(self.failures[name][1])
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
            self.outputs[job.target.name] = self.workspace.output_of(job.target.name, job.record)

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
            if job.plan and not isinstance(outcome.cause, InputChanged | TooFew | OSError):
                self.failures[name] = job.circumstances, outcome.cause
        elif outcome.state in ("built", "restored") and time.monotonic() - self.saved > _SAVE_SECONDS:
            self.workspace.lock.save()
            self.saved = time.monotonic()
        self.outcomes[name] = outcome
        self.listener.finished(outcome)
        for place, follower in self.followers[name]:
            self.blockers[follower].remove(name)
            if not self.blockers[follower]:
                heapq.heappush(self.ready, (place, follower))
