"""What the numbers in checkpoints' paths mean, which only their peers make clear.

Paths that differ only in their numbers share a scheme. Each of its numbers tells the time, tells one run from another,
or does neither, as a score does.
"""

import glob
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

_DAY = r"20\d\d[-_]?[01]\d[-_]?[0-3]\d"
_TIME = r"[-_T +][0-2]\d(?:[-_:]?[0-5]\d){1,2}(?:\+\d\d)?(?![\da-z])"
_MOMENT = rf"{_DAY}(?:{_TIME})?(?!\d)"
_ROUND = r"\d{1,9}(?:\.\d{1,6})?[kKMB](?=steps|iter|[\W_]|$)|\d{1,3}(?:,\d{3})+(?!\d)"
_UNITS = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
_DECIMAL = r"(?:(?<=[-_=])-)?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]\d+|e\d(?![\da-f]))"
# A hash, or the name of a type or a suffix. Their digits count nothing.
_NOISE = r"(?<![^\W_])(?:(?=[\da-f]*\d[a-f])[\da-f]{7,}|(?:b?float|fp|bf|int)\d\d?|(?<=\.)(?:h|hdf|t|pt)\d)(?![^\W_])"
_NUMBER = re.compile(rf"(?=[-\da-fhipt])({_NOISE}|{_MOMENT}|{_ROUND}|{_DECIMAL}|\d+)", re.ASCII)
_WHOLE = re.compile(rf"{_MOMENT}|{_ROUND}")
_WORD = re.compile(r"[A-Z]?[^\W\dA-Z_]+|[A-Z]+(?![a-z])")

_LABELS = {
    **dict.fromkeys(("step", "globalstep", "iter", "iteration", "it", "update", "ba", "timestep"), "step"),
    **dict.fromkeys(("epoch", "ep"), "epoch"),
    **dict.fromkeys(("checkpoint", "ckpt", "chkpt", "snapshot"), "save"),
    **dict.fromkeys(("rank", "shard", "part", "of", "tp", "pp", "mp", "dp", "gpu", "worker", "layer"), "part"),
    **dict.fromkeys(("consolidated", "expert", "partition", "chunk"), "part"),
    **dict.fromkeys(("seed", "fold", "run", "exp", "experiment", "version", "v", "trial", "job", "split"), "setting"),
    **dict.fromkeys(("lr", "wd", "bs", "dropout", "alpha", "beta", "stage", "phase", "task", "member"), "setting"),
    **dict.fromkeys(("acc", "accuracy", "loss", "score", "wer", "cer", "bleu", "ppl", "reward", "map", "top"), "score"),
}
_ALIASES = {"last", "best", "latest", "final"}
# These do not tell one series from another.
_PLAIN = {"model", "global", "weights", "state", "dict", "pt", "pth", "tar", "bin", "safetensors", "keras", "npz"}
_PLAIN |= {"zip", "nemo"}
_PLAIN |= {"val", "valid", "validation", "train", "eval", "test", "nan", "inf", *_ALIASES}
# These tell apart models that have the same tensors, and the networks that are trained together.
VARIANTS = {"ema", "swa", "avg", "averaged", "teacher", "target", "pretrained", "init"}
_NETWORKS = {"generator", "discriminator", "g", "d", "actor", "critic", "student", "encoder", "decoder"}


class Scheme(NamedTuple):
    clocks: dict[str, int]  # which of a path's numbers is its step, its epoch, or a number that grows with them
    identity: tuple[int, ...]  # the numbers that tell one run from another
    parts: tuple[int, ...]  # those that tell one piece of a checkpoint from another
    words: frozenset[str]  # the words that do either
    depth: int  # how many folders lie above the first name that tells the time
    labelled: bool  # whether a word says that a number tells the time
    alias: bool  # whether it is named as a copy would be: best, last
    guessed: bool  # whether neither a word nor a peer says so
    bare: bool  # whether a number varies that has no label, and is not known to tell runs apart
    constant: frozenset[int]  # the numbers that are the same in each path, and tell no time


