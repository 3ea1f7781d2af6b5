"""What the formats that are only a list of names share."""

from collections.abc import Mapping

from ckptbuild.tensors.checkpoint import Item, Role
from ckptbuild.tensors.tensor import Tensor


def items(tensors: Mapping[str, Tensor]) -> dict[str, Item]:
    """Such a file is one state dict: everything in it is a weight."""
    weight = Role.WEIGHT
    return {name: Item(tensor, weight, name) for name, tensor in tensors.items()}


def carried(contents: Mapping[str, Tensor]) -> dict[str, Item]:
    """Bytes that a writer uses as they are. As items they count in the input's digest, and no `key` can name them."""
    return {f"/{name}": Item(content, Role.OTHER, f"/{name}") for name, content in contents.items()}


def scalars(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that may be a stored step or score."""
    return {name: tensor for name, tensor in tensors.items() if tensor.count == 1}
