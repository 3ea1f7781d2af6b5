"""Runs a graph of targets. Checks happen on the calling thread, in order; stale targets are made side by side."""

import heapq
import threading
import time
from collections import Counter
from collections.abc import Collection
from queue import Empty, SimpleQueue

from ckptbuild.engine import staleness
from ckptbuild.engine.job import Job
from ckptbuild.engine.outcome import Listener, Outcome
from ckptbuild.engine.target import Context, Settings
from ckptbuild.engine.transients import Transients
from ckptbuild.engine.workspace import Workspace
from ckptbuild.errors import Error, InputChanged, TooFew, Unavailable, listing
from ckptbuild.storage import entries
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.gathering import Gathering
from ckptbuild.storage.threads import THREADS

_ATTEMPTS = 4  # for a target whose inputs a trainer replaces while it is being built
_PASSING = InputChanged, TooFew, Unavailable, OSError  # failures that `watch` tries again with the same inputs
_SAVE_SECONDS = 2.0
_CLUSTER_JOBS = 64
_IN_ONE_PASS = 16
_PAUSE_SECONDS = 0.25  # between looks for new checkpoints to sum, while other targets are being made

# For each target that failed: what it was built from, and why it failed. It is not tried again on the same.
type Failures = dict[str, tuple[object, str]]


