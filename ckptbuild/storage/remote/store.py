"""Folders and stamps, worked out from a provider's listings. Each folder is listed once between refreshes."""

import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Protocol

from xxhash import xxh3_128_hexdigest

from ckptbuild.storage import system
from ckptbuild.storage.base import File, Stamp
from ckptbuild.storage.remote.reading import Fetch, RemoteFile

type Listing = dict[str, Stamp | None]  # None for a folder

_PEERS = 16  # folders listed at once
_NUMBER = re.compile(r"\d+")
_listers = ThreadPoolExecutor(_PEERS)


class Provider(Protocol):
    """A key is a path below the root, whose own key is ''."""

    def listing(self, key: str) -> Listing:
        """What a folder holds. Empty where there is none."""

    def reader(self, key: str, stamp: Stamp, label: str) -> Fetch:
        """Reads that version of a file, and no other."""

    def commit(self) -> str | None: ...

    def upload(self, source: str | bytes, key: str) -> None: ...

    def remove(self, key: str) -> None: ...

    def refresh(self) -> None: ...


class RemoteStore:
    def __init__(self, root: str, provider: Provider) -> None:
        system.share_heaps()
        self.root = root
        self.provider = provider
        self.listings: dict[str, Future[Listing]] = {}
        self.outdated: set[str] = set()  # what this process has changed since
        self.lock = threading.Lock()

    def refresh(self) -> None:
        with self.lock:
            self.provider.refresh()
            self.listings, self.outdated = {}, set()

    def _key(self, path: str) -> str:
        return "/".join(part for part in path[len(self.root) :].split("/") if part not in ("", "."))

    def _start(self, key: str) -> Future[Listing]:
        with self.lock:
            if key not in self.listings:
                self.listings[key] = _listers.submit(self.provider.listing, key)
            return self.listings[key]

    def _listing(self, key: str) -> Listing:
        parent, _, name = key.rpartition("/")
        if key and key not in self.listings and parent in self.listings:
            # One numbered folder is seldom wanted alone, and listing them in turn would wait for each.
            family = _NUMBER.sub("#", name)
            folders = (other for other, stamp in self._start(parent).result().items() if stamp is None)
            peers = (f"{parent}/{other}".lstrip("/") for other in folders if _NUMBER.sub("#", other) == family)
            for peer in [key, *islice((peer for peer in peers if peer not in self.listings), _PEERS)]:
                self._start(peer)
        return self._start(key).result()

    def _is_ruled_out(self, key: str) -> bool:
        """Whether a listing at hand shows that there is no such folder."""
        parent, _, name = key.rpartition("/")
        if parent not in self.listings:
            return bool(parent) and self._is_ruled_out(parent)
        return bool(key) and self._listing(parent).get(name, False) is not None

    def names(self, path: str) -> list[str]:
        key = self._key(path)
        if key in self.outdated:
            self.refresh()
        return [] if self._is_ruled_out(key) else sorted(self._listing(key))

    def stamp(self, path: str) -> Stamp | None:
        # As a folder first, since a policy may allow listing it and not the one above.
        names = self.names(path)
        parent, _, name = self._key(path).rpartition("/")
        if name and not names:
            beside = {} if self._is_ruled_out(parent) else self._listing(parent)
            if name not in beside or beside[name]:
                return beside.get(name)
        return Stamp(True, 0, 0, 0, xxh3_128_hexdigest("\0".join([path, *names]).encode()))

    def open(self, path: str, stamp: Stamp, label: str) -> File:
        return RemoteFile(path, stamp, label, self.provider.reader(self._key(path), stamp, label))

    def commit(self, path: str) -> str | None:
        return self.provider.commit()

    def upload(self, source: str | bytes, path: str, *, private: bool = False) -> None:
        self.provider.upload(source, self._key(path))
        self._outdate(self._key(path))

    def remove(self, path: str) -> None:
        self.provider.remove(self._key(path))
        self._outdate(self._key(path))

    def _outdate(self, key: str) -> None:
        parts = key.split("/")
        with self.lock:
            self.outdated.update("/".join(parts[:depth]) for depth in range(len(parts) + 1))
