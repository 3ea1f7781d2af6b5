"""From a source's paths to the checkpoints that they stand for."""

import glob
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ckptbuild import formats
from ckptbuild.errors import BadFile, InputChanged, NoCheckpoints, Unfinished, listing, suggest
from ckptbuild.formats import files
from ckptbuild.formats.files import INDEX, SHARD, STATE, UNUSABLE, as_prefix
from ckptbuild.runs import bystanders, names, trainers
from ckptbuild.runs.names import family
from ckptbuild.runs.save import Save
from ckptbuild.storage import globs
from ckptbuild.storage.base import Stamp
from ckptbuild.storage.entries import Entry, is_url
from ckptbuild.storage.memo import Memo

_DEPTH = 5
_ONE_STEP = re.compile(r"(checkpoint|ckpt|(global_)?step)[-_]?\d+")
_EMA = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
# A backup, a file that is being downloaded, or one that is written under a name that it will not keep.
_TEMPORARY = re.compile(
    r".*(\.(tmp|temp|part|partial|incomplete|crdownload|bak\d*)|~|(\d|ckpt)_temp|_temp_[0-9a-f]{32})$|tmp-checkpoint-"
)


class Found(NamedTuple):
    saves: list[Save]  # at least one, in no particular order
    top: Entry  # the folder that their names are relative to
    kind: str  # folder, glob or outright


def stamp_of(entry: Entry) -> Stamp | None:
    """Of a checkpoint, whose path may be a prefix and no file."""
    return entry.stamp or entry.plus(INDEX).stamp


class Finder:
    """`is_derived(entry, folder)` says whether ckptbuild made it, from what is in that folder or for this build."""

    def __init__(self, root: str, memo: Memo, is_derived: Callable[[Entry, str], bool] = lambda *_: False) -> None:
        self.root = root
        self.memo = memo
        self.is_derived = is_derived

    def find(self, path: str, *, whole: bool = False) -> Found:
        """`whole` says that a folder is one checkpoint, whatever it holds."""
        if (listings := self.memo.listings) is None:
            return self._find(path, whole)
        key = path, getattr(path, "typed", ""), whole, self.is_derived
        found: Found = listings.get(key) or listings.setdefault(key, self._find(path, whole))
        return found._replace(saves=[save.copy() for save in found.saves])

    def _find(self, path: str, whole: bool) -> Found:
        entry = as_prefix(Entry.at(self.root, path))
        if globs.is_pattern(path) and not stamp_of(entry):
            scan = _Scan(self, globs.top_of(self.root, path))
            none = f"no checkpoint matches {entry}; check the pattern, which is relative to the manifest"
            return Found(scan.saves(globs.expand(self.root, path), none), scan.top, "glob")
        scan = _Scan(self, entry)
        if (kind := scan.kind(entry)) == SHARD:
            raise BadFile(entry, "it is one shard of a model", f"name its folder, {entry.parent}")
        if kind not in ("", UNUSABLE) and (whole or not scan.is_run(entry)):
            return Found([Save(entry, self.memo)], entry.afresh().parent, "outright")
        if entry.is_folder():
            scan.whole = whole
            saves = scan.saves([entry.afresh()], f"{entry}: this folder holds no checkpoint; check the path")
            own = saves[0].entry.path == entry.path
            return Found(saves, entry.afresh().parent, "outright") if own else Found(saves, entry.afresh(), "folder")
        if entry.exists():
            formats.read(entry)  # which says what it is
            raise InputChanged(entry.label)
        beside = entry.afresh().parent.names() if entry.spelled == entry.label else []
        remedy = suggest(entry.name, beside) if beside else "check the path"
        raise NoCheckpoints(entry, "no such file or folder", remedy)


