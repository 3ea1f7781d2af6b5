"""Building again whenever something may have changed."""

import gc
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import watchfiles

from ckptbuild.api import builds
from ckptbuild.engine.outcome import Listener
from ckptbuild.engine.schedule import Failures
from ckptbuild.engine.target import Settings
from ckptbuild.engine.workspace import FOLDER
from ckptbuild.errors import UsageError
from ckptbuild.manifest.load import Manifest
from ckptbuild.storage import globs
from ckptbuild.storage.entries import resolve

# Logs grow all the time, so they are looked at only once in each interval.
_CAN_WAIT = re.compile(rf"{re.escape(FOLDER)}|(\.(log|out|err|txt|csv|tsv|jsonl|wandb)|tfevents[^/]*)$")


def watch(
    read: Callable[[], Manifest],
    names: Sequence[str],
    settings: Settings,
    listener: Listener,
    interval: float,
    poll: bool,
) -> Iterator[str | None]:
    """Yield after each round what is wrong with the manifest, if anything, for ever.

    A round follows a file event, or else comes after `interval` seconds. A round with nothing to do is cheap, and
    so covers what sends no events: network filesystems, object stores, folders that do not exist yet.
    """
    settings, failures = settings._replace(keep_going=True, interval=interval), Failures()
    watched: list[str] = []
    changes = _changes(watched, interval)
    while True:
        try:
            manifest = read()
            builds.run(manifest, names, settings, listener, failures)
        except UsageError as error:
            yield str(error)
        else:
            yield None
            if not poll and (places := _places(manifest)) != watched:
                watched, changes = places, _changes(places, interval)
        settings = settings._replace(force=False)
        gc.collect()  # which closes the round's files, or the trainer's deletions would free no space
        next(changes)


def _places(manifest: Manifest) -> list[str]:
    patterns = {pattern for rule in manifest.targets.values() for pattern in rule.paths()}
    return sorted(
        filter(os.path.exists, {resolve(manifest.home.root, globs.fixed_part(pattern)) for pattern in patterns})
    )


def _changes(places: list[str], interval: float) -> Iterator[object]:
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
                if not batch or time.monotonic() >= due or not all(_CAN_WAIT.search(path) for _, path in batch):
                    yield None
                    due = time.monotonic() + interval
    while True:
        time.sleep(interval)
        yield None
