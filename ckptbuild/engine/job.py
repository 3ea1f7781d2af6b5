"""One target's way through a build: check it, and if it is stale, make it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ckptbuild.engine import staleness
from ckptbuild.engine.lock import Record, Row
from ckptbuild.engine.outcome import Outcome, State
from ckptbuild.engine.retention import Retention
from ckptbuild.engine.target import Build, Context, Input, Keep, Missing, Result, Settings, Target
from ckptbuild.engine.workspace import CONTENT, Workspace
from ckptbuild.errors import Cancelled, Error, InputChanged, TooFew, listing
from ckptbuild.progress import Progress
from ckptbuild.storage import digests, durable
from ckptbuild.storage.entries import Entry, relative, resolve, verify

if TYPE_CHECKING:
    from ckptbuild.engine.cache import Cache
    from ckptbuild.engine.publish import Sealed

# An outcome leaves these out of a row.
_PRIVATE = ("digest", "checkpoint", "origin", "key", "judge", "from", "scores", "terms", "earlier")


class Job:
    def __init__(self, target: Target, workspace: Workspace, settings: Settings, *, needed: bool = False) -> None:
        self.target = target
        self.workspace = workspace
        self.settings = settings
        self.retention = Retention(workspace, settings)
        self.progress = Progress()
        self.record = workspace.lock.targets.get(target.name)
        self.plan: Build | None = None
        self.failure_key: object = None  # all that decides whether the plan succeeds
        self.needed = needed or not target.transient  # whether it is stale without its file
        self.missing: list[str] = []  # the outputs that it needs and that were not kept
        self.shared: set[str] = set()  # the inputs that it can read along with other jobs
        self.concluded = False  # whether `record` describes its output
        self.making = False  # from then on, its staging folder is in use
        self.began = time.monotonic()
        self.outcome = Outcome(target.name, "stale")
        if self.record:
            self.outcome.output = self.record["output"]
        elif len(target.outputs) == 1:
            self.outcome.output = target.outputs[0].label

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Around any work for this target, whose notices and failure go into the outcome."""
        try:
            with self.progress.active():
                yield
        except Exception as error:
            self.fail(error)
        self._take_notices()

    def check(self, outputs: Mapping[str, Entry]) -> None:
        """Leave the outcome fresh, failed, or stale: with a plan, or concluded and still to be published."""
        with self.attempt():
            try:
                self._check(Context(self.workspace, self.settings, outputs))
            except Missing as missing:
                self.missing = missing.args[0]
                self.outcome.reasons = [f"it needs {listing(self.missing, 3)}"]
            if self.concluded and self.record and not self.settings.dry_run:
                self._share(self.record)
            if self.is_unpublished():
                self.outcome.state, self.outcome.reasons = "stale", ["not published yet"]

    def _share(self, record: Record) -> None:
        if self.settings.cache and self.target.in_cache and not self.workspace.memo.get(self._offer(record)):
            from ckptbuild.engine.cache import Cache

            Cache(self.settings.cache).keep_output(self.workspace, record)
            self.workspace.memo.put(self._offer(record), True, {})

    def _offer(self, record: Record) -> str:
        """The memo's key for having offered its output to this cache, so that a no-op need not ask again."""
        return f"offered {digests.of_value([self.settings.cache, record['digest']])}"

    def is_unpublished(self) -> bool:
        url, record = self.target.publish, self.record
        return bool(url and self.concluded and record and record.get("published") != digests.of_value(url))

    def _check(self, context: Context) -> None:
        target, workspace, record, outcome = self.target, self.workspace, self.record, self.outcome
        try:
            plan = self.plan = target.completed(context, target.plan(context))
        except TooFew as error:
            if not (keep := self.retention.without_inputs(target, error)):
                raise
            return self._keep(keep)
        reasons = ["forced"] if self.settings.force else staleness.of_recipe(target, record)
        if record and not self.settings.force:
            if self.needed or plan.output.afresh().exists():
                reasons += staleness.of_output(workspace, record, plan.output)
            reasons += staleness.of_inputs(workspace, plan, record, decided=bool(reasons))
        if record and not (reasons or plan.reasons):
            # The same content may now go by other names.
            record = self._with_location(record) | {"summary": plan.summary, "output": plan.output.label}
            record["inputs"] = self._rows(plan.inputs, record["inputs"])
            if plan.needs:
                record["needs"] = self._rows(plan.needs, record["needs"])
            self._leave(record, plan.output)
        elif keep := self._outranked(plan):
            self._keep(keep)
        else:
            outcome.reasons, outcome.output, outcome.summary = (
                reasons or [*plan.reasons],
                plan.output.label,
                plan.summary,
            )
            outcome.inputs = [_shown({"path": item.entry.label, **item.notes}) for item in plan.inputs]
            stamps = [(item.entry.path, item.entry.afresh().stamp) for item in (*plan.inputs, *plan.needs)]
            needs = [item.digest for item in plan.needs]
            made = (item for item in (*plan.inputs, *plan.needs) if item.origin)
            self.missing = [
                i.origin
                for i in made
                if workspace.targets[i.origin].transient and not context.outputs[i.origin].afresh().exists()
            ]
            self.shared = {item.entry.path for item in plan.inputs if plan.streams and not self.settings.scheduler}
            self.failure_key = target.recipe, target.environment, stamps, needs, plan.output.afresh().stamp
        return None

    def _outranked(self, plan: Build) -> Keep | None:
        """Whether the present output is to stay, as far as is known before the action."""
        record = self.record
        if record and "outranks" in record and not self.settings.force and record["outranks"] == self._cache_key(plan):
            new = record  # the same search has been made, and found nothing better
        else:
            new = self._described(plan)
        keep = self.retention.rather_than(self.target, new | {"inputs": self._rows(plan.inputs, reading=False)})
        return keep and (keep._replace(record=keep.record | {"outranks": new["outranks"]}) if new is record else keep)

    def _keep(self, keep: Keep) -> None:
        if self.target.transient and self.needed and not self.workspace.entry(keep.record["output"]).exists():
            raise Error("it was not kept, and its checkpoints are gone", "it cannot be made again")
        if not self.target.is_final:
            self.progress.notices.append(f"kept: {keep.reason}")
        self.workspace.final.add(self.target.name)
        self.outcome.reasons = []
        self._leave(keep.record, self.workspace.entry(keep.record["output"]))

    def _leave(self, record: Record, output: Entry) -> None:
        self.conclude(record, "fresh")
        if not self.settings.dry_run and not self.making:
            self.workspace.sweep(output.path)

    def make(self, *, sum_only: bool = False) -> None:
        """Leave the outcome built, restored, failed or after all fresh. `sum_only` leaves the output as it is."""
        self.making = True
        with self.attempt():
            if self.concluded:
                self.outcome.state, self.outcome.reasons = "fresh", []
            else:
                self._make(sum_only)
            if self.target.publish and self.concluded and not self.outcome.cause:
                self._upload()
        self.outcome.seconds = round(time.monotonic() - self.began, 3)

    def _upload(self) -> None:
        from ckptbuild.engine.upload import is_needed_again, upload

        assert self.record is not None
        if not (self.is_unpublished() or is_needed_again(self.workspace, self.target, self.record)):
            return
        self.record.pop("published", None)
        place = upload(self.workspace, self.target, self.record, overwrite=self.settings.overwrite)
        self.record = self.record | {"published": digests.of_value(self.target.publish)}
        self.outcome.published = self.workspace.masked(place.label)

    def _make(self, sum_only: bool) -> None:
        from ckptbuild.engine import publish
        from ckptbuild.engine.cache import Cache

        plan, workspace = self.plan, self.workspace
        assert plan is not None
        cache = Cache(self.settings.cache) if self.settings.cache and self.target.in_cache else None
        with publish.staging(workspace, plan.output.path) as staged:
            hit = self._restore(cache, plan, staged) if cache and plan.cacheable and not self.settings.force else None
            record, sealed, result = (*hit, Result()) if hit else self._act(plan, staged)
            self._verify(plan)
            if cache and not sum_only:
                key = self._cache_key(plan) if plan.cacheable else None
                if hit or cache.keep(key, record, sealed, staged, plan.inputs):
                    workspace.memo.put(self._offer(record), True, {})
            self.progress.advance(0)
            record = self._with_location(record)
            if sum_only:
                return publish.commit_state(result.state, plan.output)
            if keep := self.retention.rather_than(self.target, record):
                for text in self.progress.lasting():  # they are about a result that is thrown away
                    self.progress.notices.remove(text)
                return self._keep(keep._replace(record=keep.record | {"outranks": self._cache_key(plan)}))
            verdict = self.retention.judge(plan.output.path, record)
            publish.publish(
                workspace, sealed, record, plan.output, verdict, result.state, overwrite=self.settings.overwrite
            )
        self.conclude(record, "restored" if hit else "built")
        return self.fail(result.failure) if result.failure else None

    def _restore(self, cache: Cache, plan: Build, staged: str) -> tuple[Record, Sealed] | None:
        if not cache.knows(plan.inputs, self.workspace.memo) and plan.streams:
            return None  # the key would take as much reading as the action
        if not (hit := cache.restore(self._cache_key(plan), staged)):
            return None
        stored, sealed = hit
        moved = sealed.links and stored["output"] != plan.output.label  # a link out of it leads from its own place
        if moved or len(stored["inputs"]) != len(plan.inputs) or staleness.beyond_content(self.workspace, plan, stored):
            durable.remove(staged)
            return None
        stored.pop("source_location", None)
        names: Any = {"summary": plan.summary, "output": plan.output.label, "recipe": self.target.recipe}
        return stored | names | {"inputs": self._rows(plan.inputs, stored["inputs"])}, sealed

    def _act(self, plan: Build, staged: str) -> tuple[Record, Sealed, Result]:
        from ckptbuild.engine import publish

        started = time.time_ns()
        self.progress.read_soon = not plan.streams or self._is_read_soon()
        result: Result = plan.action(staged)
        # Where clocks are coarse, another program could have changed a file and left its stamp.
        sealed = publish.seal(staged, self.progress.digests if plan.streams else {})
        record = self._described(plan) | {"digest": sealed.digest, "size": sealed.size}
        record["inputs"] = self._rows(plan.inputs, result.notes)
        if plan.needs:
            record["needs"] = self._rows(plan.needs)
        if result.discovered:
            record["discovered"] = self._rows([self._discovered(p, started) for p in sorted(set(result.discovered))])
        if details := dict(result.details) | ({"versions": dict(plan.versions)} if plan.versions else {}):
            record["details"] = details
        if lasting := self.progress.lasting():
            record["notices"] = list(map(self.workspace.masked, lasting))
        return record, sealed, result

    def _is_read_soon(self) -> bool:
        target, others = self.target, self.workspace.targets.values()
        copied = target.publish or (self.settings.cache and target.in_cache)
        return bool(copied) or any(target.name in other.after for other in others)

    def _cache_key(self, plan: Build) -> str:
        target, memo = self.target, self.workspace.memo
        content = [[(item.topic, item.measured(memo)) for item in items] for items in (plan.inputs, plan.needs)]
        return digests.of_value([target.rule, sorted(target.recipe.items()), target.environment, content])

    def _rows(
        self, inputs: Sequence[Input], found: Sequence[Mapping[str, Any]] = (), *, reading: bool = True
    ) -> list[Row]:
        """`found` gives what only the action finds out."""
        memo = self.workspace.memo
        return [
            {key: value for key, value in {**more, **item.notes, **self._origin(item)}.items() if value is not None}
            | {"path": item.entry.label, "digest": item.measured(memo) if reading else item.known(memo)}
            for item, more in zip(inputs, found or [{}] * len(inputs), strict=True)
        ]

    def _origin(self, item: Input) -> Row:
        """Which version of another target's output an input is. The lock may later hold a newer one."""
        record = self.workspace.lock.targets.get(item.origin)
        return {"origin": record["digest"]} if record else {}

    def _described(self, plan: Build) -> Record:
        """As much of a record as is known with no reading."""
        target = self.target
        record = Record(
            rule=target.rule,
            recipe=target.recipe,
            output=plan.output.label,
            digest="",
            size=0,
            summary=plan.summary,
            inputs=[],
        )
        if target.environment:
            record["environment"] = target.environment
        if plan.hidden:
            record["shell"] = plan.hidden
        if plan.needs:
            record["needs"] = self._rows(plan.needs, reading=False)
        return self._with_location(record)

    def _with_location(self, record: Record) -> Record:
        """A record keeps the location that it has, so that the lock is the same wherever it is fresh."""
        location = record.get("source_location") or self.target.source_location
        return record | {"source_location": location} if location else record

    def _discovered(self, path: str, started: int) -> Input:
        """Such a file is hashed only after it was read, so it must be older than the action."""
        workspace = self.workspace
        entry = workspace.found(resolve(workspace.root, path), workspace.project.variables)
        if entry.stamp is None or started < entry.stamp.ctime <= time.time_ns():
            raise InputChanged(entry.label)
        return Input(entry, workspace.memo.recall(CONTENT, entry, digests.of_entry))

    @staticmethod
    def _verify(plan: Build) -> None:
        verify(item.entry for item in (*plan.inputs, *plan.needs))

    def conclude(self, record: Record, state: State) -> None:
        old, record = self.record, record.copy()
        record.pop("published", None)
        # The same bytes need no second upload. While 'publish' is off, another target may take the URL.
        carried = self.target.publish and not self.settings.force
        if carried and old and "published" in old and old["digest"] == record["digest"]:
            record["published"] = old["published"]
        self.record, outcome = record, self.outcome
        outcome.state, self.concluded = state, True
        vars(outcome).update(self.target.table(record))
        outcome.output, outcome.summary, outcome.size = record["output"], record["summary"], record["size"]
        outcome.inputs = [_shown(row) for row in record["inputs"] if not row.get("unused")]
        outcome.details = record.get("details", {})

    def _take_notices(self) -> None:
        """Those of this build, and then those that the output's record has kept."""
        outcome = self.outcome
        new = list(dict.fromkeys([*outcome.notices, *map(self.workspace.masked, self.progress.notices)]))
        lasting = self.record.get("notices", []) if self.record and outcome.state in ("fresh", "restored") else []
        recalled = [text for text in lasting if text not in new]
        outcome.notices, outcome.recalled = new + recalled, recalled if outcome.state == "fresh" else []
        self.progress.notices.clear()

    def fail(self, error: Exception) -> None:
        if self.plan and not isinstance(error, Cancelled | InputChanged):
            try:
                self._verify(self.plan)  # a file that changed under us explains whatever went wrong
            except InputChanged as change:
                error = change
            except Error, OSError:
                pass
        if isinstance(error, Error):
            message = str(error)
        elif isinstance(error, OSError):
            named = isinstance(error.filename, str) and durable.STAGING not in error.filename
            place = relative(self.workspace.root, error.filename) if named else self.outcome.output
            message = f"{place}: {error.strerror or error}; put that right and build again"
        elif isinstance(error, Cancelled):
            message = "interrupted"
        else:
            message = f"a fault in ckptbuild: {error!r}; -v shows where"
        if self.settings.verbose and not isinstance(error, Error | Cancelled):
            import traceback

            self.progress.notices.append("".join(traceback.format_exception(error)))
        link: BaseException | None = error if isinstance(error, Error | OSError) else None
        while link:  # their frames would keep checkpoints open, and so on the disk, after the trainer deletes them
            link = link.with_traceback(None).__context__
        self.outcome.state, self.outcome.error, self.outcome.cause = "failed", self.workspace.masked(message), error


def _shown(row: Row) -> dict[str, Any]:
    shown = {key: value for key, value in row.items() if key not in _PRIVATE}
    return {"path": None, "step": None, "weight": None} | shown