class Name(NamedTuple):
    text: str
    pieces: list[str]  # the text before each number, the number, and so on
    scheme: Scheme

    def number(self, clock: str) -> int | None:
        index = self.scheme.clocks.get(clock)
        return None if index is None else _whole(self.pieces[2 * index + 1])

    @property
    def time(self) -> list[int]:
        return [_whole(self.pieces[2 * index + 1]) for index in self.scheme.clocks.values()]

    @property
    def is_numbered(self) -> bool:
        """Whether it is surely named for its place in a series."""
        return bool(self.scheme.clocks) and not (self.scheme.alias or self.scheme.guessed)

    @property
    def folder(self) -> str:
        return "/".join(self.text.split("/")[: self.scheme.depth]) if self.scheme.depth else ""

    @property
    def series(self) -> tuple[str, frozenset[str], tuple[str, ...]]:
        """Equal for the checkpoints of one run."""
        return self.folder, self.scheme.words, tuple([self.pieces[2 * i + 1] for i in self.scheme.identity])

    def without_clocks(self) -> Name:
        """As a name whose number is only a part of it, as in model_2."""
        return self._replace(
            scheme=self.scheme._replace(clocks={}, bare=False, identity=tuple(self.scheme.clocks.values()))
        )

    def pattern(self, clock: str = "*") -> str:
        """A glob for its like at other steps, with `clock` for each number that tells the time."""
        scheme, text = self.scheme, glob.escape(self.pieces[0])
        for index, (number, after) in enumerate(zip(self.pieces[1::2], self.pieces[2::2], strict=True)):
            fixed = index in scheme.identity or index in scheme.constant or text.count("/") < scheme.depth
            text += (number if fixed else clock if index in scheme.clocks.values() else "*") + glob.escape(after)
        return re.sub(r"\*+", "*", text)

    def regexes(self, clock: str) -> list[str]:
        """For a source's `step`, the shortest first."""
        place = 2 * self.scheme.clocks[clock] + 1
        loose = [r"[-+.\w]+?" if index % 2 else re.escape(piece) for index, piece in enumerate(self.pieces)]
        before, after = self.pieces[place - 1].rpartition("/")[2], self.pieces[place + 1].partition("/")[0]
        whole = [*loose[:place], r"(\d+)", *loose[place + 1 :], "$"]
        return [rf"{re.escape(before)}(\d+)", rf"(\d+){re.escape(after)}", "".join(whole)]


def _whole(text: str) -> int:
    if text.isdecimal():
        return int(text)
    if text[-1] in _UNITS:
        return round(float(text[:-1]) * _UNITS[text[-1]])
    return int(re.sub(r"\D", "", text))


def _is_whole(text: str) -> bool:
    return text.isdecimal() or _WHOLE.fullmatch(text) is not None


@lru_cache(maxsize=16)  # many targets may read one run
def parse(*paths: str) -> list[Name]:
    # What follows a date is a time of day only if it can be one in each path: 1500 can, 2500 cannot.
    timeless = re.search(rf"{_DAY}(?!{_TIME})[-_]\d", "\n".join(paths))
    number = re.compile(_NUMBER.pattern.replace(_MOMENT, rf"{_DAY}(?!\d)"), re.ASCII) if timeless else _NUMBER
    split = [number.split(path) for path in paths]
    templates = [(*pieces[::2], *map(_is_whole, pieces[1::2])) for pieces in split]
    peers: dict[object, list[list[str]]] = {}
    for template, pieces in zip(templates, split, strict=True):
        peers.setdefault(template, []).append(pieces)
    schemes = {template: _scheme(rows) for template, rows in peers.items()}
    return [Name(path, pieces, schemes[key]) for path, pieces, key in zip(paths, split, templates, strict=True)]


def family(name: str) -> str:
    """The name without its numbers."""
    return re.sub(r"-?\d+(\.\d+)?(e[-+]?\d+)?", "#", name)


@lru_cache(maxsize=4096)
def has_label(name: str) -> bool:
    """Whether a word in it says that a number in it tells the time."""
    return parse(name)[0].scheme.labelled


def is_alias(name: str) -> bool:
    return not _ALIASES.isdisjoint(words(name))


def is_plain(name: str) -> bool:
    """Whether no word in it names a model's role, a setting or a part."""
    return not any(w in VARIANTS or w in _NETWORKS or _label(w) in ("setting", "part") for w in words(name))


def is_step_folder(name: str) -> bool:
    return name.isdecimal() or has_label(name)


def words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def _label(word: str) -> str:
    return _LABELS.get(word) or _LABELS.get(word.removesuffix("s"), "")


class _Column(NamedTuple):
    place: int
    depth: int
    label: str  # what the word beside it makes it; 'score' for any fraction that is no setting
    word: str
    values: list[int]  # none for what is no whole number
    distinct: int  # how many different values it has
    attached: bool  # to the end of a word, as in resnet50

    @property
    def is_bare(self) -> bool:
        """Whether it varies, and no word says what it is."""
        return self.distinct > 1 and not self.label

    @property
    def clock(self) -> str:
        return self.label if self.label in ("step", "epoch") else "number" + f" after '{self.word}'" * bool(self.word)


