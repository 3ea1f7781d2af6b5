"""A PyTorch zip file: the input's own pickle around new tensors, or a flat state dict."""

from collections.abc import Sequence
from typing import Any

from ckptbuild import limits
from ckptbuild.errors import Error
from ckptbuild.formats import pickles, zips
from ckptbuild.formats.pickles import Call, Global, Persistent
from ckptbuild.formats.pytorch.reader import Native, rebuild_of
from ckptbuild.formats.pytorch.storages import STORAGE_TYPES, is_module_class, is_storage
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.layout import FileLayout, Layout, Part
from ckptbuild.tensors.tensor import Tensor
from ckptbuild.tensors.views import View, row_major

_TYPED = {dtype: Global("torch", name) for name, dtype in STORAGE_TYPES.items()}  # ByteStorage wins over Untyped
_UNTYPED = Global("torch.storage", "UntypedStorage")
_V2, _V3 = (Global("torch._utils", f"_rebuild_tensor_{version}") for version in ("v2", "v3"))
_ORDERED = Global("collections", "OrderedDict")


def lay_out(checkpoint: Checkpoint) -> Layout:
    storages = _Storages(checkpoint)
    try:
        pickle = _flat(checkpoint, storages) if checkpoint.native is None else _like_input(checkpoint, storages)
    except RecursionError:
        raise Error(checkpoint.label, "its objects are nested too deep to write", "export the weights") from None
    except limits.Exceeded as error:
        raise Error(checkpoint.label, f"its copy would be {error}", "export the weights to safetensors") from None
    return [FileLayout("", _archive(pickle, storages))]


def one_tensor(tensor: Tensor) -> list[Part]:
    """What `torch.save` writes for a tensor by itself."""
    storages = _Storages(Checkpoint("", "", {"": Item(tensor, Role.OTHER, "")}))
    return _archive(pickles.dump(storages.rebuild(tensor), 2), storages)


def _archive(pickle: bytes, storages: "_Storages") -> list[Part]:
    members: list[tuple[str, Sequence[bytes | Tensor]]] = [
        ("data.pkl", [pickle]),
        ("byteorder", [b"little"]),
        *((f"data/{key}", [tensor]) for tensor, key in storages.keys.items()),
        ("version", [b"3\n"]),
    ]
    return zips.lay_out((f"archive/{name}", content) for name, content in members)


class _Storages:
    """Each tensor gets a storage of its own, but for ties and for views of another tensor in the file."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.present = {item.tensor for item in checkpoint.items.values()}
        self.keys: dict[Tensor, str] = {}

    def reference(self, tensor: Tensor) -> Persistent:
        key = self.keys.setdefault(tensor, str(len(self.keys)))
        kind, count = (_TYPED[tensor.dtype], tensor.count) if tensor.dtype in _TYPED else (_UNTYPED, tensor.nbytes)
        return Persistent(("storage", kind, key, "cpu", count))

    def arguments(self, tensor: Tensor) -> tuple[Any, ...]:
        if type(tensor) is View and tensor.base in self.present:
            return self.reference(tensor.base), tensor.offset, tensor.shape, tensor.strides
        return self.reference(tensor), 0, tensor.shape, row_major(tensor.shape)

    def rebuild(self, tensor: Tensor) -> Call:
        args = (*self.arguments(tensor), False, Call(_ORDERED, ()))
        return Call(_V2, args) if tensor.dtype in _TYPED else Call(_V3, (*args, Global("torch", tensor.dtype.name)))


def _flat(checkpoint: Checkpoint, storages: _Storages) -> bytes:
    state = {}
    for name, item in checkpoint.items.items():
        dtype = item.tensor.dtype
        if dtype.kind == "opaque" or dtype.name.startswith("q"):
            raise Error(f"a flat state dict cannot hold '{name}' ({dtype.name})", "leave it out with 'exclude'")
        state[name] = storages.rebuild(item.tensor)
    return pickles.dump(state, 2)


def _like_input(checkpoint: Checkpoint, storages: _Storages) -> bytes:
    native: Native = checkpoint.native
    tensors: dict[Any, Tensor] = {}
    for key, item in checkpoint.items.items():
        if tensors.setdefault(native.places[key], item.tensor) is not item.tensor:
            raise Error(
                checkpoint.label,
                f"'{key}' is the same object as another tensor here, but not in every input",
                "list it under 'copy', or export the weights first",
            )
    dropped = set() if checkpoint.has_optimizer else native.optimizers
    made: set[Persistent] = set()

    def swap(value: Any) -> Any:
        tensor = tensors.get(value)
        if type(value) is Persistent:
            if is_module_class(value):  # which only the loader of the old container knows
                return value.id[1]
            if tensor is None and is_storage(value) and value not in made:
                raise Error(checkpoint.label, "it holds a storage that cannot be written back", "export the weights")
            return storages.reference(tensor) if tensor is not None else value
        if tensor is None:
            return value
        inner = rebuild_of(value)
        args = (*storages.arguments(tensor), *inner.args[4:])
        made.add(args[0])
        return Call(value.callee, args if inner is value else (*value.args[:2], args, *value.args[3:]))

    return pickles.dump(native.root, native.protocol, swap, dropped)
