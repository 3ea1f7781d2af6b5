"""The digests of inputs at URLs, kept in the cache by the versions of their objects, as the memo keeps them here.

So a cache is asked without a download. No path is stored, since one may hold a value from the environment.
"""

from collections.abc import Sequence
from typing import Any

from ckptbuild.engine.target import Input
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Seen, is_url, store_of
from ckptbuild.storage.memo import Memo
from ckptbuild.storage.prefixes import common_prefix


def remote(inputs: Sequence[Input]) -> list[Input]:
    return [item for item in inputs if item.measure and is_url(item.entry.path)]


def key(inputs: Sequence[Input]) -> str:
    return digests.of_value([item.key for item in inputs])


def describe(inputs: Sequence[Input]) -> list[Any]:
    """For each measured input, its digest and the stamps of all that was seen through it."""
    return [
        [item.digest, [[*_edit(item.entry.path, path), stamp] for path, stamp in sorted(item.entry.seen.items())]]
        for item in inputs
    ]


def _edit(start: str, path: str) -> tuple[int, str]:
    """How much of `start` to keep, and what to add, to get `path`."""
    kept = len(common_prefix([start, path]))
    return kept, path[kept:]


def adopt(inputs: Sequence[Input], described: Sequence[Any], memo: Memo) -> None:
    """Give its digest to each input whose objects are still as described."""
    for item, (digest, stamps) in zip(inputs, described, strict=False):
        store = store_of(item.entry.path)
        now: Seen = {}
        for kept, rest, stamp in stamps:
            path = item.entry.path[:kept] + rest
            if not is_url(path) or store_of(path) is not store:
                break
            now[path] = item.entry.seen[path] if path in item.entry.seen else store.stamp(path)
            if now[path] != (stamp and tuple(stamp)):
                break
        else:
            item.entry.seen.update(now)
            item.digest = digest
            memo.put(item.key, digest, item.entry.seen)
