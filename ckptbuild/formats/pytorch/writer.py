"""A PyTorch zip file: the input's own pickle around new tensors, or a flat state dict."""

import pickle
from collections.abc import Container, Mapping
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any

from ckptbuild import limits
from ckptbuild.errors import Error
from ckptbuild.formats import pickles, zips
from ckptbuild.formats.pickles import Call, Global, Persistent
from ckptbuild.formats.pytorch.reader import Native, rebuild_of
from ckptbuild.formats.pytorch.storages import STORAGE_TYPES, is_module_class, is_storage
from ckptbuild.tensors.checkpoint import Checkpoint
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.layout import FileLayout, Layout, Part
from ckptbuild.tensors.tensor import Shape, Tensor
from ckptbuild.tensors.views import View, row_major

_TYPED = {dtype: Global("torch", name) for name, dtype in STORAGE_TYPES.items()}  # ByteStorage wins over Untyped
_UNTYPED = Global("torch.storage", "UntypedStorage")
_V2, _V3 = (Global("torch._utils", f"_rebuild_tensor_{version}") for version in ("v2", "v3"))
_ORDERED = Global("collections", "OrderedDict")
_STORAGE = pickle.MARK + pickles.opcodes("storage")


def lay_out(checkpoint: Checkpoint) -> Layout:
    try:
        return [FileLayout("", _flat(checkpoint) if checkpoint.native is None else _like_input(checkpoint))]
    except RecursionError:
        raise Error(checkpoint.label, "its objects are nested too deep to write", "export the weights") from None
    except limits.Exceeded as error:
        raise Error(checkpoint.label, f"its copy would be {error}", "export the weights to safetensors") from None


def one_tensor(tensor: Tensor) -> list[Part]:
    """What `torch.save` writes for a tensor by itself."""
    call = _rebuild(tensor)
    return _archive(call, _TensorPickler("", {call: tensor}))


def _flat(checkpoint: Checkpoint) -> list[Part]:
    state, tensors = {}, {}
    for name, item in checkpoint.items.items():
        dtype = item.tensor.dtype
        if dtype.kind == "opaque" or dtype.name.startswith("q"):
            raise Error(f"a flat state dict cannot hold '{name}' ({dtype.name})", "leave it out with 'exclude'")
        state[name] = call = _rebuild(item.tensor)
        tensors[call] = item.tensor
    return _archive(state, _TensorPickler(checkpoint.label, tensors))


def _rebuild(tensor: Tensor) -> Call:
    """The pickler fills in the first four arguments."""
    args = (None, None, None, None, False, Call(_ORDERED, ()))
    return Call(_V2, args) if tensor.dtype in _TYPED else Call(_V3, (*args, Global("torch", tensor.dtype.name)))


def _like_input(checkpoint: Checkpoint) -> list[Part]:
    native: Native = checkpoint.native
    tensors: dict[Any, Tensor] = {}
    for key, item in checkpoint.items.items():
        if tensors.setdefault(native.places[key], item.tensor) is not item.tensor:
            raise Error(
                checkpoint.label,
                f"'{key}' is the same object as another tensor here, but not in every input",
                "list it under 'copy', or export the weights first",
            )
    dropped = () if checkpoint.has_optimizer else native.optimizers
    return _archive(native.root, _TensorPickler(checkpoint.label, tensors, native.protocol, dropped))


def _archive(root: Any, pickler: _TensorPickler) -> list[Part]:
    first = [("archive/data.pkl", [pickler.dump(root)]), ("archive/byteorder", [b"little"])]
    storages = ((f"archive/data/{key}", [tensor]) for tensor, key in pickler.keys.items())
    return zips.lay_out(chain(first, storages, [("archive/version", [b"3\n"])]))


class _TensorPickler(pickles.Pickler):
    """Writes `tensors` in place of the calls and references that stand for them.

    Each gets a storage of its own, but for ties and for views of another tensor in the file.
    """

    def __init__(self, label: str, tensors: Mapping[Any, Tensor], protocol: int = 2, dropped: Container[int] = ()):
        super().__init__(protocol, dropped)
        self.label = label
        self.tensors = tensors
        self.keys: dict[Tensor, int] = {}  # of the storages

    @cached_property
    def present(self) -> set[Tensor]:
        return set(self.tensors.values())

    def save_reference(self, reference: Persistent) -> None:
        if is_module_class(reference):  # which only the loader of the old container knows
            self.save(reference.id[1])
        elif tensor := self.tensors.get(reference):
            self.save_storage(tensor)
        elif is_storage(reference):
            raise Error(self.label, "it holds a storage that cannot be written back", "export the weights")
        else:
            super().save_reference(reference)

    def save_call(self, call: Call) -> None:
        if (tensor := self.tensors.get(call)) is None:
            return super().save_call(call)
        self.save(call.callee)
        if (inner := rebuild_of(call)) is call:
            self.save_arguments(tensor, call)
        else:
            self.out += pickle.MARK
            self.save_all(call.args[:2], b"")
            self.save_arguments(tensor, inner)
            self.save_all(call.args[3:], pickle.TUPLE)
            self.put()
        self.out += pickle.REDUCE
        self.remember(call)

    def save_arguments(self, tensor: Tensor, call: Call) -> None:
        self.out += pickle.MARK
        if type(tensor) is View and tensor.base in self.present:
            self.save_storage(tensor.base)
            self.out += pickles.opcodes(tensor.offset, tensor.shape, tensor.strides)
        else:
            self.save_storage(tensor)
            self.out += _whole(tensor.shape)
        self.save_all(call.args[4:], pickle.TUPLE)
        self.put()

    def save_storage(self, tensor: Tensor) -> None:
        """A reference to ("storage", its class, its key, "cpu", its size)."""
        kind, end = _storage(tensor.dtype, tensor.count)
        self.out += _STORAGE
        self.save(kind)
        self.save_text(str(self.keys.setdefault(tensor, len(self.keys))))
        self.out += end
        self.put()
        self.out += pickle.BINPERSID


@lru_cache(maxsize=1024)
def _storage(dtype: DType, count: int) -> tuple[Global, bytes]:
    """Its class, and the opcodes that follow its key."""
    kind, size = (_TYPED[dtype], count) if dtype in _TYPED else (_UNTYPED, count * dtype.size)
    return kind, pickles.opcodes("cpu", size) + pickle.TUPLE


@lru_cache(maxsize=1024)
def _whole(shape: Shape) -> bytes:
    """The offset, shape and strides of a tensor that fills its storage."""
    return pickles.opcodes(0, shape, row_major(shape))
