"""A folder with many files that are no checkpoints, such as samples. Each costs a no-op one `stat`, and little else.

The memo has an entry for each file's kind. Those of bystanders are replaced by one entry, with a number for each.
"""

import os
from collections.abc import Callable

from ckptbuild.runs.names import family
from ckptbuild.storage.entries import Entry, is_url
from ckptbuild.storage.memo import Memo

KIND = "kind"  # the memo's topic; its value is '' for what is in no known format
_MANY = 32


def scan(memo: Memo, folder: Entry, names: list[str], among: Callable[[list[str]], list[Entry]]) -> list[Entry]:
    """`among(names)`, which finds the checkpoints. It is not given the unchanged files that were none before."""
    if len(names) < _MANY or is_url(folder.path):
        return among(names)
    key, prefix = f"bystanders {folder.path}", os.path.join(folder.path, "")
    known: dict[str, int] = memo.get(key) or {}
    same = {name: known[name] for name in names if name in known and known[name] == _mark_now(prefix + name)}
    others = [name for name in names if name not in same]
    found = among(others)
    # What is named like a checkpoint is a damaged one, so it must be heard of.
    series = {family(entry.name) for entry in found}
    ends = tuple(one.rpartition("#")[2] for one in series)
    if kin := [name for name in same if name.endswith(ends) and family(name) in series]:
        found = among(sorted(others + kin))
    for name in others:
        kind, stamps = memo.entries.get(f"{KIND} {prefix}{name}", (None, {}))
        if kind == "" and len(stamps) == 1 and (stamp := stamps.get(prefix + name)) and not stamp[0]:
            same[name] = hash(tuple(stamp[1:]))
            del memo.entries[f"{KIND} {prefix}{name}"]
    if same != known:
        memo.put(key, same, {})
    return found


def _mark_now(path: str) -> int | None:
    """The hash of a file's stamp. Making a `Stamp` would take as long as the call itself."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))
