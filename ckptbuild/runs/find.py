"""From a source's paths to the checkpoints that they stand for."""

import os
import re
from collections.abc import Callable, Iterable, Iterator

from ckptbuild import formats
from ckptbuild.errors import InputChanged, NoCheckpoints, Unfinished, suggest
from ckptbuild.runs import steps
from ckptbuild.runs.member import Member, Source
from ckptbuild.storage import globs
from ckptbuild.storage.base import Stamp
from ckptbuild.storage.entries import Entry
from ckptbuild.storage.memo import Memo

_DEPTH = 5
_DIGITS = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")
_ONE_STEP = re.compile(r"(checkpoint|ckpt|(global_)?step)[-_]?\d+")
_V1_SHARD = re.compile(r"(.+)(?<!\.data)-\d{5}-of-(\d{5})")
# A file that is being downloaded, or written under a name that it will not keep.
_TEMPORARY = re.compile(
    r".*(\.(tmp|temp|part|partial|incomplete|crdownload)|~|(\d|ckpt)_temp|_temp_[0-9a-f]{32})$|tmp-checkpoint-"
)


def family(entry: Entry, *, whole_path: bool = False) -> str:
    """The name without its numbers, which the checkpoints of one run share."""
    return _DIGITS.sub("#", entry.label if whole_path else entry.name)


def stamp_of(entry: Entry) -> Stamp | None:
    """Of a checkpoint, which may be a TensorFlow prefix and no file."""
    return entry.stamp or entry.plus(".index").stamp


class Finder:
    def __init__(
        self, root: str, source: Source, memo: Memo, is_own: Callable[[Entry], bool] = lambda _: False
    ) -> None:
        self.root = root
        self.source = source
        self.memo = memo
        self.is_own = is_own
        self.unusable: list[Entry] = []  # bystanders, unless nothing else is found

    def members(self, path: str) -> list[Member]:
        """What one path of the source stands for: at least one checkpoint, in no particular order."""
        entry = _as_prefix(Entry.at(self.root, path))
        if globs.is_pattern(path) and not stamp_of(entry):
            found = self._among(globs.expand(self.root, path), _DEPTH)
            if not found:
                self._explain()
                raise NoCheckpoints(
                    f"no checkpoint matches {entry}; check the pattern, which is relative to the manifest"
                )
        elif self._format(entry) and not self._is_run(entry):
            return [Member(entry, self.source, self.memo, outright=True)]
        elif entry.is_folder():
            # An output that is named outright is meant, with all that it holds.
            finder = Finder(self.root, self.source, self.memo) if self.is_own(entry) else self
            if not (found := finder._inside(entry, _DEPTH)):
                finder._explain()
                raise NoCheckpoints(f"{entry}: this folder holds no checkpoint; check the path")
        elif entry.exists():
            formats.read(entry)  # which says what it is
            raise InputChanged(entry.label)
        else:
            beside = entry.afresh().parent.names()
            raise NoCheckpoints(
                f"{entry}: no such file or folder; {suggest(entry.name, beside) if beside else 'check the path'}"
            )
        paths = {entry.path: entry for entry in found}
        outermost = (entry for path, entry in paths.items() if os.path.dirname(path) not in paths)
        return [Member(entry, self.source, self.memo) for entry in outermost]

    def _explain(self) -> None:
        for entry in self.unusable:
            formats.read(entry)

    def _format(self, entry: Entry) -> str:
        try:
            name = self.memo.recall("format", entry, formats.identify)
        except (Unfinished, InputChanged):  # it vanished, or is growing
            return ""
        if name == "unusable":
            self.unusable.append(entry)
            return ""
        return name

    def _is_run(self, entry: Entry) -> bool:
        """A model's folder may also be the run that made it."""
        if not entry.is_folder() or _ONE_STEP.fullmatch(entry.name):
            return False
        children = (
            entry / name for name in entry.names() if steps.has_label(name) and not name.startswith("global_step")
        )
        numbered = steps.has_label(entry.name)  # then a numbered file in it may be a part of this one checkpoint
        return any(self._format(child.afresh()) and (child.is_folder() or not numbered) for child in children)

    def _inside(self, folder: Entry, depth: int) -> list[Entry]:
        names = [name for name in folder.names() if not name.startswith(".")]
        if self._format(folder):  # leave the final model's own files alone
            names = [name for name in names if steps.has_label(name)]
        return self._among(((folder / name).afresh() for name in names), depth - 1, scanning=True)

    def _among(self, entries: Iterable[Entry], depth: int, *, scanning: bool = False) -> list[Entry]:
        found: list[Entry] = []
        rest: list[Entry] = []
        for entry in map(_as_prefix, entries):
            if not self.is_own(entry) and not _TEMPORARY.match(entry.name):
                (found if self._format(entry) and not self._is_run(entry) else rest).append(entry)
        numbered = {name for name in map(family, found) if "#" in name} if rest else set()
        return [*found, *self._below(rest, numbered, depth, scanning)]

    def _below(self, entries: list[Entry], numbered: set[str], depth: int, scanning: bool) -> Iterator[Entry]:
        for entry in entries:
            # Beside numbered checkpoints, a folder with no number holds something else: logs, samples, an export.
            aside = scanning and bool(numbered) and "#" not in family(entry)
            inner = self._inside(entry, depth) if entry.is_folder() and depth and not aside else []
            yield from inner
            if not inner and family(entry) in numbered and entry.exists():
                yield entry  # named like its peers, so it is one of them: damaged, or only just begun


def _as_prefix(entry: Entry) -> Entry:
    """A TensorFlow checkpoint goes by the prefix of its files."""
    if entry.path.endswith(".index") and entry.is_file():
        return Entry(entry.path.removesuffix(".index"), entry.label.removesuffix(".index"))
    if shard := _V1_SHARD.fullmatch(entry.name):
        first = entry.afresh().parent / f"{shard[1]}-00000-of-{shard[2]}"
        if formats.identify(first) == "tf_checkpoint":  # data sets are sharded under such names too
            return (entry.parent / shard[1]).afresh()
    return entry