def _columns(rows: Sequence[list[str]]) -> list[_Column]:
    texts, columns, depth = rows[0][::2], [], 0
    for index, (before, after) in enumerate(pairwise(texts)):
        depth += before.count("/")
        near = [word for word in words(re.sub(r".*(/|[\W_]{3})", "", before)) if word not in _ALIASES]
        word, whole = near[-1] if near else "", _is_whole(rows[0][2 * index + 1])
        label, unit = _label(word), re.match(r"[-_]?([A-Za-z]+)(.?)", after)
        followed = index + 2 < len(texts)
        if unit and _label(unit[1].lower()) in ("step", "epoch") and not (followed and unit.end() == len(after)):
            word, label = (word, label) if label in ("step", "epoch") else (unit[1].lower(), _label(unit[1].lower()))
        if label == "save" and followed and after == "_" and _is_whole(rows[0][2 * index + 3]):
            word = label = ""  # fairseq's checkpoint_7_12000 has an epoch and a step, and the label fits neither
        if word == "v" and not followed and "/" not in after and index:
            label = "score"  # a name that was taken gets -v1
        label = label if whole or label == "setting" else "score"
        values = [_whole(row[2 * index + 1]) for row in rows] if whole else []
        columns.append(_Column(index, depth, label, word, values, len(set(values)), before[-1:].isalpha()))
    return columns


def _scheme(rows: Sequence[list[str]]) -> Scheme:
    columns, segments = _columns(rows), "#".join(rows[0][::2]).split("/")
    labelled = _labelled(columns)
    timed = labelled or _likeliest(columns, alone=len(rows) == 1)
    depth = _depth(timed[-1], columns, segments) if timed else len(segments) - 1
    columns, timed = ([column for column in some if column.depth >= depth] for some in (columns, timed))
    clocks = {column.clock: column.place for column in timed}
    identity = [column.place for column in columns if column.label in ("setting", "part")]
    times = list(zip(*(column.values for column in timed), strict=True))
    for column in (column for column in columns if column.is_bare and column not in timed):
        if column.distinct == len(rows) == len(set(times)):
            if not labelled:  # either may be the step, so they must agree
                clocks[f"number {column.place + 1}"] = column.place
        elif not _grows(column.values, times):
            identity.append(column.place)
    every = words(" ".join(segments[depth:]))
    scores = {column.word for column in columns if column.label == "score" and column.word in every[1:]} - {"ema"}
    return Scheme(
        clocks=clocks,
        identity=tuple(identity),
        parts=tuple(column.place for column in columns if column.label == "part"),
        words=frozenset(word for word in every if word not in _PLAIN and not _label(word) and word not in scores),
        depth=depth,
        labelled=bool(labelled),
        alias=not _ALIASES.isdisjoint(every),
        guessed=len(rows) == 1 and not labelled,
        bare=any(column.is_bare and column.place not in identity for column in columns),
        constant=frozenset(c.place for c in columns if c.distinct == 1 and c.label != "score" and c not in timed),
    )


def _labelled(columns: Sequence[_Column]) -> list[_Column]:
    """Those that a word says tell the time. A constant before a number that varies is a setting: epochs100_model_3."""
    timed = [column for column in columns if column.label in ("step", "epoch", "save")]
    if moving := [column for column in timed if column.distinct > 1]:
        return [column for column in timed if column.depth >= moving[0].depth]
    return [] if timed and any(column.is_bare for column in columns[timed[-1].place :]) else timed


def _likeliest(columns: Sequence[_Column], *, alone: bool) -> list[_Column]:
    """The number that varies most, in the innermost name that has one. With no peers, the last that stands apart."""
    if bare := [column for column in columns if column.is_bare]:
        return [max(bare, key=lambda column: (column.depth, column.distinct))]
    return [column for column in columns if alone and not column.label and not column.attached][-1:]


def _grows(values: Sequence[int], times: Sequence[tuple[int, ...]]) -> bool:
    """Whether each time has one value, and no later time has a smaller one."""
    pairs = pairwise(sorted(zip(times, values, strict=True)))
    return all(a[1] == b[1] or (a[1] < b[1] and a[0] != b[0]) for a, b in pairs)


def _depth(last: _Column, columns: Sequence[_Column], segments: Sequence[str]) -> int:
    """A folder above the step tells the time too if it repeats it, or says only that: epoch3, unlike lr3_epochs20."""
    depth = last.depth
    for upper in range(depth - 1, -1, -1):
        own = [column for column in columns if column.depth == upper]
        only_time = all(word in _PLAIN or _LABELS.get(word) in ("step", "epoch") for word in words(segments[upper]))
        if len(own) == 1 and only_time and own[0].label in ("step", "epoch") and own[0].label != last.label:
            depth = upper
        if last.distinct > 1 and any(column.values == last.values for column in own):
            depth = upper
    return depth
