"""The Hugging Face Trainer: `checkpoint-N/trainer_state.json`, which it writes last, with the whole log so far."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.runs.member import LeftOut, Member, paths
from ckptbuild.runs.stored import numbers, whole
from ckptbuild.runs.trainers.base import Facts, Opened, Trainer, finite
from ckptbuild.storage.entries import Entry

if TYPE_CHECKING:
    from ckptbuild.runs.scores.logs import Log

_STATE = "trainer_state.json"
_FOLDER = re.compile(r"checkpoint-\d+")


def _folder(entry: Entry) -> Entry:
    """The weights of a named adapter, or FSDP's, lie one folder down."""
    return entry.parent if _FOLDER.fullmatch(os.path.basename(os.path.dirname(entry.path))) else entry


def _state(entry: Entry) -> dict[str, Any]:
    file = _folder(entry) / _STATE
    if not isinstance(state := file.json(), dict):
        raise BadFile(file, "not a JSON object", "restore it from a copy")
    return state


def _history(state: Mapping[str, Any]) -> dict[tuple[int, str], float]:
    rows = state.get("log_history")
    return {
        (step, name): score
        for row in (rows if isinstance(rows, list) else ())
        if isinstance(row, dict) and (step := whole(row.get("step"))) is not None
        for name, score in numbers(row, depth=1)
        if name not in ("step", "epoch")
    }


def check_finished(entry: Entry) -> None:
    """It writes its state last. But other programs name folders the same way, and never write a state."""
    folder = _folder(entry)
    if not _FOLDER.fullmatch(folder.name) or not folder.is_folder() or (folder / _STATE).exists():
        return
    peers = [folder.parent / name for name in folder.parent.names() if _FOLDER.fullmatch(name)]
    if "training_args.bin" in folder.names() or any((peer / _STATE).exists() for peer in peers):
        raise Unfinished(entry, f"it has no {_STATE} yet", "wait until the Trainer has finished saving it")


class HuggingFace(Trainer):
    name, evidence = "Hugging Face Trainer", _STATE

    def recognise(self, saved: Opened) -> bool:
        return self.is_save_folder(_folder(saved.entry))

    def is_save_folder(self, folder: Entry) -> bool:
        return folder.is_folder() and (folder / _STATE).exists()

    def values(self, saved: Opened) -> Mapping[Any, Any]:
        return _state(saved.entry)

    def describe(self, saved: Opened) -> Facts:
        """The state's other numbers, such as `best_metric`, are about the run."""
        facts, history = super().describe(saved), _history(_state(saved.entry))
        metrics = finite({name: score for (step, name), score in history.items() if step == facts.step})
        return facts._replace(metrics=metrics, more={"names": sorted({name for _, name in history})})

    def live(self, runs: list[list[Member]], left_out: list[LeftOut]) -> list[list[Member]]:
        """A resumed Trainer saves over its old folders. A later one whose log contradicts them is of the old branch."""
        return [self._latest_branch(run, left_out) for run in runs]

    def _latest_branch(self, run: list[Member], left_out: list[LeftOut]) -> list[Member]:
        for first, second in pairwise(m for m in run if not m.aside and self.is_save_folder(_folder(m.entry.afresh()))):
            if not (relation := _relation(first, second)):
                continue
            kept, old = run[: run.index(second)], run[run.index(second) :]
            if relation == "overwritten":
                reason = f"which was abandoned when the run went back and saved {_folder(first.entry).name} again"
                left_out += (LeftOut(member.save, "abandoned", reason) for member in old)
                return kept
            fact = f"the logs in {first.entry} and {second.entry} contradict each other, so they are of two runs"
            doubt = first.run.doubt(fact, "list one", paths(kept, old))
            return [member._replace(doubt=doubt, tie=doubt) for member in run]
        return run

    def spellings(self, metric: str) -> Sequence[str]:
        """As in `metric_for_best_model`, `loss` is `eval_loss`. `train/loss` asks for the training loss."""
        if metric.startswith("train/"):
            return [metric, metric.removeprefix("train/")]
        if found := re.fullmatch(r"(eval|test)[/_](.*)", metric):
            return [f"{found[1]}_{found[2]}", f"{found[1]}/{found[2]}"]
        return [f"eval_{metric}", f"eval/{metric}", metric, f"train/{metric}"]

    def typed(self, name: str) -> str:
        if found := re.search(r"(?<![^/])(eval|test)[/_](.*)", name):
            return f"{found[1]}_{found[2]}"
        return f"train/{re.sub(r'^(.*/)?train/(train_)?', '', name)}"

    def logged(self, member: Member, metric: str) -> Sequence[tuple[int, float]]:
        def read(entry: Entry) -> list[tuple[int, float]]:
            return [(step, score) for (step, name), score in _history(_state(entry)).items() if name == metric]

        return member.save.memo.recall(f"history {metric}", member.entry.afresh(), read)

    def moment(self, member: Member, log: Log) -> tuple[str, int] | None:
        step = member.save.stored().step
        return ("step", step) if step is not None and "step" in log.clocks else None


def _relation(first: Member, second: Member) -> str:
    """'' if the second may follow from the first, 'overwritten' if its run saved where the first is, or 'apart'."""

    def compare(entry: Entry) -> list[str]:
        try:
            states = _state(Entry(first.entry.path, first.entry.label, entry.seen)), _state(entry)
        except BadFile:  # which fails the target, if it is needed
            return [""]
        ours, theirs = map(_history, states)
        if all(json.dumps(theirs.get(key, score)) == json.dumps(score) for key, score in ours.items()):
            return [""]
        alike = all(states[0].get(key) == states[1].get(key) for key in ("save_steps", "train_batch_size"))
        return ["overwritten" if alike else "apart"]

    return first.save.memo.recall(f"after {first.entry.path}", second.entry.afresh(), compare)[0]
