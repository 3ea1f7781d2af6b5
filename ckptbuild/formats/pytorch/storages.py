"""The two containers, as a pickle and the storages that it refers to."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from ckptbuild import limits
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats import pickles, zips
from ckptbuild.formats.pickles import Persistent
from ckptbuild.formats.pickles.load import Loaded
from ckptbuild.storage import digests
from ckptbuild.storage.base import File
from ckptbuild.tensors.dtypes import DTYPES, DType
from ckptbuild.tensors.sources import Stored
from ckptbuild.tensors.tensor import Shape, Tensor

# Newer types have no storage class: they use an untyped one, and name their type in the tensor's record.
STORAGE_TYPES = {
    f"{prefix}Storage": DTYPES[name]
    for prefix, name in {
        **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
        **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Untyped": "uint8", "Byte": "uint8"},
        **{"ComplexFloat": "complex64", "ComplexDouble": "complex128", "QInt8": "qint8", "QUInt8": "quint8"},
        **{"QInt32": "qint32", "QUInt4x2": "quint4x2", "QUInt2x4": "quint2x4"},
    }.items()
}


type Storage = Callable[[str, DType, Shape], Tensor]  # gives a whole storage, by its key


class Container(NamedTuple):
    pickle: Loaded
    digest: str
    storage: Storage


# The state dicts of one run have the same pickle, byte for byte.
_parsed = lru_cache(maxsize=1)(pickles.load)


def open_container(file: File) -> Container:
    return _open_zip(file) if file.read(0, 2) == b"PK" else _open_legacy(file)


def _open_zip(file: File) -> Container:
    archive = zips.Archive(file)
    folder = next(iter(archive.members), "").split("/")[0]
    if f"{folder}/constants.pkl" in archive.members:
        raise BadFile(
            file.label,
            "a TorchScript archive, which ckptbuild does not read",
            "under an older PyTorch, save its weights with torch.save(torch.jit.load(path).state_dict(), new_path)",
        )
    if archive.members and f"{folder}/data.pkl" not in archive.members:
        raise BadFile(file.label, "a zip archive, but not a PyTorch file", "unpack it, and name the checkpoint inside")
    if not any(member.checksum for member in archive.members.values()):  # as after set_crc32_options(False)
        archive.crc = None
    if f"{folder}/byteorder" in archive.members and archive.read(f"{folder}/byteorder") != b"little":
        raise BadFile(file.label, "saved on a big-endian machine", "load it with PyTorch and save it again")
    data = archive.read(f"{folder}/data.pkl")
    return Container(
        _parsed(data),
        digests.of_bytes(data),
        lambda key, dtype, shape: archive.tensor(f"{folder}/data/{key}", dtype, shape),
    )


def _open_legacy(file: File) -> Container:
    data, loaded = _leading_pickles(file)
    body, keys = loaded[3:]
    types = {ref.id[2]: STORAGE_TYPES[ref.id[1].name] for ref in body.references if is_storage(ref)}
    places: dict[str, tuple[int, int]] = {}
    offset = keys.end
    for key in keys.value:
        size = int.from_bytes(file.read(offset, 8), "little") * types[key].size
        file.check(offset + 8, size)
        places[key] = offset + 8, size
        offset += 8 + size

    def storage(key: str, dtype: DType, shape: Shape) -> Tensor:
        tensor = Stored(dtype, shape, file, places[key][0])
        if tensor.nbytes != places[key][1]:
            raise ValueError("a storage is not of the size that the pickle gives")
        return tensor

    return Container(body, digests.of_bytes(data[: body.end]), storage)


def _leading_pickles(file: File) -> tuple[bytes, list[Loaded]]:
    """Nothing says where they end, so read more until they do."""
    size = 1 << 18
    while True:
        data = file.read(0, min(size, file.size))
        try:
            loaded = [pickles.load(data)]
            while len(loaded) < 5:
                loaded.append(pickles.load(data, loaded[-1].end))
            return data, loaded
        except EOFError as error:
            if size >= file.size:
                raise Unfinished(file.label, f"truncated: {error}", "copy it again, or leave it out") from error
            size = min(size * 4, limits.HEADER_BYTES + (size == limits.HEADER_BYTES))


def is_storage(value: Any) -> bool:
    return type(value) is Persistent and type(value.id) in (tuple, list) and "storage" in value.id[:1]


def is_module_class(reference: Persistent) -> bool:
    """The other kind of reference, in old files, which keeps the class's source beside it."""
    fields = reference.id
    return type(fields) is tuple and len(fields) > 1 and fields[0] == "module" and type(fields[1]) is pickles.Global
