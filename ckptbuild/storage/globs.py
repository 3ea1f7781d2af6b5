"""Glob patterns, over any store."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from ckptbuild import environment
from ckptbuild.storage.entries import Entry, is_url, resolve

_MAGIC = re.compile(r"[*?]|\[.+\]")


def is_pattern(path: str) -> bool:
    return _MAGIC.search(path) is not None


def fixed_part(pattern: str) -> str:
    """The folders before the first wildcard."""
    parts = pattern.split("/")
    fixed = next((index for index, part in enumerate(parts) if is_pattern(part)), len(parts))
    return "/".join(parts[:fixed]) or ("/" if fixed else "")


def _wild_parts(pattern: str) -> list[str]:
    return [part for part in pattern[len(fixed_part(pattern)) :].split("/") if part not in ("", ".")]


def top_of(root: str, pattern: str) -> Entry:
    """The folder that all matches lie in."""
    top = Entry.at(root, fixed_part(pattern) or ".")
    return _as_typed(top, top, pattern)


def expand(root: str, pattern: str) -> list[Entry]:
    """What matches, sorted. `**` spans folders, and hidden names match only a pattern that starts with a dot."""
    top = Entry.at(root, fixed_part(pattern) or ".")
    found = {entry.path: entry for entry in _match(top, _wild_parts(pattern))}
    return [_as_typed(found[path], top, pattern) for path in sorted(found)]


def _as_typed(match: Entry, top: Entry, pattern: str) -> Entry:
    """A match with the label that the typed pattern gives it."""
    if not isinstance(pattern, environment.Filled):
        return match.afresh()
    typed = fixed_part(pattern.typed)
    if is_pattern(environment.expand(typed)):  # the wildcard is in a value
        typed = pattern.typed + "/.." * len(_wild_parts(pattern))
    values = {name: os.environ[name] for name in environment.names(pattern.typed)}
    below = match.path.removeprefix(top.path).lstrip("/" + os.sep)
    return Entry(
        match.path, "/".join(filter(None, [typed.removeprefix("./"), environment.masked(below, values)])) or "."
    )


def wildcard_texts(root: str, pattern: str) -> list[str]:
    """For each match, the text from the first wildcard to the last. A pattern that ends in / matches only folders."""
    wildcards = list(_MAGIC.finditer(pattern))
    head = pattern[len(fixed_part(pattern)) : wildcards[0].start()].lstrip("/") if wildcards else ""
    tail = pattern[wildcards[-1].end() :].rstrip("/") if wildcards else ""
    top = top_of(root, pattern).path
    found = (entry for entry in expand(root, pattern) if entry.is_folder() or (entry.exists() and pattern[-1] != "/"))
    return [entry.path[len(top) + 1 :].removeprefix(head).removesuffix(tail) or entry.name for entry in found]


def reach(root: str, pattern: str) -> Callable[[str], bool]:
    """Whether a path that may not exist yet matches, lies in a match, or is a folder that a match could lie in."""
    top, parts = resolve(root, fixed_part(pattern) or ".") + os.sep, _wild_parts(pattern)

    def reaches(names: list[str], parts: list[str], last: str, spanning: bool = False) -> bool:
        if not parts or not names:
            return not parts or (not spanning and parts[0] != "**" and "." not in last)
        if parts[0] == "**":
            return reaches(names, parts[1:], last, True) or reaches(names[1:], parts, last, True)
        return fnmatch.fnmatch(names[0], parts[0]) and reaches(names[1:], parts[1:], last, spanning)

    return lambda path: path.startswith(top) and reaches(names := path[len(top) :].split(os.sep), parts, names[-1])


def _likely_folders(entry: Entry) -> list[str]:
    """A local listing tells which names are plain files, with no call for each."""
    if not is_url(entry.path) and entry.is_folder():
        with suppress(FileNotFoundError), os.scandir(entry.path) as listing:
            return [one.name for one in listing if not one.is_file(follow_symlinks=False)]
    return entry.names()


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
        for name in _likely_folders(entry):
            if not name.startswith(".") and (entry / name).is_folder():
                yield from _match(entry / name, parts, (*above, entry.stamp))
    elif (entry / part).exists():  # also a real name with brackets, which is meant as typed
        yield from _match(entry / part, rest)
    elif is_pattern(part):
        for name in fnmatch.filter(entry.names(), part):
            if part.startswith(".") or not name.startswith("."):
                yield from _match(entry / name, rest)
