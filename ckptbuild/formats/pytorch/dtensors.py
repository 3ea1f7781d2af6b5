"""Joins the DTensors that ranks saved with `torch.save`.

Each has its `_local_tensor`, and a `_spec` with the rank's place on a mesh and a placement for each of the mesh's axes.
`Shard(d)` cuts dimension d as `torch.chunk` does, so the last pieces may be short or empty.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckptbuild import limits
from ckptbuild.errors import BadFile
from ckptbuild.formats import translating, trees
from ckptbuild.formats.pickles import Call
from ckptbuild.formats.pytorch import shards
from ckptbuild.formats.pytorch.reader import Simplifier, class_of
from ckptbuild.formats.pytorch.storages import open_container
from ckptbuild.formats.trees import Leaf
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.joined import Joined, Storages
from ckptbuild.tensors.tensor import Shape, Tensor, as_shape
from ckptbuild.tensors.views import View


class _Placed(NamedTuple):
    shape: Shape  # of the whole
    cuts: tuple[int | None, ...]  # the dimension that each axis of the mesh cuts
    coordinate: Shape


class _Share(NamedTuple):
    tensor: Tensor
    placed: _Placed | None  # None for a plain tensor


def _fields(state: Any) -> dict[str, Any]:
    """Those of an object, which come in two parts where its class has slots."""
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else dict(state)


class _Rank(Simplifier):
    """Makes each DTensor a leaf, whose origin says where it lies."""

    def __init__(self, file: Entry) -> None:
        pickle, _, storage = open_container(file.open())
        super().__init__(pickle, storage)
        self.file = file
        self.tree = self.simplify(pickle.value)

    def copy(self, value: Any, depth: int) -> Any:
        if type(value) is not Call or (kind := class_of(value)) not in shards.CLASSES:
            return super().copy(value, depth)
        if kind != "DTensor":
            raise BadFile(self.file, f"it holds {kind} shards, which ckptbuild does not join", shards.GATHER)
        fields = _fields(value.args[3])
        spec = _fields(fields["_spec"].state)
        mesh, shape = _fields(spec["mesh"].state), as_shape(value.args[2][2])
        coordinate, cuts = mesh["_coordinate_on_dim"], tuple(map(self.cut, spec["placements"]))
        orders = (list(entry.args[1]) for entry in spec.get("shard_order") or ())
        if coordinate is None or any(order != sorted(order) for order in orders):
            raise _irregular(self.file)
        placed = _Placed(shape, cuts, as_shape(coordinate))
        return Leaf(self.simplify(fields["_local_tensor"], depth).tensor, placed)

    def cut(self, placement: Call) -> int | None:
        if (kind := placement.callee.name) not in ("Shard", "Replicate"):
            raise BadFile(
                self.file, f"it holds a DTensor placed as {kind}, which ckptbuild does not join", shards.GATHER
            )
        return as_shape([_fields(placement.state)["dim"]])[0] if kind == "Shard" else None


def _irregular(place: Entry) -> BadFile:
    return BadFile(place, "it holds a DTensor that is not cut in order over a mesh of all the ranks", shards.GATHER)


def join(folder: Entry, files: Sequence[Entry]) -> tuple[dict[str, Item], Mapping[Any, Any]]:
    """The whole weights, and the other values in the first rank's file."""
    items: dict[str, Item] = {}
    shares: dict[str, list[_Share]] = {}
    for file in files:
        with translating(file):
            tree = _Rank(file).tree
            own, leaves, _ = trees.classify(tree)
        own = {key: item for key, item in own.items() if item.role is Role.WEIGHT}
        if file is files[0]:
            items, values = own, tree if isinstance(tree, dict) else {}
            limits.check(len(items) * len(files), limits.NODES, "shares of tensors")
        elif odd := own.keys() ^ items.keys():
            raise BadFile(file, f"only one of it and {files[0].name} has '{min(odd)}'", shards.GATHER)
        for key, item in own.items():
            origin = leaves[key].origin
            shares.setdefault(key, []).append(_Share(item.tensor, origin if type(origin) is _Placed else None))
    shards.refuse(Checkpoint(folder.label, "", items), {})
    if len(files) > 1 and not any(own[0].placed for own in shares.values()):
        raise BadFile(folder, "its files hold no DTensor, so nothing says how their tensors were cut", shards.GATHER)
    made: dict[tuple[_Share, ...], Tensor] = {}  # so that ties stay
    storages = Storages()
    for key, cut in shares.items():
        if tuple(cut) not in made:
            made[tuple(cut)] = _whole(folder, key, cut, storages)
    return {key: item.holding(made[tuple(shares[key])]) for key, item in items.items()}, values


def _whole(folder: Entry, key: str, shares: Sequence[_Share], storages: Storages) -> Tensor:
    forms = {(tensor.dtype, placed[:2] if placed else tensor.shape) for tensor, placed in shares}
    if len(forms) > 1:
        raise ValueError(f"the ranks disagree on the shape, type or placement of '{key}'")
    places = [placed for _, placed in shares if placed]
    if not places:  # a buffer
        return shares[0].tensor
    coordinates = {placed.coordinate for placed in places}
    if len(coordinates) < len(shares):  # then each of several meshes may have other values under this name
        raise _irregular(folder)
    mesh = [max(axis) + 1 for axis in zip(*coordinates, strict=True)]
    pieces: dict[Shape, Tensor] = {}
    for (tensor, _), placed in zip(shares, places, strict=True):
        corner, shape = _box(placed, mesh)
        if tensor.count or all(shape):
            if tensor.shape != shape:
                raise ValueError(f"a rank's share of '{key}' is {list(tensor.shape)}, not {list(shape)}")
            pieces.setdefault(corner, tensor)
    dtype, shape = shares[0].tensor.dtype, places[0].shape
    in_order = (t.shape[1:] == shape[1:] and (type(t) is not View or t.contiguous) for t in pieces.values())
    if pieces and all(in_order):
        return Joined(dtype, shape, storages.runs(pieces[corner] for corner in sorted(pieces)))
    from ckptbuild.tensors.pieces import Assembled, Piece

    return Assembled(dtype, shape, [Piece(corner, pieces[corner]) for corner in sorted(pieces)])


def _box(placed: _Placed, mesh: Sequence[int]) -> tuple[Shape, Shape]:
    """The corner and the shape of a rank's piece."""
    corner, shape = [0] * len(placed.shape), list(placed.shape)
    for dimension, index, count in zip(placed.cuts, placed.coordinate, mesh, strict=True):
        if dimension is not None:
            size = -(-shape[dimension] // count)
            start = min(index * size, shape[dimension])
            corner[dimension] += start
            shape[dimension] = min(size, shape[dimension] - start)
    return tuple(corner), tuple(shape)
