"""Building from a manifest, and single jobs without one."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ckptbuild import environment
from ckptbuild.engine import build as engine
from ckptbuild.engine.outcome import Listener, Outcome
from ckptbuild.engine.schedule import Failures
from ckptbuild.engine.target import Settings
from ckptbuild.errors import Error, UsageError
from ckptbuild.manifest import load
from ckptbuild.manifest.load import Manifest
from ckptbuild.storage.entries import Entry, resolve

type PathLike = str | os.PathLike[str]


class BuildFailed(Error):
    """A target failed. `outcomes` has every target's, by name."""

    def __init__(self, outcomes: dict[str, Outcome]) -> None:
        super().__init__("\n".join(f"{name}: {one.error}" for name, one in outcomes.items() if one.error))
        self.outcomes = outcomes


def cache_location(given: PathLike | None) -> str | None:
    location = os.fspath(given or os.environ.get("CKPTBUILD_CACHE", ""))
    return resolve(os.getcwd(), location) if location else None


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Tensors are described by many small, lasting objects. Searching them for cycles as usual takes half the time."""
    usual = gc.get_threshold()
    gc.set_threshold(max(usual[0], 500_000) if usual[0] else 0)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def run(
    manifest: Manifest,
    names: Sequence[str],
    settings: Settings,
    listener: Listener,
    failures: Failures | None = None,
) -> list[Outcome]:
    settings = settings._replace(cache=cache_location(settings.cache))
    pinned = [name for name in names if name in manifest.targets]
    with _rare_collections():  # as a decorator it would import `inspect`, from Python 3.15
        outcomes = engine.build(manifest, manifest.select(names), settings, listener, failures, pinned)
        if not settings.dry_run:
            manifest.remember()
    return outcomes


def restore(manifest: Manifest, names: Sequence[str], settings: Settings, listener: Listener) -> list[Outcome]:
    from ckptbuild.engine.pull import pull

    if not (cache := cache_location(settings.cache)):
        raise UsageError("no cache is named", "pass --cache DIR, or set CKPTBUILD_CACHE")
    manifest = manifest.with_absent_runs()
    return pull(manifest, manifest.select(names) if names else None, settings._replace(cache=cache), listener)


def _usable(manifest: Manifest, outcomes: list[Outcome]) -> dict[str, Outcome]:
    """By name, and with paths that a program can open."""

    def real(label: str) -> str:
        return Entry.at(manifest.home.root, str(environment.expand(label))).label if environment.names(label) else label

    for outcome in outcomes if manifest.variables else ():
        outcome.output = outcome.output and real(outcome.output)
        outcome.inputs = [row | {"path": real(row["path"])} for row in outcome.inputs]
    return {outcome.name: outcome for outcome in outcomes}


def _checked(
    manifest: Manifest, names: Sequence[str], settings: Settings, act: Callable[..., list[Outcome]] = run
) -> dict[str, Outcome]:
    outcomes = _usable(manifest, act(manifest, names, settings, Listener()))
    if cause := next((outcome.cause for outcome in outcomes.values() if outcome.cause), None):
        raise BuildFailed(outcomes) from cause
    return outcomes


def build(
    *targets: str,
    manifest: PathLike = load.DEFAULT,
    variables: Mapping[str, Any] | None = None,
    force: bool = False,
    keep_going: bool = False,
    overwrite: bool = False,
    jobs: int | None = None,
    device: str | None = None,
    cache: PathLike | None = None,
    scheduler: str | None = None,
) -> dict[str, Outcome]:
    """Build the stale ones among the targets, or among all. Raises `BuildFailed` if one fails."""
    settings = Settings(False, force, keep_going, overwrite, jobs, device, cache_location(cache), scheduler)
    return _checked(load.load(os.fspath(manifest), _plain(variables or {})), targets, settings)


def pull(
    *targets: str,
    manifest: PathLike = load.DEFAULT,
    variables: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    cache: PathLike | None = None,
) -> dict[str, Outcome]:
    """Restore the outputs that the lock names from the cache. Raises `BuildFailed` if one is not there."""
    settings = Settings(overwrite=overwrite, cache=cache_location(cache))
    return _checked(load.load(os.fspath(manifest), _plain(variables or {})), targets, settings, restore)


def status(
    *targets: str, manifest: PathLike = load.DEFAULT, variables: Mapping[str, Any] | None = None
) -> dict[str, Outcome]:
    """Say which targets are stale and why. It changes nothing."""
    loaded = load.load(os.fspath(manifest), _plain(variables or {}))
    return _usable(loaded, run(loaded, targets, Settings(dry_run=True), Listener()))


def average(paths: PathLike | Sequence[PathLike], output: PathLike, *, overwrite: bool = False, **keys: Any) -> Outcome:
    """Average a run, a glob or a list of checkpoints. The keys are those of the manifest, such as `last=5`."""
    return _one_shot("average", paths, output, overwrite, keys)


def export(path: PathLike, output: PathLike, *, overwrite: bool = False, **keys: Any) -> Outcome:
    """Export a checkpoint, or the newest of a run. The keys are those of the manifest, such as `dtype="bfloat16"`."""
    return _one_shot("export", path, output, overwrite, keys)


def _one_shot(kind: str, paths: Any, output: PathLike, overwrite: bool, keys: dict[str, Any]) -> Outcome:
    given = _plain([paths] if isinstance(paths, str | os.PathLike) else list(paths))
    manifest = load.one_shot(kind, given, os.fspath(output), _plain(keys))
    return _checked(manifest, (), Settings(overwrite=overwrite))[kind]


def _plain(value: Any) -> Any:
    """Paths as text, tuples as lists, and no keys that are None."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
