"""Lightning: `version_N/checkpoints/`, with the log beside that folder. Each resume opens a new version.

Its loggers count batches, and `global_step` counts the steps of all optimizers together.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ckptbuild.errors import Error
from ckptbuild.runs.member import LeftOut, Member, paths
from ckptbuild.runs.stored import lookup, number, numbers, whole
from ckptbuild.runs.trainers.base import Facts, Opened, Trainer, finite
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.runs.scores.logs import Log

_TAKEN = re.compile(r"-v(\d+)\.ckpt$")  # on a name that an earlier save had
_TIMED = re.compile(r"'every_n_train_steps': [1-9]|'train_time_interval': d")  # it saves before a step's validation


class Lightning(Trainer):
    name, evidence, first_epoch = "Lightning", "a stored pytorch-lightning_version", 0

    def recognise(self, saved: Opened) -> bool:
        return "pytorch-lightning_version" in saved.checkpoint.values

    def describe(self, saved: Opened) -> Facts:
        facts, values = super().describe(saved), saved.checkpoint.values
        metrics, savers, branch = {}, [], set[str]()
        for key, monitor, kept in _monitored(values):  # `current_score` can be another checkpoint's
            for name, score in kept.items():
                if saved.entry.path.replace("\\", "/").endswith(name) and (found := number(score)) is not None:
                    metrics[monitor], branch = found, branch | kept.keys()
                    savers.append(key)
        callbacks = values.get("callbacks")
        lagging = any(_TIMED.search(str(key)) for key in savers or (callbacks if isinstance(callbacks, dict) else ()))
        loop = lookup(values, "loops.fit_loop")
        batches = whole(lookup(loop, "epoch_loop.state_dict._batches_that_stepped"))
        ended = lookup(loop, "epoch_progress.total.processed") == lookup(loop, "epoch_progress.total.started")
        # The count goes up after a batch's callbacks and validation, and before the epoch's end.
        logged_at = batches - ended if batches is not None else None if facts.step is None else facts.step - 1
        settings = values.get("hyper_parameters")
        settings = digests.of_value(sorted(numbers(settings)) if isinstance(settings, Mapping) else [])
        own = {name: score for name, score in facts.metrics.items() if not name.startswith("hyper_parameters.")}
        more = {"logged_at": logged_at, "settings": settings, "branch": sorted(branch)}
        return facts._replace(metrics=own | finite(metrics), lagging=lagging, more=more)

    def logs(self, member: Member) -> Sequence[Entry] | None:
        """With a fixed `dirpath`, each version beside it may be the run's."""
        if (folder := _version(member)) is None:
            return None
        versions = [folder / "lightning_logs" / name for name in (folder / "lightning_logs").names()]
        return [*(place / "metrics.csv" for place in (folder, *versions)), folder]

    def moment(self, member: Member, log: Log) -> tuple[str, int] | None:
        """A table of the user's own has no `epoch` beside its `step`, or has the checkpoints' steps."""
        step = member.save.stored().more.get("logged_at")
        own = not log.columns or (log.clocks == {"step", "epoch"} and os.path.basename(log.label) == "metrics.csv")
        fits = log.clocks == {"step", "epoch"} and step in log.at("step") and member.step not in log.at("step")
        return ("step", step) if step is not None and (own or fits) else None

    def live(self, runs: list[list[Member]], left_out: list[LeftOut]) -> list[list[Member]]:
        result: list[list[Member]] = []
        for run in sorted(runs, key=lambda run: _version_number(run[-1])):
            run = _latest_branch(run, left_out) if run[-1].save.trainer is self else run
            forks = [(index, fork) for index, old in enumerate(result) if (fork := _fork(old, run)) is not None]
            if len(forks) == 1:
                result[forks[0][0]] = _resumed(result[forks[0][0]], run, forks[0][1], left_out)
            else:
                result.append(run)
        return result


