"""One file of an output, packed for another host: its tensors' descriptions, and the files that they come from."""

import io
import pickle
import threading
from dataclasses import dataclass, replace
from typing import Any

from ckptbuild.errors import InputChanged
from ckptbuild.extras import require
from ckptbuild.storage.base import File, Stamp, StoredFile, Window
from ckptbuild.storage.entries import is_url, store_of
from ckptbuild.tensors.layout import FileLayout
from ckptbuild.tensors.sources import FileTensor, Stored, sources_of
from ckptbuild.tensors.sums import Formula
from ckptbuild.tensors.tensor import Tensor

type Version = tuple[str, Stamp, str]  # a file's path, stamp and label
_LOCK = type(threading.Lock())


def portable(stamp: Stamp | None) -> object:
    """What two hosts agree on: their mounts may number inodes differently."""
    return stamp and (stamp.folder or (stamp.size, stamp.mtime, None if stamp.ctime else stamp.identity))


def sources(file: FileLayout) -> list[FileTensor]:
    return list(dict.fromkeys(sources_of(part for part in file.parts if isinstance(part, Tensor))))


def pack(file: FileLayout) -> tuple[bytes, list[Version]] | None:
    """None where it rests on something that only this process has, such as a library's handle or a temporary copy."""
    read = sources(file)
    if not all(isinstance(source, Stored) for source in read):
        return None
    versions: list[Version] = []

    class Packer(require("cloudpickle", "dask").Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, Tensor):
                return NotImplemented
            if isinstance(value, StoredFile):
                versions.append((value.path, value.stamp, value.label))
                return _open, versions[-1]
            if isinstance(value, File) and not isinstance(value, Window):
                raise pickle.PicklingError
            if type(value) is Formula:  # or each task would carry the name of every weight in the model
                nan_free = _AllBut({name for name in _names(file) if name not in value.nan_free})
                return replace(value, nan_free=nan_free).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return (_lock, ()) if isinstance(value, _LOCK) else super().reducer_override(value)

    try:
        Packer(packed := io.BytesIO()).dump((file, read))
    except pickle.PicklingError, TypeError, ValueError:
        return None
    return packed.getvalue(), versions


def _names(file: FileLayout) -> set[str]:
    names, tensors = set(), [part for part in file.parts if isinstance(part, Tensor)]
    while tensors:
        names.add(getattr(tensor := tensors.pop(), "name", ""))
        tensors += (inner for inner in tensor.inputs if inner.inputs)
    return names


@dataclass(frozen=True)
class _AllBut:
    names: set[str]

    def __contains__(self, name: object) -> bool:
        return name not in self.names


def _lock() -> object:
    return threading.Lock()


def _open(path: str, stamp: Stamp, label: str) -> File:
    return store_of(path).open(path, present(path, stamp, label), label)


def present(path: str, stamp: Stamp, label: str) -> Stamp:
    """This host's stamp for that version of a file. A request to a store names the version, and needs no listing."""
    own = stamp if is_url(path) else store_of(path).stamp(path)
    if own is None or portable(own) != portable(stamp):
        raise InputChanged(label)
    return own
