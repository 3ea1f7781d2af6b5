"""Files that hold one rank's part of a model, which must never pass for the whole."""

import re
from collections.abc import Mapping

from ckptbuild.errors import BadFile
from ckptbuild.tensors.checkpoint import Checkpoint, Role

CLASSES = ("DTensor", "ShardedTensor")
# As PyTorch's FSDP, FairScale's and XLA's name what each rank keeps.
_FLAT = re.compile(r"(?<![^.])(_?flat_param(_\d+)?$|_fsdp_shard)")
_GATHER = "load the shards in their trainer, and save a full state dict, or save with torch.distributed.checkpoint"


def refuse(checkpoint: Checkpoint, sharded: Mapping[str, str]) -> None:
    """`sharded` has the class around each item that is inside one of `CLASSES`. An optimizer's state may be so."""
    label, values, weights = checkpoint.label, checkpoint.values, checkpoint.weights()
    kinds = [kind for key, kind in sharded.items() if checkpoint.items[key].role is not Role.OPTIMIZER]
    if any(("flat_param" in key or "_fsdp_" in key) and _FLAT.search(key) for key in weights):
        raise BadFile(label, "it holds one rank's shards of FSDP's flat parameters, not the model", _GATHER)
    if kinds:
        raise BadFile(label, f"it holds one rank's {kinds[0]} shards, not the model", _GATHER)
    if "ds_version" not in values:
        return
    if values.get("module", {}) is None or any(not item.tensor.count for item in weights.values()):
        raise BadFile(
            label,
            "DeepSpeed ZeRO-3 left only placeholders for the weights here",
            "join its shards with the zero_to_fp32.py in the run's folder, and name its output",
        )
    if type(ranks := values.get("mp_world_size")) is int and ranks > 1:
        raise BadFile(
            label,
            f"it holds one of {ranks} model-parallel shards, not the model",
            "join them with the trainer's own converter, and name its output",
        )
