"""Glob patterns, over any store."""

import fnmatch
import re
from collections.abc import Iterator

from ckptbuild.storage.entries import Entry

_MAGIC = re.compile(r"[*?]|\[.+\]")


def is_pattern(path: str) -> bool:
    return _MAGIC.search(path) is not None


def fixed_part(pattern: str) -> str:
    """The folders before the first wildcard."""
    parts = pattern.split("/")
    fixed = next((index for index, part in enumerate(parts) if is_pattern(part)), len(parts))
    return "/".join(parts[:fixed]) or ("/" if fixed else "")


def expand(root: str, pattern: str) -> list[Entry]:
    """What matches, sorted. `**` spans folders, and hidden names match only a pattern that starts with a dot."""
    fixed = fixed_part(pattern)
    parts = [part for part in pattern[len(fixed) :].split("/") if part not in ("", ".")]
    found = {entry.path: entry for entry in _match(Entry.at(root, fixed or "."), parts)}
    return [found[path].afresh() for path in sorted(found)]


def _match(entry: Entry, parts: list[str], above: tuple[object, ...] = ()) -> Iterator[Entry]:
    if not parts:
        yield entry
        return
    part, rest = parts[0], parts[1:]
    if part == "..":
        yield from _match(entry.parent, rest)
    elif part == "**":
        if entry.stamp in above:  # a link back up the tree
            return
        yield from _match(entry, rest or ["*"])
        for name in entry.names():
            if not name.startswith(".") and (entry / name).is_folder():
                yield from _match(entry / name, parts, (*above, entry.stamp))
    elif (entry / part).exists():  # also a real name with brackets, which is meant as typed
        yield from _match(entry / part, rest)
    elif is_pattern(part):
        for name in fnmatch.filter(entry.names(), part):
            if part.startswith(".") or not name.startswith("."):
                yield from _match(entry / name, rest)
