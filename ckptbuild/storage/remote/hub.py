"""A model on the Hugging Face Hub. A file's blob id is its version, and it is read at the commit that was listed."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from ckptbuild.errors import Error, InputChanged
from ckptbuild.extras import require
from ckptbuild.storage.base import Stamp
from ckptbuild.storage.remote.faults import persist
from ckptbuild.storage.remote.reading import Fetch, drain
from ckptbuild.storage.remote.store import Listing

_CREDENTIALS = "your access to the model (HF_TOKEN, or hf auth login)"
_REDIRECTS = 5


class _Snapshot(NamedTuple):
    commit: str
    folders: dict[str, Listing]


class _Address:
    """Where a file is served from. The Hub limits how often it is asked, so its answer is used until it expires."""

    def __init__(self, resolve: Callable[[], str]) -> None:
        self.resolve, self.url, self.lock = resolve, "", threading.Lock()

    def get(self, expired: str = "") -> str:
        with self.lock:
            if self.url in ("", expired):
                self.url = self.resolve()
            return self.url


class Repository:
    def __init__(self, root: str, model: str, revision: str) -> None:
        self.root, self.model, self.revision = root, model, unquote(revision)
        self.hub = require("huggingface_hub", "remote")
        self.api = self.hub.HfApi()
        self.utils = require("huggingface_hub.utils", "remote")
        self.snapshot: _Snapshot | None = None
        self.outdated = False
        self.addresses: dict[tuple[str, str], _Address] = {}  # by commit and key
        self.lock = threading.Lock()

    def _look(self) -> _Snapshot:
        commit = self.api.model_info(self.model, revision=self.revision, timeout=60).sha
        if self.snapshot and self.snapshot.commit == commit:
            return self.snapshot
        folders: dict[str, Listing] = {}
        for item in self.api.list_repo_tree(self.model, revision=commit, recursive=True):
            parent, _, name = item.path.rpartition("/")
            is_file = isinstance(item, self.hub.RepoFile)
            folders.setdefault(parent, {})[name] = Stamp(False, item.size, 0, 0, item.blob_id) if is_file else None
        return _Snapshot(commit, folders)

    def _present(self) -> _Snapshot:
        with self.lock:
            if self.snapshot is None or self.outdated:
                self.snapshot, self.outdated = persist(self._look, self.root, _CREDENTIALS), False
            return self.snapshot

    def refresh(self) -> None:
        with self.lock:
            self.outdated = True

    def listing(self, key: str) -> Listing:
        return self._present().folders.get(key, {})

    def reader(self, key: str, stamp: Stamp, label: str) -> Fetch:
        commit, folders = self._present()
        parent, _, name = key.rpartition("/")
        if folders.get(parent, {}).get(name) != stamp:
            raise InputChanged(label)
        address = self.addresses.setdefault((commit, key), _Address(lambda: self._resolve(key, commit)))

        def attempt(buffer: memoryview, offset: int) -> None:
            span, expired = {"Range": f"bytes={offset}-{offset + len(buffer) - 1}"}, ""
            while True:
                with self._request("GET", url := address.get(expired), span, follow_redirects=True) as reply:
                    if reply.is_client_error and reply.status_code != 429 and not expired:
                        expired = url
                        continue
                    reply.raise_for_status()
                    if reply.status_code != 206 and len(buffer) != stamp.size:
                        raise Error(label, "the server ignores ranged requests", "download the model to a folder")
                    return drain(reply.iter_bytes(), buffer)

        return lambda buffer, offset: persist(lambda: attempt(buffer, offset), f"{self.root}/{key}", _CREDENTIALS)

    def _resolve(self, key: str, commit: str) -> str:
        """Ask with no range, since a signed address serves only the range that it was asked with."""
        url: str = self.hub.hf_hub_url(self.model, key, revision=commit)
        for _ in range(_REDIRECTS):
            with self._request("HEAD", url, {}, follow_redirects=False) as reply:
                if not reply.is_redirect:
                    reply.raise_for_status()
                    break
                url = urljoin(url, reply.headers["location"])
            if not self._is_hub(url):
                break
        return url

    def _is_hub(self, url: str) -> bool:
        return url.startswith(f"{self.api.endpoint}/")

    def _request(self, method: str, url: str, headers: dict[str, str], *, follow_redirects: bool) -> Any:
        """The token goes to no other host. It is read each time, as it may have been renewed."""
        headers = (
            headers | {"Accept-Encoding": "identity"} | (self.utils.build_hf_headers() if self._is_hub(url) else {})
        )
        return self.hub.get_session().stream(
            method, url, headers=headers, follow_redirects=follow_redirects, timeout=60
        )

    def commit(self) -> str | None:
        return self._present().commit

    def upload(self, source: str | bytes, key: str) -> None:
        self.remove(key)

    def remove(self, key: str) -> None:
        raise Error(self.root, "ckptbuild only reads from the Hub", "keep the cache in a bucket or a folder")
