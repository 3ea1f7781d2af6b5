"""Files that hold one rank's part of a model, which must never pass for the whole."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ckptbuild import limits
from ckptbuild.errors import BadFile, Unfinished, listing
from ckptbuild.formats.unusable import NAME_FOLDER
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Role

CLASSES = ("DTensor", "ShardedTensor")
# As PyTorch's FSDP, FairScale's and XLA's name what each rank keeps.
_FLAT = re.compile(r"(?<![^.])(_?flat_param(_\d+)?$|_fsdp_shard)")
RANK = re.compile(r"model_world_size_([1-9][0-9]{0,17})_rank_([0-9]{1,18})\.pt")
GATHER = "load the shards in their trainer, and save a full state dict, or save with torch.distributed.checkpoint"


def refuse(checkpoint: Checkpoint, sharded: Mapping[str, str]) -> None:
    """`sharded` has the class around each item that is inside one of `CLASSES`. An optimizer's state may be so."""
    label, values = checkpoint.label, checkpoint.values
    kinds = [kind for key, kind in sharded.items() if checkpoint.items[key].role is not Role.OPTIMIZER]
    if checkpoint.once(_has_flat_parameters):
        raise BadFile(label, "it holds one rank's shards of FSDP's flat parameters, not the model", GATHER)
    if kinds:
        joined = f"{NAME_FOLDER}, as model_world_size_<ranks>_rank_<rank>.pt"
        remedy = joined if kinds[0] == "DTensor" else GATHER
        raise BadFile(label, f"it holds one rank's {kinds[0]} shards, not the model", remedy)
    if "ds_version" not in values:
        return
    if "optimizer_state_dict" in values:
        raise BadFile(label, "it is one rank's shard of a DeepSpeed ZeRO checkpoint", NAME_FOLDER)
    if values.get("module", {}) is None or any(not item.tensor.count for item in checkpoint.weights().values()):
        raise BadFile(label, "DeepSpeed ZeRO-3 left only placeholders for the weights here", NAME_FOLDER)
    refuse_model_parallel(label, values)


def _has_flat_parameters(checkpoint: Checkpoint) -> bool:
    hinted = [key for key in checkpoint.items if "flat_param" in key or "_fsdp_" in key]
    return any(checkpoint.items[key].role is Role.WEIGHT and _FLAT.search(key) for key in hinted)


def refuse_model_parallel(label: str, values: Mapping[Any, Any]) -> None:
    """`values` are those of DeepSpeed's model file."""
    if type(ranks := values.get("mp_world_size")) is int and ranks > 1:
        raise BadFile(
            label,
            f"it holds one of {ranks} model-parallel shards, not the model",
            "join them with the trainer's own converter, and name its output",
        )


def check_ranks(folder: Entry, present: Collection[int], count: int, name: str) -> None:
    """Every rank must have left a file, and no other may. `name` is that of one, with `{}` for its rank."""
    limits.check(count, limits.RANKS, "ranks")
    if missing := [rank for rank in range(count) if rank not in present]:
        ranks = f"rank{'s' * (len(missing) > 1)} {listing(map(str, missing))}"
        fact = f"it lacks {ranks} of {count} ({name.format(missing[0])})"
        raise Unfinished(folder, fact, "copy every rank's files into it, or leave it out")
    if (last := max(present)) >= count:
        fact = f"{count} ranks saved it, so {name.format(last)} is left from another save"
        raise BadFile(folder, fact, "move that save's files away")