class Schedule:
    def __init__(
        self,
        workspace: Workspace,
        names: list[str],
        settings: Settings,
        listener: Listener,
        failures: Failures,
        pinned: Collection[str],
    ) -> None:
        self.workspace, self.targets, self.names, self.settings = workspace, workspace.targets, names, settings
        self.listener, self.failures = listener, failures
        self.outcomes: dict[str, Outcome] = {}
        self.outputs: dict[str, Entry] = {}
        self.places = {name: place for place, name in enumerate(names)}
        self.blockers = {name: set(self.targets[name].after) for name in names}
        self.followers: dict[str, set[str]] = {name: set() for name in names}
        for name in names:
            for other in self.blockers[name]:
                self.followers[other].add(name)
        self.ready = [(place, name) for place, name in enumerate(names) if not self.blockers[name]]
        self.queued: list[Job] = []  # checked and stale
        self.running: dict[Job, tuple[threading.Thread, Gathering]] = {}
        self.made: SimpleQueue[Job] = SimpleQueue()
        self.context = Context(workspace, settings, self.outputs)
        self.transients = Transients(self.context, pinned)
        self.attempts: Counter[str] = Counter()
        self.stopping = False
        self.saved = time.monotonic()

    def finish(self) -> list[Outcome]:
        most = self.settings.jobs or (_CLUSTER_JOBS if self.settings.scheduler else min(THREADS, 4))
        self.workspace.memo.listings = {} if len(self.names) > 1 else None
        try:
            while self.ready or self.queued or self.running:
                free = len({gathering for _, gathering in self.running.values()}) < most and self.made.empty()
                if not (free and self.advance()):
                    job = self.wait()
                    self.running.pop(job)[0].join()
                    self.end(job)
        finally:
            self.workspace.memo.listings = None
            for job in self.running:
                job.progress.cancelled = True
            for job, (thread, _) in self.running.items():
                if thread.ident:
                    thread.join()
                self.note(job)
        self.transients.release(lambda name: False)
        return [self.outcomes[name] for name in self.names]

    def advance(self) -> bool:
        """Check a target or start some, whichever comes first in the manifest. False if all must wait."""
        room = self.transients.room(idle=not (self.running or self.ready))
        first = next((job for job in self.queued if room or not job.target.transient), None)
        if self.ready and (not first or self.ready[0][0] < self.places[first.target.name]):
            self.check(heapq.heappop(self.ready)[1])
        elif first and self.stopping:
            self.queued.remove(first)
            self.end(self.skipped(first))
        elif first:
            self.start(self.peers(first, room))
        else:
            return False
        return True

    def check(self, name: str) -> None:
        job = Job(self.targets[name], self.workspace, self.settings, needed=name in self.transients.needed)
        target, outcome = job.target, job.outcome
        before = [self.outcomes[other] for other in target.after]
        broken = [one.name for one in before if one.state in ("failed", "skipped") and one.name not in target.scored]
        if broken:
            outcome.state, outcome.reasons = "skipped", [f"{other} was not built" for other in broken]
        elif self.stopping:
            self.skipped(job)
        elif stale := [other.name for other in before if other.state == "stale" and other.name not in self.outputs]:
            outcome.reasons = staleness.of_recipe(target, job.record) + [f"{other} is stale" for other in stale]
        else:
            job.check(self.outputs)
        if outcome.state != "fresh":  # it may write to a run, or have seen one change
            self.workspace.memo.listings = None
        if outcome.state != "stale" or self.settings.dry_run:
            self.end(job)
        elif self.has_failed(job):
            job.fail(Error(self.failures[name][1]))
            self.end(job)
        elif job.missing:
            self.make_first(job)
        else:
            self.queued.append(job)

    @staticmethod
    def skipped(job: Job) -> Job:
        job.outcome.state, job.outcome.reasons = "skipped", ["stopped after a failure; -k keeps going"]
        return job

    def make_first(self, job: Job) -> None:
        """Put a target back behind the outputs that it needs and that were not kept."""
        name = job.target.name
        self.attempts[name] += 1
        if self.attempts[name] >= _ATTEMPTS or any(self.outcomes[o].cause for o in job.missing if o in self.outcomes):
            job.fail(Error(f"it needs {listing(job.missing)}, which was not kept and could not be made again"))
            return self.end(job)
        for other in job.missing:
            self.blockers[name].add(other)
            self.followers[other].add(name)
            if other not in self.transients.needed:
                self.transients.needed.add(other)
                heapq.heappush(self.ready, (self.places[other], other))
        return None

    def peers(self, first: Job, room: int) -> list[Job]:
        """The stale targets to make in one pass with this one, since they read the same checkpoints."""
        if not first.shared or self.settings.jobs == 1:
            return [first]
        others = [pair for pair in self.ready if self.targets[pair[1]].writes_one_checkpoint]
        self.ready = [pair for pair in self.ready if not self.targets[pair[1]].writes_one_checkpoint]
        heapq.heapify(self.ready)
        for _, name in sorted(others):
            self.check(name)
        group, paths = [first], set(first.shared)
        for job in self.queued * 2:  # a later one may link an earlier one to the group
            fits = not job.target.transient or sum(other.target.transient for other in group) < room
            if len(group) < _IN_ONE_PASS and fits and job not in group and not paths.isdisjoint(job.shared):
                group.append(job)
                paths |= job.shared
        return group

    def start(self, group: list[Job]) -> None:
        gathering = Gathering(len(group))
        for job in group:
            self.queued.remove(job)
            self.transients.starting(job)
            self.listener.started(job.target.name, job.progress)
        try:
            while group:
                self.running[group[0]] = threading.Thread(target=self.make, args=(group[0], gathering)), gathering
                self.running[group[0]][0].start()
                group.pop(0)
        finally:
            for _ in group:  # after an interrupt, so that the others do not wait for ever
                with gathering.attended():
                    pass

    def make(self, job: Job, gathering: Gathering) -> None:
        try:
            with gathering.attended():
                job.make()
            self.transients.score(job, [self.targets[name] for name in list(self.followers[job.target.name])])
        finally:
            self.made.put(job)

    def wait(self) -> Job:
        """The next job to end. Under `watch`, the running sums meanwhile take in the checkpoints that arrive."""
        sums = [name for name in self.names if self.targets[name].accumulates] if self.settings.interval else []
        pause = _PAUSE_SECONDS
        while True:
            try:  # never without a timeout, since a signal that reaches another thread does not wake this one
                return self.made.get(timeout=min(pause, self.settings.interval or pause))
            except Empty:
                if not sums:
                    continue
                began, busy = time.monotonic(), {job.target.name for job in self.running}
                entries.refresh()
                for name in sums:
                    if name not in busy and all(other in self.outputs for other in self.targets[name].after):
                        self.extend_sum(name)
                pause = max(_PAUSE_SECONDS, 4 * (time.monotonic() - began))

    def extend_sum(self, name: str) -> None:
        """A command may be reading the output, so that waits for the next round, which also reports any failure."""
        job = Job(self.targets[name], self.workspace, self.settings._replace(force=False))
        job.check(self.outputs)
        if (
            not job.concluded
            and job.outcome.state == "stale"
            and job.plan
            and job.plan.reasons
            and not self.has_failed(job)
        ):
            job.make(sum_only=True)
            self.remember_failure(job)

    def has_failed(self, job: Job) -> bool:
        return job.target.name in self.failures and self.failures[job.target.name][0] == job.failure_key

    def remember_failure(self, job: Job) -> None:
        if job.plan and job.outcome.error and not job.is_unpublished() and not isinstance(job.outcome.cause, _PASSING):
            self.failures[job.target.name] = job.failure_key, job.outcome.error

    def note(self, job: Job) -> None:
        if job.record and job.concluded:
            self.workspace.lock.set(job.target.name, job.record)
            self.outputs[job.target.name] = self.workspace.entry(job.record["output"])

    def end(self, job: Job) -> None:
        name, outcome = job.target.name, job.outcome
        if isinstance(outcome.cause, InputChanged) and self.attempts[name] + 1 < _ATTEMPTS:
            self.attempts[name] += 1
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
        for follower in self.followers[name]:
            if name in self.blockers[follower]:
                self.blockers[follower].remove(name)
                if not self.blockers[follower]:
                    heapq.heappush(self.ready, (self.places[follower], follower))
        self.transients.ended(job)
        self.transients.release(self.is_awaited)

    def is_awaited(self, name: str) -> bool:
        """Whether a target that has not ended will read this output."""
        pending = (self.targets[other] for other in self.followers[name] if other not in self.outcomes)
        reading = (item.origin for job in (*self.queued, *self.running) if job.plan for item in job.plan.inputs)
        scored = name in self.transients.scored
        return any(not (scored and name in target.scored) for target in pending) or name in reading
