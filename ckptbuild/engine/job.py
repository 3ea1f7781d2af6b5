"""One target's way through a build: check it, and if it is stale, make it."""

import time
from collections.abc import Mapping
from typing import Any

from ckptbuild.engine import staleness
from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.outcome import Outcome, State
from ckptbuild.engine.target import Context, Input, Plan, Settings, Target
from ckptbuild.engine.workspace import Workspace
from ckptbuild.errors import Cancelled, Error, InputChanged
from ckptbuild.progress import Progress
from ckptbuild.storage import digests, durable
from ckptbuild.storage.entries import Entry, relative, resolve, verify


class Job:
    def __init__(self, target: Target, workspace: Workspace, settings: Settings) -> None:
        self.target = target
        self.workspace = workspace
        self.settings = settings
        self.progress = Progress()
        self.record = workspace.lock.targets.get(target.name)
        self.plan: Plan | None = None
        self.circumstances: object = None  # all that decides whether the plan succeeds
        self.precious = False
        self.began = time.monotonic()
        self.outcome = Outcome(target.name, "stale", notices=self.progress.notices)
        if self.record:
            self.outcome.output = target.private(self.record["output"])
        elif len(target.outputs) == 1:
            self.outcome.output = self._label(target.outputs[0])

    def _label(self, path: str) -> str:
        return relative(self.workspace.root, path)

    def check(self, outputs: Mapping[str, str]) -> None:
        """Leave the outcome fresh, failed, or stale with a plan."""
        try:
            with self.progress.active():
                self._check(outputs)
        except Exception as error:
            self.fail(error)

    def _check(self, outputs: Mapping[str, str]) -> None:
        target, workspace, record, outcome = self.target, self.workspace, self.record, self.outcome
        reasons = ["forced"] if self.settings.force else staleness.of_recipe(target, record)
        if record and not self.settings.force:
            reasons += staleness.of_output(workspace, target.name, record)
        intact = bool(record and not reasons and record.get("whereabouts", "") == target.whereabouts)
        # Only a better result of the same recipe may take the place of such an output.
        self.precious = bool(record and not intact and not self.settings.force and target.is_irreplaceable(record))
        owns = workspace.is_own, workspace.is_current, workspace.wrote
        context = Context(workspace.root, workspace.memo, self.settings, outputs, *owns, record, intact)
        plan = self.plan = target.plan(context)
        if plan and record and not self.settings.force:
            reasons += staleness.of_inputs(workspace, target, plan, record, decided=bool(reasons))
        outcome.reasons = reasons = reasons or (plan.reasons if plan else [])
        if plan and reasons:
            outcome.output, outcome.summary = self._label(plan.output), plan.summary
            outcome.inputs = [_shown({"path": item.entry.label, **item.notes}) for item in plan.inputs]
            stamps = [(item.entry.path, item.entry.stamp) for item in (*plan.inputs, *plan.needs)]
            self.circumstances = (
                target.recipe,
                target.environment,
                stamps,
                [item.digest for item in plan.needs],
                Entry(plan.output).stamp,
            )
            return
        assert record is not None
        if plan:  # the same content may now go by other names
            record = record | {"inputs": self._rows(plan.inputs, record["inputs"]), "summary": plan.summary}
            if plan.needs:
                record["needs"] = self._rows(plan.needs, record["needs"])
        self.conclude(record, "fresh")
        if not self.settings.dry_run:
            workspace.sweep(workspace.output_of(target.name, record))

    def make(self) -> None:
        """Leave the outcome built, restored or failed. It runs on a thread of its own."""
        try:
            with self.progress.active():
                self._make()
        except Exception as error:
            self.fail(error)
        self.outcome.seconds = round(time.monotonic() - self.began, 3)

    def _make(self) -> None:
        from ckptbuild.engine import publish
        from ckptbuild.engine.cache import Cache

        plan, workspace, started = self.plan, self.workspace, time.time_ns()
        assert plan is not None
        cache = Cache(self.settings.cache) if self.settings.cache and plan.cacheable else None
        with publish.staging(workspace, plan.output) as staged:
            hit = cache.restore(self._cache_key(plan), staged) if cache and not self.settings.force else None
            if hit and (
                len(hit[0]["inputs"]) != len(plan.inputs) or staleness.of_discovered(workspace, self.target, hit[0])
            ):
                hit = None
                durable.remove(staged)
            if hit:
                stored, sealed = hit
                record = stored | {"inputs": self._rows(plan.inputs, stored["inputs"]), "summary": plan.summary}
                record["output"] = self.target.public(self._label(plan.output))
            else:
                plan.action(staged)
                sealed = publish.seal(staged)
                record = self._new_record(plan, sealed.digest, sealed.size, started)
            self._verify(plan)
            if cache and not hit:
                cache.keep(self._cache_key(plan), record, sealed)
            self.progress.advance(0)
            publish.publish(workspace, sealed, plan.output, overwrite=self.settings.overwrite, precious=self.precious)
        if self.target.whereabouts:
            record["whereabouts"] = self.target.whereabouts
        self.conclude(record, "restored" if hit else "built")

    def _cache_key(self, plan: Plan) -> str:
        target, memo = self.target, self.workspace.memo
        content = [[(item.topic, item.measured(memo)) for item in items] for items in (plan.inputs, plan.needs)]
        return digests.of_value([target.rule, sorted(target.recipe.items()), target.environment, content])

    def _rows(self, inputs: list[Input], earlier: list[Row] | None = None) -> list[Row]:
        """`earlier` rows give what only the action finds out."""
        return [
            {key: value for key, value in (old | item.notes).items() if value is not None}
            | {"path": self.target.public(item.entry.label), "digest": item.measured(self.workspace.memo)}
            for item, old in zip(inputs, earlier or [{}] * len(inputs), strict=True)
        ]

    def _new_record(self, plan: Plan, digest: str, size: int, started: int) -> Record:
        target = self.target
        record = Record(
            rule=target.rule,
            recipe=target.recipe,
            output=target.public(self._label(plan.output)),
            digest=digest,
            size=size,
            summary=plan.summary,
            inputs=self._rows(plan.inputs),
        )
        if target.environment:
            record["environment"] = target.environment
        if plan.needs:
            record["needs"] = self._rows(plan.needs)
        if plan.discovered:
            record["discovered"] = self._rows(
                [self._discovered(path, started) for path in sorted(set(plan.discovered))]
            )
        if self.progress.details:
            record["details"] = self.progress.details
        return record

    def _discovered(self, path: str, started: int) -> Input:
        """Such a file is hashed only after it was read, so it must be older than the action."""
        entry = Entry(resolve(self.workspace.root, path), self._label(resolve(self.workspace.root, path)))
        digest = self.workspace.content(entry.path)
        if entry.stamp is None or started < entry.stamp.ctime <= time.time_ns():
            raise InputChanged(entry.label)
        return Input(entry, digest)

    @staticmethod
    def _verify(plan: Plan) -> None:
        verify(item.entry for item in (*plan.inputs, *plan.needs))

    def conclude(self, record: Record, state: State) -> None:
        self.record, outcome, private = record, self.outcome, self.target.private
        outcome.state = state
        outcome.output, outcome.summary, outcome.size = private(record["output"]), record["summary"], record["size"]
        used = (row for row in record["inputs"] if not row.get("unused"))
        outcome.inputs = [_shown(row | {"path": private(row["path"])}) for row in used]
        outcome.details = record.get("details", {})

    def fail(self, error: Exception) -> None:
        if self.plan and not isinstance(error, Cancelled | InputChanged):
            try:
                self._verify(self.plan)  # a file that changed under us explains whatever went wrong
            except InputChanged as change:
                error = change
            except (Error, OSError):
                pass
        if isinstance(error, Error):
            message = str(error)
        elif isinstance(error, OSError):
            place = (
                error.filename if isinstance(error.filename, str) and durable.STAGING not in error.filename else None
            )
            place = self._label(place) if place else self.outcome.output
            message = f"{place}: {error.strerror or error}; put that right and build again"
        else:
            message = (
                "interrupted" if isinstance(error, Cancelled) else f"a fault in ckptbuild: {error!r}; -v shows where"
            )
        self.outcome.state, self.outcome.error, self.outcome.cause = "failed", message, error


def _shown(row: Row) -> dict[str, Any]:
    return {"path": None, "step": None, "weight": None} | {key: value for key, value in row.items() if key != "digest"}
