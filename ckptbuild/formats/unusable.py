"""Files that stand where a checkpoint might, and that ckptbuild does not read: what each is, and how to convert it."""

import re
from typing import NamedTuple, NoReturn

from ckptbuild.errors import BadFile
from ckptbuild.formats.description import HEAD
from ckptbuild.storage.entries import Entry


class _Unread(NamedTuple):
    name: str
    remedy: str
    start: bytes  # a pattern for its first bytes
    mark: bytes = b""  # one for its name or either of its ends, where kinds start alike


_END = 1 << 16
_POINTER = b"version https://git-lfs"
_MEMBER = rb"PK\x03\x04.{26}"  # then the name of a zip archive's first
_PT2 = _MEMBER + rb"[^/]*/(data/(weights|constants|aotinductor|sample_inputs)/|models/\w+\.json|archive_format)"
_ZERO = _MEMBER + rb"\w*zero_pp_rank_\d+_mp_rank_\d+_optim_states/"
# With fewer bytes than these ask for, a file may be one of PyTorch's that has only just been begun.
_ZIP = rb"PK\x03\x04.{60}"
_PICKLE = rb"\x80[\x02-\x05][\x95}\](cX].{12}|\([dl]p\d+\n|ccopy_?reg\n"
_TAR = rb".{257}ustar"
_GZIP = rb"\x1f\x8b\x08"
_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"  # in a protocol buffer

_UNPACK = "unpack it, and name the checkpoint inside"
_ORIGINAL = "use the checkpoint that it was made from"
_AS_NPZ = "save its arrays with numpy.savez(new_path, **arrays)"
NAME_FOLDER = "name the folder that holds every rank's files"

# fmt: off
_KINDS = (
    _Unread("a Git LFS pointer, not the file itself", "fetch it with 'git lfs pull'", _POINTER),
    _Unread("a torch.export (.pt2) archive", "save torch.export.load(path).state_dict with torch.save",
          _PT2 + b"|" + _MEMBER + rb"serialized_exported_program"),
    _Unread("one rank's shard of a DeepSpeed ZeRO checkpoint",
          NAME_FOLDER, _ZERO),
    _Unread("a zip archive", _UNPACK, _ZIP),
    _Unread("a tar archive", _UNPACK, _TAR),
    _Unread("a gzip file", _UNPACK, _GZIP),
    _Unread("a compressed file (bzip2, xz, Zstandard or 7-Zip)", _UNPACK,
          rb"BZh\d1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf"),
    _Unread("a PaddlePaddle file", f"load it with paddle.load(path, return_numpy=True), and {_AS_NPZ}",
          _PICKLE, rb"StructuredToParameterName@@|\.pd(params|opt)\0"),
    _Unread("a detectron2 pickle", f"take pickle.load(file, encoding='latin1')['model'], and {_AS_NPZ}",
          _PICKLE, rb"__author__|matching_heuristics"),
    _Unread("a joblib or scikit-learn pickle", f"load it with joblib.load, and {_AS_NPZ}",
          _PICKLE, rb"joblib\.numpy_pickle|sklearn\."),
    _Unread("a plain Python pickle", f"load it with pickle.load, and save it with torch.save, or {_AS_NPZ}", _PICKLE),
    _Unread("a zlib stream, such as a compressed joblib file", f"load it with joblib.load, and {_AS_NPZ}",
          rb"x[\x01^\x9c\xda].{0,16}[\x80-\xff]"),
    _Unread("a NumPy .npy file", f"load it with numpy.load, and {_AS_NPZ}", rb"\x93NUMPY"),
    _Unread("an MXNet parameter file", f"load it with mxnet.nd.load, and {_AS_NPZ}", rb"\x12\x01\0{14}"),
    _Unread("a GGUF file", f"{_ORIGINAL}, or load it with transformers' gguf_file= and call save_pretrained",
          rb"GGUF[\0-\x09]"),
    _Unread("a TensorFlow Lite model", _ORIGINAL, rb"....TFL3"),
    _Unread("an ExecuTorch program", _ORIGINAL, rb"...\0ET\d\d"),
    _Unread("a Core ML model", _ORIGINAL, rb"\x08[\x01-\x1f]\x12%b\n%b\n[\x01-\x7f][ -~]" % (_LENGTH, _LENGTH)),
    _Unread("an ONNX model", f"{_ORIGINAL}, or read graph.initializer with onnx.numpy_helper.to_array, and {_AS_NPZ}",
          rb"\x08[\x01-\x1f](\x12(\0|[\x01-\x7f][ -~])|:%b[\n\x12])" % _LENGTH),
)
# fmt: on
_CORE_ML_PARTS = ("Data/com.apple.CoreML", "coremldata.bin")  # of a package, and of a compiled model

# What a file of no known format looks like.
_LOOKS = (
    (rb"\Z", "it is empty; wait until it is written, or copy it again"),
    (rb"\0+\Z", "it begins with nothing but zeros, as after an interrupted copy; copy it again"),
    (rb"(?i)\s*<(!doctype html|html|head|\?xml)", "it is HTML or XML, as a failed download leaves; fetch it again"),
    (rb"[^\0-\x08\x0e-\x1a]+\Z", "it is text; name the file that holds the weights"),
    (rb"", "its first bytes are those of no known format; save its weights as safetensors, or copy it again"),
)


def is_pytorch_lookalike(head: bytes) -> bool:
    """Whether this is a zip archive that PyTorch wrote, but not of a model's weights."""
    return re.match(_PT2 + b"|" + _ZERO, head, re.DOTALL) is not None


def is_pointer(entry: Entry) -> bool:
    return entry.head(len(_POINTER)) == _POINTER


def _starting_as(head: bytes) -> list[_Unread]:
    return [kind for kind in _KINDS if re.match(kind.start, head, re.DOTALL)]


def recognise(entry: Entry, head: bytes) -> bool:
    if entry.is_folder():
        return any(part.split("/")[0] in entry.names() and (entry / part).exists() for part in _CORE_ML_PARTS)
    return bool(_starting_as(head))


def read(entry: Entry) -> NoReturn:
    """Say what it is. This also serves for a file that no format recognises."""
    if not entry.exists():
        raise BadFile(entry, "no such file or folder", "check the path")
    if entry.is_folder():
        raise BadFile(entry, "a Core ML model, which ckptbuild does not read", _ORIGINAL)
    file = entry.open()
    size = min(file.size, _END)
    start = file.read(0, size)
    sample = b"\0".join((entry.name.encode(errors="replace"), start, file.read(file.size - size, size)))
    for kind in _starting_as(start[:HEAD]):
        if re.search(kind.mark, sample):
            unread = "" if kind.start in (_POINTER, _ZERO) else ", which ckptbuild does not read"
            raise BadFile(entry, f"{kind.name}{unread}", kind.remedy)
    look = next(look for pattern, look in _LOOKS if re.match(pattern, start))
    raise BadFile(entry, f"not a checkpoint: {look}", "")
