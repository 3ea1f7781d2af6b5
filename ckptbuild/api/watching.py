"""Building again whenever something may have changed."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import watchfiles

from ckptbuild.api import builds
from ckptbuild.engine.build import Failures
from ckptbuild.engine.outcome import Listener, Outcome
from ckptbuild.engine.target import Settings
from ckptbuild.engine.workspace import FOLDER
from ckptbuild.errors import UsageError
from ckptbuild.manifest.load import Manifest
from ckptbuild.storage import globs
from ckptbuild.storage.entries import resolve


def watch(
    read: Callable[[], Manifest],
    names: Sequence[str],
    settings: Settings,
    listener: Listener,
    interval: float,
    poll: bool,
) -> Iterator[list[Outcome] | UsageError]:
    """Yield each round's outcomes, or what is wrong with the manifest, for ever.

    A round follows any file event, and also `interval` seconds without one. A round with nothing to do is cheap, and
    so covers what sends no events: network filesystems, object stores, folders that do not exist yet.
    """
    settings, failures = replace(settings, keep_going=True), Failures()
    watched: list[str] = []
    changes = _changes(watched, interval)
    while True:
        try:
            manifest = read()
            yield builds.run(manifest, names, settings, listener, failures)
        except UsageError as error:
            yield error
        else:
            if not poll and (places := _places(manifest)) != watched:
                watched, changes = places, _changes(places, interval)
        settings = replace(settings, force=False)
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
            yield from watchfiles.watch(
                *places,
                watch_filter=lambda change, path: FOLDER not in path,
                debounce=200,
                step=20,
                rust_timeout=max(1, round(interval * 1000)),
                yield_on_timeout=True,
                ignore_permission_denied=True,
            )
    while True:
        time.sleep(interval)
        yield None
