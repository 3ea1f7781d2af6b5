"""Digests by which checkpoints are compared, the cheapest first."""

from ckptbuild.storage import digests
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import names, pipeline
from ckptbuild.tensors.checkpoint import Checkpoint


def models(checkpoint: Checkpoint) -> list[str]:
    """Of the names and shapes in each state dict."""
    items, groups = names.unwrapped(checkpoint.weights()).values(), names.model_groups(checkpoint)
    return [digests.of_value(sorted((i.name, i.tensor.shape) for i in items if i.group == group)) for group in groups]


def sample(checkpoint: Checkpoint) -> str:
    """Of a few of the weights' values."""
    tensors, scratch = [item.tensor for item in checkpoint.weights().values() if item.tensor.count], Scratch()
    picked = tensors[:: -max(1, len(tensors) // 16)]
    return digests.of_bytes(b"".join(tensor.read(0, min(tensor.count, 256), scratch) for tensor in picked))


def weights(checkpoint: Checkpoint) -> str:
    items = checkpoint.weights().values()
    pipeline.read_through(item.tensor for item in items)
    return digests.of_value([(item.name, item.tensor.fingerprint()) for item in items])
