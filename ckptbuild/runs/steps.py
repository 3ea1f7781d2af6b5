"""A checkpoint's step, which only its peers make clear."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from ckptbuild.errors import Error
from ckptbuild.runs.member import Member

# Not part of a decimal or an exponent.
_WHOLE = r"(?<!\d)(?<!\d\.)(?<!\de)(?<!\de[-+])(\d+)(?!\d|\.\d|e[-+]?\d)"
_NUMBER = re.compile(rf"(?<![-_]v){_WHOLE}")
# Suffixes, hashes, the names of types, and scores, whose digits count nothing.
_NOISE = re.compile(
    r"(\.[A-Za-z]\w*)+$|(?<![^\W_])"
    r"((?=[\da-f]*\d[a-f])[\da-f]{7,}|(b?float|fp|bf|int)\d\d?|(?i:acc|loss|score|wer|bleu|ppl)=?[\d.]*\d)(?![^\W_])"
)
_ROUND = re.compile(r"(?<![\d.])(\d{1,9}(?:\.\d{1,6})?)([kKM])(?=steps|iter|[\W_]|$)")
_MOMENT = re.compile(r"(?<!\d)20\d\d([-_]?)[01]\d\1[0-3]\d([-_T ][0-2]\d([-_:]?[0-5]\d){1,2})?(?!\d)")


def _labelled(words: str, tail: str = "") -> re.Pattern[str]:
    """The last such number in a path. A word is one that follows no letter, or is capitalised."""
    return re.compile(rf".*(?:(?<![A-Za-z])|(?=[A-Z]))(?i:{words})[-_=. ]?(\d+)(?!\d|\.\d|e[-+]?\d){tail}")


def _counted(words: str) -> re.Pattern[str]:
    return re.compile(rf".*(?<![A-Za-z=])(?<![a-z][-_]){_WHOLE}[-_]?(?i:{words})(?![a-z])")


_STEP_WORDS, _EPOCH_WORDS = "(?:global_?)?steps?|iter(?:ation)?s?|updates?", "epochs?|ep"
_STEP = (_labelled(_STEP_WORDS), _counted(_STEP_WORDS))
# fairseq's checkpoint_7_12000 has an epoch and a step, and the label fits neither.
_CHECKPOINT = (_labelled("checkpoint|ckpt|chkpt", r"(?!_\d+(?![\d.]\d))"),)
_EPOCH = (_labelled(_EPOCH_WORDS), _counted(_EPOCH_WORDS))

_Steps = list[int | None]


def _find(patterns: Sequence[re.Pattern[str]], text: str) -> int | None:
    for pattern in patterns:
        if found := pattern.match(text):
            return int(found[1])
    return None


def _spelled_out(name: str) -> str:
    """With 1.5M and 2024-01-10_13-00 each as one whole number."""
    name = _ROUND.sub(lambda found: str(round(float(found[1]) * (10**6 if found[2] == "M" else 1000))), name)
    return _MOMENT.sub(lambda found: re.sub(r"\D", "", found[0]), name)


def numbers(text: str) -> list[int]:
    return [int(found) for found in _NUMBER.findall(_NOISE.sub("", text))]


def has_label(name: str) -> bool:
    return _find((*_STEP, *_CHECKPOINT, *_EPOCH), name) is not None


def unlabelled(name: str) -> str:
    """The name without the numbers of its step and epoch."""
    for pattern in (*_STEP, *_CHECKPOINT, *_EPOCH):
        if found := pattern.match(name):
            name = f"{name[: found.start(1)]}#{name[found.end(1) :]}"
    return name


def epoch_of(member: Member) -> int | None:
    labelled = _find(_EPOCH, member.entry.spelled)
    return _stored(member, "epoch") if labelled is None else labelled


def assign(members: Sequence[Member]) -> list[Member]:
    """Set each member's step, and return in order those that have a place."""
    if not members:
        return []
    # The folders that all share say nothing about any one of them.
    labels = [member.entry.spelled for member in members]
    shared = os.path.commonprefix(labels).rfind("/") + 1  # noqa: RUF071
    names = [_spelled_out(label[shared:]) for label in labels]
    tried: list[tuple[str, _Steps]] = []
    for basis, steps in _rules(members, names):
        tried.append((basis, steps))
        if None not in steps:
            break
    sound = [index for index, member in enumerate(members) if len(tried) < 3 or member.fault() is None]
    # A damaged file has no stored step. It does not decide the rule, but its name may still give it a place.
    basis, steps = max(tried, key=lambda rule: sum(rule[1][index] is not None for index in sound))
    order: Sequence[Any] = tried[-1][1] if None not in tried[-1][1] and len(sound) < len(members) else steps
    if basis == "step" and (pairs := _within_epochs(names, steps)):
        epochs: _Steps = [epoch for epoch, _ in pairs]
        basis, order, steps = "epoch", pairs, epochs if len(set(epochs)) == len(epochs) else [None] * len(epochs)
    for member, step in zip(members, steps, strict=True):
        member.step, member.basis = step, basis
    placed = [(rank, index) for index, rank in enumerate(order) if rank is not None]
    return [members[index] for _, index in sorted(placed)]


def _within_epochs(names: Sequence[str], steps: _Steps) -> list[tuple[int, int]]:
    """Each one's epoch and step, if they are of one folder and the step starts again with each epoch."""
    if None in steps or any("/" in name for name in names) or _find(_EPOCH, names[0]) is None:
        return []
    pairs: list[Any] = [(_find(_EPOCH, name), step) for name, step in zip(names, steps, strict=True)]
    if any(epoch is None for epoch, _ in pairs):
        return []
    return pairs if any(a[0] < b[0] and a[1] >= b[1] for a, b in pairwise(sorted(pairs))) else []


def _rules(members: Sequence[Member], names: Sequence[str]) -> Iterator[tuple[str, _Steps]]:
    if spec := members[0].source.step:
        yield "", [_as_told(member, spec) for member in members]
        return
    steps = [_find(_STEP, name) for name in names]
    yield "step", steps
    yield "", [_find(_CHECKPOINT, name) if step is None else step for name, step in zip(names, steps, strict=True)]
    yield "step", [_stored(member, "step") for member in members]
    yield "epoch", [_find(_EPOCH, name) for name in names]
    found = [numbers(name) for name in names]
    columns = ([row[place] if place < len(row) else None for row in found] for place in range(max(map(len, found))))
    varying = next((column for column in columns if len(set(column) - {None}) > 1), None)
    if varying is None and sum(map(bool, found)) == 1:  # the first checkpoint of a run
        varying = [row[-1] if row else None for row in found]
    yield "", varying or [None] * len(names)
    yield "epoch", [_stored(member, "epoch") for member in members]


def _stored(member: Member, field: str) -> int | None:
    facts: Any = {} if member.fault() else member.facts()
    value: int | None = facts.get(field)
    return value


def _as_told(member: Member, spec: str) -> int | None:
    if "(" in spec:
        # The name first, so that a short pattern does not find a number in a folder above.
        found = re.search(spec, member.entry.name) or re.search(spec, member.entry.spelled)
        if found and not (found[1] or "").isdecimal():
            raise Error(f"{member.entry}: 'step' finds '{found[1]}', which is no whole number; change the regex")
        return int(found[1]) if found else None

    def stored(checkpoint: Any) -> list[int | None]:
        from ckptbuild.runs import trainers

        return [trainers.whole(trainers.lookup(trainers.stored_values(checkpoint, member.entry), spec))]

    return None if member.fault() else member.recall(f"value {spec}", stored)[0]
