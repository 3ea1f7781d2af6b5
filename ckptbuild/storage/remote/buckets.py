"""S3, Google Cloud Storage and Azure Blob Storage, through obstore. An object's ETag is its version."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptbuild.errors import Error, InputChanged, Unavailable
from ckptbuild.extras import require
from ckptbuild.storage.base import Stamp
from ckptbuild.storage.remote import aws, gcp
from ckptbuild.storage.remote.faults import persist
from ckptbuild.storage.remote.reading import Fetch, drain
from ckptbuild.storage.remote.store import Listing

# Plain HTTP is used only for an endpoint that asks for it. obstore's own retries spare an upload its finished parts.
_CLIENT = {"allow_http": True, "connect_timeout": "10s", "read_timeout": "60s", "timeout": "15m"}
RETRY = {"max_retries": 2}

_CREDENTIALS = {
    "s3": "your AWS credentials (AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY)",
    "gs": "your Google credentials (GOOGLE_APPLICATION_CREDENTIALS, or gcloud auth application-default login)",
    "az": "your Azure account and credentials (AZURE_STORAGE_ACCOUNT_NAME and the other AZURE_ variables)",
}
_PIECE = 256 << 10
_PART, _PARTS, _UPLOADING = 8 << 20, 9000, 32 << 20  # S3 takes up to 10,000 parts
_one_upload = threading.Lock()  # so that targets built side by side hold no more memory than one


class Bucket:
    def __init__(self, root: str, scheme: str, name: str) -> None:
        self.root, self.scheme, self.name = root, scheme, name
        self.credentials = _CREDENTIALS[scheme]
        stores = require("obstore.store", "remote")
        self.replaced = FileNotFoundError, require("obstore.exceptions", "remote").PreconditionError
        self.kind = {"s3": stores.S3Store, "gs": stores.GCSStore, "az": stores.AzureStore}[scheme]
        require("botocore", "remote")
        self.client = self._sign_in()
        self.renewing = threading.Lock()

    def _sign_in(self) -> Any:
        try:
            settings = aws.settings(self.name) if self.scheme == "s3" else gcp.settings() if self.scheme == "gs" else {}
            return self.kind(self.name, client_options=_CLIENT, retry_config=RETRY, **settings)
        except Error:
            raise
        except Exception as error:  # whose message may quote a secret
            fact = error if isinstance(error, aws.SignInFailed) else "a setting is missing or wrong"
            raise Unavailable(self.root, f"cannot sign in ({fact})", f"check {self.credentials}") from None

    def _persist[T](self, request: Callable[[], T], key: str) -> T:
        client = self.client

        def renew() -> None:
            with self.renewing:
                if self.client is client:  # requests that are refused together sign in once
                    self.client = self._sign_in()

        return persist(request, f"{self.root}/{key}".rstrip("/"), self.credentials, renew)

    def listing(self, key: str) -> Listing:
        found = self._persist(lambda: self.client.list_with_delimiter(key or None), key)
        stamps: Listing = {
            file["path"]: Stamp(False, file["size"], int(file["last_modified"].timestamp() * 1e9), 0, file["e_tag"])
            for file in found["objects"]
        }
        stamps |= dict.fromkeys(found["common_prefixes"])
        # Consoles mark a folder with an empty object of the folder's own name.
        return {path.rpartition("/")[2]: stamp for path, stamp in stamps.items() if path != key}

    def reader(self, key: str, stamp: Stamp, label: str) -> Fetch:
        version = str(stamp.identity)

        def attempt(buffer: memoryview, offset: int) -> None:
            try:
                reply = self.client.get(key, options={"range": (offset, offset + len(buffer)), "if_match": version})
            except self.replaced:
                raise InputChanged(label) from None
            # Not every server that speaks S3 heeds the condition.
            if reply.meta["size"] != stamp.size or (reply.meta["e_tag"] or "").strip('"') != version.strip('"'):
                raise InputChanged(label)
            drain(reply.stream(_PIECE), buffer)

        return lambda buffer, offset: self._persist(lambda: attempt(buffer, offset), key)

    def commit(self) -> str | None:
        return None

    def upload(self, source: str | bytes, key: str) -> None:
        content, size = (Path(source), os.path.getsize(source)) if isinstance(source, str) else (source, len(source))
        part = max(_PART, size // _PARTS)
        options = {"chunk_size": part, "max_concurrency": max(1, _UPLOADING // part)}
        with _one_upload:
            self._persist(lambda: self.client.put(key, content, **options), key)

    def remove(self, key: str) -> None:
        def attempt() -> None:
            with suppress(FileNotFoundError):
                self.client.delete(key)

        self._persist(attempt, key)

    def refresh(self) -> None:
        """Nothing is kept."""
