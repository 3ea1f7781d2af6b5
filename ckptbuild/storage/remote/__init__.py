"""Files at URLs: buckets, and models on the Hugging Face Hub."""

import re
import threading

from ckptbuild.errors import Error
from ckptbuild.storage.remote.buckets import Bucket
from ckptbuild.storage.remote.hub import Repository
from ckptbuild.storage.remote.store import RemoteStore

_ROOT = re.compile(
    r"(?:(?P<scheme>s3|gs|az)://(?P<bucket>[\w.-]+)"
    r"|hf://(?P<model>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[\w.%+-]+))?)(?=/|$)"
)
_SIGNED = re.compile(r"\?.*(sig|signature|token)=", re.IGNORECASE)

_stores: dict[str, RemoteStore] = {}
_connecting = threading.Lock()


def is_root(path: str) -> bool:
    """Whether it is a whole bucket or repository. What lies beside or above one is somebody else's."""
    return _ROOT.fullmatch(path) is not None


def store_of(path: str) -> RemoteStore:
    found = _ROOT.match(path)
    if not found or _SIGNED.search(path):  # it may hold a secret, so it is not shown
        raise Error(
            f"{path.partition('://')[0]}://…: not a URL that ckptbuild reads",
            "write s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or hf://OWNER/MODEL@REVISION/PATH, with no "
            "credentials in it",
        )
    root = found[0]
    with _connecting:
        if root not in _stores:
            if found["model"]:
                _stores[root] = RemoteStore(root, Repository(root, found["model"], found["revision"] or "main"))
            else:
                _stores[root] = RemoteStore(root, Bucket(root, found["scheme"], found["bucket"]))
        return _stores[root]


def refresh() -> None:
    for store in list(_stores.values()):
        store.refresh()
