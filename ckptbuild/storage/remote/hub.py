"""A model on the Hugging Face Hub. A file's blob id is its version, and it is read at the commit that was listed."""

import threading
from typing import Any, NamedTuple
from urllib.parse import unquote

from ckptbuild.errors import Error, InputChanged, require
from ckptbuild.storage.base import Stamp
from ckptbuild.storage.remote.faults import persist
from ckptbuild.storage.remote.reading import Fetch, drain
from ckptbuild.storage.remote.store import Listing

_CREDENTIALS = "your access to the model (HF_TOKEN, or hf auth login)"


class _Snapshot(NamedTuple):
    commit: str
    folders: dict[str, Listing]


class Repository:
    def __init__(self, root: str, model: str, revision: str) -> None:
        self.root, self.model, self.revision = root, model, unquote(revision)
        self.hub = require("huggingface_hub", "remote")
        self.api = self.hub.HfApi()
        self.headers = require("huggingface_hub.utils", "remote").build_hf_headers()
        self.snapshot: _Snapshot | None = None
        self.lock = threading.Lock()

    def _look(self) -> _Snapshot:
        commit = self.api.model_info(self.model, revision=self.revision, timeout=60).sha
        folders: dict[str, Listing] = {}
        for item in self.api.list_repo_tree(self.model, revision=commit, recursive=True):
            parent, _, name = item.path.rpartition("/")
            is_file = isinstance(item, self.hub.RepoFile)
            folders.setdefault(parent, {})[name] = Stamp(False, item.size, 0, 0, item.blob_id) if is_file else None
        return _Snapshot(commit, folders)

    def _present(self) -> _Snapshot:
        with self.lock:
            self.snapshot = self.snapshot or persist(self._look, self.root, _CREDENTIALS)
            return self.snapshot

    def refresh(self) -> None:
        with self.lock:
            self.snapshot = None

    def listing(self, key: str) -> Listing:
        return self._present().folders.get(key, {})

    def reader(self, key: str, stamp: Stamp, label: str) -> Fetch:
        commit, folders = self._present()
        parent, _, name = key.rpartition("/")
        if folders.get(parent, {}).get(name) != stamp:
            raise InputChanged(label)

        origin = place = self.hub.hf_hub_url(self.model, key, revision=commit)

        def attempt(buffer: memoryview, offset: int) -> None:
            # The Hub limits how often it is asked, so the signed address that it redirects to is used until it expires.
            nonlocal place
            for url in (place, origin):
                with self._get(url, offset, len(buffer)) as reply:
                    if reply.is_success or url == origin:
                        reply.raise_for_status()
                        if reply.status_code != 206 and len(buffer) != stamp.size:
                            raise Error(label, "the server ignores ranged requests", "download the model to a folder")
                        place = str(reply.url)
                        return drain(reply.iter_bytes(), buffer)

        return lambda buffer, offset: persist(lambda: attempt(buffer, offset), f"{self.root}/{key}", _CREDENTIALS)

    def _get(self, url: str, offset: int, size: int) -> Any:
        headers = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        if url.startswith(f"{self.api.endpoint}/"):  # the token goes to no other host
            headers |= self.headers
        return self.hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60)

    def commit(self) -> str | None:
        return self._present().commit

    def upload(self, source: str, key: str) -> None:
        self.remove(key)

    def remove(self, key: str) -> None:
        raise Error(self.root, "ckptbuild only reads from the Hub", "keep the cache in a bucket or a folder")