def _monitored(values: Mapping[Any, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each ModelCheckpoint's settings, its metric, and the scores of the files it keeps, by their paths' ends."""
    callbacks = values.get("callbacks")
    for key, state in callbacks.items() if isinstance(callbacks, dict) else ():
        monitor, best = lookup(state, "monitor"), lookup(state, "best_k_models")
        if isinstance(monitor, str) and isinstance(best, dict):
            folder, kept = str(state.get("dirpath")).replace("\\", "/"), {}
            for path, score in ((str(path).replace("\\", "/"), score) for path, score in best.items()):
                kept[path.removeprefix(folder) if path.startswith(folder) else f"/{os.path.basename(path)}"] = score
            yield str(key), monitor, kept


def _version(member: Member) -> Entry | None:
    """The folder of its log. A `/` in a metric's name makes folders inside `checkpoints`."""
    folder = member.entry.afresh()
    for _ in range(3):
        if (folder := folder.parent).name == "checkpoints":
            return folder.parent
    return None


def _version_number(member: Member) -> int:
    found = re.search(r"version_(\d+)[/\\]checkpoints", member.entry.path)
    return int(found[1]) if found else -1


def _logged_steps(member: Member) -> list[int]:
    from ckptbuild.runs.scores.logs import Logs

    with suppress(Error):
        for log in Logs(member.save.memo, Lightning().logs(member) or []).named("epoch"):
            return sorted(int(step) for step in log.at("step"))
    return []


def _fork(old: list[Member], new: list[Member]) -> int | None:
    """The first step that a version logged, if it went on from another: same settings, and a log that starts late."""
    parent, child = old[-1], new[-1]
    ours, theirs = (member.save.stored().more.get("settings") for member in (parent, child))
    if not 0 <= _version_number(parent) < _version_number(child) or ours != theirs:
        return None
    before, after = _logged_steps(next(member for member in old if not member.aside)), _logged_steps(child)
    late = before and after and after[0] > before[0] and (after[0] in before or after[0] > before[-1])
    return after[0] if late else None


def _resumed(old: list[Member], new: list[Member], fork: int, left_out: list[LeftOut]) -> list[Member]:
    first = min([fork, *(m.save.stored().more.get("logged_at") or fork for m in new)])
    live = [m for m in old if not m.aside and (m.save.stored().more.get("logged_at") or 0) < first]
    reason = f"which was abandoned for the resumed run in version_{_version_number(new[-1])}"
    left_out += (LeftOut(member.save, "abandoned", reason) for member in old if member not in live)
    # Only elimination says which version it went on from, so the weights are still asked whether they share an origin.
    run = new[-1].run._replace(identity=old[-1].run.identity, proven=False)
    return [member._replace(run=run) for member in sorted([*live, *new], key=lambda member: not member.aside)]


def _latest_branch(run: list[Member], left_out: list[LeftOut]) -> list[Member]:
    """In one folder, a save whose name was taken is the later. Each save after it lists it among those it keeps."""
    placed = [member for member in run if not member.aside]
    taken = ((m.save, _TAKEN.search(m.entry.name)) for m in placed if "last" not in m.entry.name)
    turns = {save: int(found[1]) for save, found in taken if found}
    again = [member for member in placed if member.save in turns and turns[member.save] == max(turns.values()) > 0]
    if not again or not again[0].tie:
        return run
    start, end = again[0].step or 0, again[-1].step or 0
    old = [m for m in placed if m not in again and start <= (m.step or 0) <= end and m.tie]
    unsure = []
    for member in (m for m in placed if m not in again and m not in old and (m.step or 0) > start):
        branch = member.save.stored().more.get("branch", [])
        if any(one.entry.path.endswith(name) for name in branch for one in old):
            old.append(member)
        elif not any(_TAKEN.search(name) for name in branch):
            unsure.append(member)
    left_out += (LeftOut(member.save, "abandoned", f"which was abandoned for {again[0].entry.name}") for member in old)
    live, doubt = [member for member in run if member not in old], None
    if unsure:
        fact = f"{unsure[0].entry} may be from before or after the run went back and saved {again[0].entry}"
        lists = ([m for m in live if not m.aside and (both or m not in unsure)] for both in (True, False))
        doubt = run[0].run.doubt(fact, "list the checkpoints", paths(*lists))
    return [member._replace(tie=None, doubt=doubt) for member in live]
