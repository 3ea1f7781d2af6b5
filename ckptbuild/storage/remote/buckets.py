"""S3, Google Cloud Storage and Azure Blob Storage, through obstore. An object's ETag is its version."""

import os
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from ckptbuild.errors import Error, InputChanged, require
from ckptbuild.storage.base import Stamp
from ckptbuild.storage.remote.faults import persist
from ckptbuild.storage.remote.reading import Fetch
from ckptbuild.storage.remote.store import Listing

# Plain HTTP is used only for an endpoint that asks for it. obstore's own retries spare an upload its finished parts.
CLIENT = {"allow_http": True, "connect_timeout": "10s", "read_timeout": "60s", "timeout": "15m"}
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
        self.root = root
        self.credentials = _CREDENTIALS[scheme]
        stores = require("obstore.store", "remote")
        self.replaced = FileNotFoundError, require("obstore.exceptions", "remote").PreconditionError
        kind = {"s3": stores.S3Store, "gs": stores.GCSStore, "az": stores.AzureStore}[scheme]
        try:
            settings = _aws_settings() if scheme == "s3" else {}
            self.client = kind(name, client_options=CLIENT, retry_config=RETRY, **settings)
        except Error:
            raise
        except Exception as error:  # whose message may quote a secret
            raise Error(f"{root}: cannot sign in ({type(error).__name__}); check {self.credentials}") from None

    def _url(self, key: str) -> str:
        return f"{self.root}/{key}".rstrip("/")

    def listing(self, key: str) -> Listing:
        found = persist(lambda: self.client.list_with_delimiter(key or None), self._url(key), self.credentials)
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
            drain(reply, buffer)

        return lambda buffer, offset: persist(lambda: attempt(buffer, offset), self._url(key), self.credentials)

    def upload(self, source: str, key: str) -> None:
        part = max(_PART, os.path.getsize(source) // _PARTS)
        options = {"chunk_size": part, "max_concurrency": max(1, _UPLOADING // part)}
        with _one_upload:
            persist(lambda: self.client.put(key, Path(source), **options), self._url(key), self.credentials)

    def remove(self, key: str) -> None:
        def attempt() -> None:
            with suppress(FileNotFoundError):
                self.client.delete(key)

        persist(attempt, self._url(key), self.credentials)

    def refresh(self) -> None:
        """Nothing is kept."""


def drain(reply: Any, buffer: memoryview) -> None:
    """Fill a buffer from obstore's reply, in pieces, so that no second copy of it is held."""
    for piece in reply.stream(_PIECE):
        buffer[: len(piece)] = piece
        buffer = buffer[len(piece) :]
    if buffer:
        raise EOFError


def _aws_settings() -> dict[str, Any]:
    """What the AWS command line would use. obstore alone knows no profiles, single sign-on or helper programs."""
    session = require("botocore.session", "remote").Session()
    endpoints = require("botocore.configprovider", "remote").ConfiguredEndpointProvider
    settings = {
        "endpoint": endpoints(session.full_config, session.get_scoped_config(), "s3").provide(),
        "region": os.environ.get("AWS_REGION") or session.get_config_variable("region"),
    }
    credentials = session.get_credentials()

    def provide() -> dict[str, Any]:
        now = credentials.get_frozen_credentials()
        until = datetime.now(UTC) + timedelta(minutes=9)  # botocore renews what has under ten minutes left
        keys = {"access_key_id": now.access_key, "secret_access_key": now.secret_key}
        return keys | {"token": now.token, "expires_at": until}

    if credentials:
        provide()  # an expired sign-on fails here, and not as a fault to retry
    settings |= {"credential_provider": provide} if credentials else {"skip_signature": True}
    return {key: value for key, value in settings.items() if value}
