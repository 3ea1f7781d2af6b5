"""Finds the scores that a run has, without being told their names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from ckptbuild.errors import Error
from ckptbuild.runs import scores
from ckptbuild.runs.member import Member
from ckptbuild.storage.entries import Entry

_MODES = {
    "min": "loss|err|error|ppl|perplexity|nll|wer|cer|mse|rmse|mae|fid",
    "max": r"acc|accuracy|top\d|f1|bleu|rouge\w*|auc|auroc|map|m?iou|dice|psnr|ssim|precision|recall|reward",
}
_HELD_OUT = "eval|val|valid|validation|dev|test"
# The best so far is about the run, and the rest are settings.
_NOT_SCORES = "best|scale|scaler|weight|args|config|cfg|hyper|hparams"
_IN_PATH = re.compile(rf"(?<![a-z])((?:(?:{_HELD_OUT}|train)[-_/]?)?(?:{'|'.join(_MODES.values())}))[-_=:]?-?\d+\.\d")
_HEADER_BYTES = 4096
_MOST_TRIED = 8


class Score(NamedTuple):
    name: str
    mode: str  # min or max, by what such a name usually means
    file: Entry | None  # the metrics file that holds it, if the checkpoints do not
    values: dict[Member, float]


def find(root: str, top: Entry, members: Sequence[Member]) -> list[Score]:
    """The scores of the sound members of the run at `top`, the best to choose by first."""
    named = [Entry.at(root, path) for path in {member.source.metrics for member in members} if path]
    own = [name for member in members for name in (*member.facts()["metrics"], *_IN_PATH.findall(member.entry.label))]
    found = list(_measured(root, members, own, None))
    for file in (named or _logs(top, members[-1])) if members else ():
        with suppress(Error):  # it was only a guess that this is a metrics file
            opened = file.open()
            header = opened.read(0, min(opened.size, _HEADER_BYTES)).decode(errors="replace").partition("\n")[0]
            known = {score.name for score in found}
            found += _measured(root, members, [n for n in re.findall(r"[\w/.@-]+", header) if n not in known], file)
    return sorted(found, key=lambda score: not _has(_HELD_OUT, score.name))


def is_score(name: str) -> bool:
    return _has("|".join(_MODES.values()), name) and not _has(_NOT_SCORES, name)


def _has(words: str, name: str) -> bool:
    return re.search(rf"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE) is not None


def _measured(root: str, members: Sequence[Member], names: Sequence[str], file: Entry | None) -> Iterator[Score]:
    modes = {name: mode for name in names for mode, words in reversed(_MODES.items()) if _has(words, name)}
    likely = sorted(filter(is_score, modes), key=lambda name: not _has(_HELD_OUT, name))
    for name in likely[:_MOST_TRIED]:
        for member in members:
            member.source, member.score = member.source._replace(metrics=file.path if file else None), None
        scores.assign(root, members, name)
        if values := {member: member.score for member in members if member.score is not None}:
            yield Score(name, modes[name], file, values)


def lightning_folder(member: Member) -> Entry | None:
    """Lightning's `checkpoints` folder. Its logs lie beside it, and a `/` in a metric's name makes folders in it."""
    if member.fault() or member.facts()["trainer"] != "lightning":
        return None
    return next((folder for folder in _above(member.entry) if folder.name == "checkpoints"), None)


def _above(entry: Entry) -> Iterator[Entry]:
    folder = entry.afresh()
    while folder.parent.path != folder.path:
        folder = folder.parent
        yield folder


def _logs(top: Entry, member: Member) -> Iterator[Entry]:
    """The tables in the folders from a checkpoint up to the run's."""
    if (own := lightning_folder(member)) and own.path == top.path:
        top = own.parent
    for folder in takewhile(lambda folder: f"{folder.path}/".startswith(f"{top.path}/"), _above(member.entry)):
        yield from (folder / name for name in folder.names() if name.lower().endswith((".csv", ".tsv", ".jsonl")))
