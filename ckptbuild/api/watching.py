"""Building again whenever something may have changed."""

import gc
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import starmap

import watchfiles

from ckptbuild.api import builds
from ckptbuild.engine.outcome import Listener
from ckptbuild.engine.schedule import Failures
from ckptbuild.engine.target import Settings
from ckptbuild.engine.workspace import FOLDER
from ckptbuild.errors import UsageError
from ckptbuild.manifest.load import Manifest
from ckptbuild.storage import entries, globs
from ckptbuild.storage.base import Stamp
from ckptbuild.storage.entries import Seen, resolve

_LOG = re.compile(r"(\.(log|out|err|txt|csv|tsv|jsonl|wandb)|tfevents[^/]*|\b(log|stdout|stderr))$")
_IDLE_SHARE = 0.01  # of a core, for the rounds that follow no change but a log's growth
_LONGEST_SECONDS = 60.0


def watch(
    read: Callable[[], Manifest],
    names: Sequence[str],
    settings: Settings,
    listener: Listener,
    interval: float,
    poll: bool,
) -> Iterator[str | None]:
    """Yield after each round what is wrong with the manifest, if anything, for ever.

    A round follows a file event, or else comes after `interval` seconds. The timer covers what sends no events: network
    filesystems, object stores, folders that do not exist yet. Where rounds are costly, as with a long log of scores, it
    only compares stamps, and the rounds come ever less often until one of those differs.
    """
    settings = settings._replace(keep_going=True, interval=interval)
    failures: Failures = {}
    watched: list[str] = []
    changes, prompted, patience = _changes(watched, interval), True, 0.0
    while True:
        began, problem = time.process_time(), None
        with entries.noting() as seen:
            try:
                manifest = read()
                builds.run(manifest, names, settings, listener, failures)
                if not poll and (places := _places(manifest)) != watched:
                    watched, changes = places, _changes(places, interval)
            except UsageError as error:
                problem = str(error)
        settings = settings._replace(force=False)
        gc.collect()  # which closes the round's files, or the trainer's deletions would free no space
        affordable = min((time.process_time() - began) / _IDLE_SHARE, _LONGEST_SECONDS)
        patience = 0.0 if prompted else min(2 * patience + interval, affordable)
        yield problem
        due = time.monotonic() + patience
        while not (prompted := next(changes) or _differs(seen)) and time.monotonic() < due:
            pass


def _differs(seen: Seen) -> bool:
    """Whether a file has changed, other than a log that has grown. Only a round can tell for a URL."""

    def differs(path: str, old: Stamp | None) -> bool:
        if (new := entries.stamp_at(path)) == old:
            return False
        return not (old and new and new.identity == old.identity and new.size > old.size and _LOG.search(path))

    with suppress(OSError):
        return any(map(entries.is_url, seen)) or any(starmap(differs, seen.items()))
    return True


def _places(manifest: Manifest) -> list[str]:
    patterns = {pattern for rule in manifest.targets.values() for pattern in rule.paths()}
    return sorted(
        filter(os.path.exists, {resolve(manifest.home.root, globs.fixed_part(pattern)) for pattern in patterns})
    )


def _changes(places: list[str], interval: float) -> Iterator[bool]:
    """Yields True for a file event, and False after `interval` seconds with none but those of logs."""
    if places:
        # Past the system's limit on watches, or once a watched folder is gone, the timer alone is left.
        with suppress(OSError, RuntimeError):
            events = watchfiles.watch(
                *places,
                watch_filter=None,
                debounce=200,
                step=20,
                rust_timeout=max(1, round(interval * 1000)),
                yield_on_timeout=True,
                ignore_permission_denied=True,
            )
            due = time.monotonic() + interval
            for batch in events:
                prompt = any(FOLDER not in path and not _LOG.search(path) for _, path in batch)
                if prompt or not batch or time.monotonic() >= due:
                    yield prompt
                    due = time.monotonic() + interval
    while True:
        time.sleep(interval)
        yield False