class _Scan:
    """One look through a folder, or through what a glob matches."""

    def __init__(self, finder: Finder, top: Entry) -> None:
        self.memo, self.top, self.whole = finder.memo, top, False
        # An output that is named outright is meant, with all that it holds.
        self.is_derived = (lambda *_: False) if finder.is_derived(top, "") else finder.is_derived
        self.unusable: list[Entry] = []  # bystanders, unless nothing else is found
        self.holders: dict[str, Entry] = {}  # for a checkpoint that may be a part of one, the folder of the whole
        self.incomplete: dict[str, Unfinished] = {}  # by path

    def saves(self, entries: Iterable[Entry], none: str) -> list[Save]:
        found = {entry.path: entry for entry in self._among(entries, _DEPTH)}
        if not found:
            for entry in self.unusable:
                formats.read(entry)  # which says what it is
            raise NoCheckpoints(none)
        outermost = [Save(entry, self.memo) for path, entry in found.items() if os.path.dirname(path) not in found]
        for save in outermost if self.incomplete else ():
            save.damage = self.incomplete.get(save.entry.path)
        return self._joined(outermost) if self.holders else outermost

    def kind(self, entry: Entry) -> str:
        try:
            return self.memo.recall(bystanders.KIND, entry, files.kind)
        except Unfinished, InputChanged:  # it vanished, or is growing
            return ""

    def is_run(self, entry: Entry) -> bool:
        """A model's folder may also be the run that made it."""
        if not entry.is_folder() or _ONE_STEP.fullmatch(entry.name):
            return False
        numbered = names.has_label(entry.name)  # then a numbered file in it may be a part of this one checkpoint
        for child in (entry.afresh() / name for name in _labelled(entry)):
            if self.kind(child) not in ("", UNUSABLE, SHARD, STATE):
                if child.is_folder() or not numbered:
                    return True
            elif child.is_folder() and self._inside(child, 2):
                return True
        return False

    def _inside(self, folder: Entry, depth: int) -> list[Entry]:
        is_model = self.kind(folder) not in ("", UNUSABLE)  # then its own files are left alone
        every = _labelled(folder) if is_model else [name for name in folder.names() if not name.startswith(".")]

        def among(chosen: list[str]) -> list[Entry]:
            return self._among(((folder / name).afresh() for name in chosen), depth - 1, scanning=True)

        found = bystanders.scan(self.memo, folder, every, among)
        if found and not is_model and self._may_be_one(folder, found):
            self.holders |= {entry.path: folder for entry in found}
        return found

    def _may_be_one(self, folder: Entry, found: list[Entry]) -> bool:
        """Whether all that is in a folder was saved at one step."""
        if self.whole and folder.path == self.top.path:
            return True
        if any(self.holders.get(entry.path, folder).path != folder.path for entry in found):
            return False
        inner = (entry.path[len(folder.path) + 1 :] for entry in found)
        peers = folder.afresh().parent.names() if names.is_alias(folder.name) and folder.path != self.top.path else []
        if any(map(names.is_step_folder, [folder.name, *peers])) or trainers.is_save_folder(folder):
            own = {int(digits) for digits in re.findall(r"\d+", folder.name)}
            # Parts may be numbered from 0 or 1. But a folder with a bare number may be a run, such as a sweep's.
            indexes = set() if folder.name.isdecimal() else set(range(len(found) + 1))
            return not any(name.scheme.alias or _has_own_time(name, own, indexes) for name in names.parse(*inner))
        # A model beside its EMA copy, in a folder such as final/.
        has_ema = len(found) < 9 and any(_EMA.search(entry.name) for entry in found)
        return has_ema and not re.search(r"\d|/|best|last", " ".join(inner))

    def _among(self, entries: Iterable[Entry], depth: int, *, scanning: bool = False) -> list[Entry]:
        found: list[Entry] = []
        rest: list[Entry] = []
        series: set[str] = set()
        for entry in map(as_prefix, entries):
            if entry.path != self.top.path and (self.is_derived(entry, self.top.path) or _TEMPORARY.match(entry.name)):
                continue
            if is_url(entry.path) and _peers(entry.path) in series and entry.is_file():
                found.append(entry)  # it would count as one of them whatever it held, so it is not worth a request
                continue
            kind = self.kind(entry)
            if kind == SHARD:
                if not self.kind(folder := entry.parent.afresh()):
                    raise BadFile(entry, "it is one shard of a model, and its folder has no index", "copy them all")
                found.append(folder)
            elif kind not in ("", UNUSABLE, STATE) and not self.is_run(entry):
                found.append(entry)
                if is_url(entry.path) and entry.is_file():
                    series.add(_peers(entry.path))
            elif kind != STATE:
                self.unusable += [entry] * (kind == UNUSABLE)
                rest.append(entry)
        families = Counter(family(entry.name) for entry in found) if rest else {}
        numbered = {name for name in families if "#" in name}
        # Beside a series, a folder with no number mostly holds something else: logs, samples, an export.
        # One numbered file, such as vgg16.pt, is no series.
        in_run = scanning and rest and any(families[family(e.name)] > 1 or names.has_label(e.name) for e in found)
        peers = {_peers(entry.path): entry for entry in found} if any(map(Entry.is_folder, rest)) else {}
        for entry in rest:
            aside = in_run and "#" not in family(entry.name) and not self._holds_series(entry, numbered, 2)
            inner = self._inside(entry, depth) if entry.is_folder() and depth and not aside else []
            if inner and (peer := peers.get(_peers(entry.path))) and (fault := _lack(entry, inner, peer)):
                self.incomplete[entry.path], inner = fault, [entry]
            # What is named like its peers is one of them: damaged, or only just begun.
            found += inner or [entry] * (family(entry.name) in numbered and entry.exists())
        return found

    def _holds_series(self, folder: Entry, numbered: set[str], depth: int) -> bool:
        """Whether it has checkpoints that are named by their time, or like those beside it. One stands for its like."""
        if not depth or not folder.is_folder() or names.is_alias(folder.name):
            return False
        for kind, name in {family(name): name for name in folder.names() if not name.startswith(".")}.items():
            child = (folder / name).afresh()
            if "#" not in kind:
                if self._holds_series(child, numbered, depth - 1):
                    return True
            elif (family(name.removesuffix(INDEX)) in numbered or names.has_label(name)) and self._among([child], 2):
                return True
        return False

    def _joined(self, saves: list[Save]) -> list[Save]:
        """A folder takes the place of what it holds, where it or one of its peers has weights in several parts."""
        parts: dict[str, set[str]] = {}
        has_weights: dict[tuple[str, str], bool] = {}
        for save in saves:
            if holder := self.holders.get(save.entry.path):
                inner = save.entry.path[len(holder.path) + 1 :]
                key = family(holder.path), family(inner)
                if key not in has_weights:  # one stands for its like
                    has_weights[key] = bool(save.fault()) or save.facts().weights
                if has_weights[key]:
                    parts.setdefault(holder.path, set()).add(inner)
        fullest: dict[str, set[str]] = {}
        for path, inner_names in parts.items():
            fullest[_peers(path)] = max(fullest.get(_peers(path), set()), inner_names, key=len)
        result: dict[str, Save] = {}
        for save in saves:
            holder = self.holders.get(save.entry.path)
            if holder is None or len(wanted := fullest.get(_peers(holder.path), ())) < 2:
                result[save.entry.path] = save
            elif holder.path not in result:
                whole = result[holder.path] = Save(holder.afresh(), self.memo)
                if len(own := parts.get(holder.path, set())) < len(wanted):
                    lacking = listing(sorted(set(wanted) - own))
                    whole.damage = Unfinished(holder, f"it lacks {lacking}, which its peers have", "leave it out")
        return list(result.values())


