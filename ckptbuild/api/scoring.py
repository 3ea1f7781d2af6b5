"""Finds the scores that a run has, without being told their names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptbuild.errors import Error
from ckptbuild.progress import Progress
from ckptbuild.runs import scores
from ckptbuild.runs.member import Member
from ckptbuild.runs.save import Save
from ckptbuild.runs.scores.logs import Logs, around
from ckptbuild.runs.select import MODES, has_word, usual_mode
from ckptbuild.storage.entries import Entry

_HELD_OUT = "fitness|eval|val|valid|validation|dev|test"
# The best so far is about the run, and the rest are settings.
_NOT_SCORES = "best|scale|scaler|weight|args|config|cfg|hyper|hparams|iterations"
_IN_PATH = re.compile(rf"(?<![a-z])((?:(?:{_HELD_OUT}|train)[-_/]?)?(?:{'|'.join(MODES.values())}))[-_=:]?-?\d+\.\d")
_MOST_TRIED = 12


class Score(NamedTuple):
    name: str
    mode: str  # min or max, by what such a name usually means
    file: Entry | None  # the metrics file that the source must name for it
    values: dict[Save, float]
    origins: list[str]
    is_sure: bool  # that no other reading of the log fits


def find(root: str, members: Sequence[Member]) -> list[Score]:
    """The scores of the sound members of one run, the best to choose by first."""
    if not members:
        return []
    own = [name for m in members for name in (*m.save.facts().metrics, *_IN_PATH.findall(m.entry.spelled))]
    with suppress(Error):
        named = members[0].source.metrics
        every = [scores.given_logs(root, members[0])] if named else dict.fromkeys(scores.nearby_logs(members).values())
        own += (name for logs in every for name in logs.names())
    own = list(map(members[-1].save.trainer.typed, own))
    found = list(_measured(root, members, own, None))
    for file in () if members[0].source.metrics else _tables(members[-1]):
        with suppress(Error):  # it was only a guess that this is a metrics file
            known = {*(score.name for score in found), *members[-1].save.facts().metrics}
            names = [name for name in Logs(members[0].save.memo, [file]).names() if name not in known]
            found += _measured(root, members, names, file)
    return sorted(found, key=lambda score: _rank(score.name))


def is_score(name: str) -> bool:
    return bool(usual_mode(name)) and not has_word(_NOT_SCORES, name)


def _rank(name: str) -> tuple[bool, bool, bool]:
    return not has_word(_HELD_OUT, name), name != "fitness", has_word("train", name)


def _measured(root: str, members: Sequence[Member], names: Sequence[str], file: Entry | None) -> Iterator[Score]:
    modes = {name: mode for name in names if is_score(name) and (mode := usual_mode(name))}
    if file:
        source = members[0].source._replace(metrics=[file.path])
        members = [member._replace(run=member.run._replace(source=source)) for member in members]
    seen = []
    for name in sorted(modes, key=_rank)[:_MOST_TRIED]:
        with suppress(Error), Progress().active():
            found = scores.measure(root, members, name)
            if found.values and found.values not in seen:  # two names may mean one series
                seen.append(found.values)
                yield Score(name, modes[name], file, found.values, found.origins, not found.rivals)


def _tables(member: Member) -> Iterator[Entry]:
    """The tables in the folders from a checkpoint up to the run's."""
    folder, top = member.entry.afresh(), around(member.run.top.afresh())
    while folder.path.startswith(top.path) and folder.path != top.path:
        folder = folder.parent
        yield from (folder / name for name in folder.names() if name.lower().endswith((".csv", ".tsv", ".jsonl")))