def _lack(folder: Entry, inner: list[Entry], peer: Entry) -> Unfinished | None:
    """A save may have only some of the files that make its peer a checkpoint, and those may pass for one too."""
    own, theirs = folder.afresh().names(), peer.afresh().names()
    lacking = [name for name in theirs if name not in own]
    if not (lacking and names.is_step_folder(folder.name) and all(e.name in own and e.name in theirs for e in inner)):
        return None
    pattern = posixpath.join(glob.escape(folder.parent.label), re.sub(r"\d+", "*", folder.name), inner[0].name)
    remedy = f"leave it out, or take that one file of each save, as in '{pattern}'"
    return Unfinished(folder, f"it has {inner[0].name}, but lacks {listing(lacking, 2)}, which its peers have", remedy)


def _has_own_time(name: names.Name, folder: set[int], indexes: set[int]) -> bool:
    """Whether a name has a step that is none of its folder's numbers."""
    allowed = folder if name.scheme.labelled else folder | indexes
    return bool(name.time) and not name.scheme.guessed and allowed.isdisjoint(name.time)


def _peers(path: str) -> str:
    return os.path.join(os.path.dirname(path), family(os.path.basename(path)))


def _labelled(folder: Entry) -> list[str]:
    """DeepSpeed's copy of a model lies inside that model's folder. Several, with no trainer's state, are a run."""
    every = [name for name in folder.names() if names.has_label(name)]
    others = [name for name in every if not name.startswith("global_step")]
    return every if len(every) - len(others) > 1 and not trainers.is_save_folder(folder) else others
