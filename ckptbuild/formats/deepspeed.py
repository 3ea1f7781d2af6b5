"""DeepSpeed ZeRO: a folder with `*_optim_states.pt` from each rank, which holds its share of the float32 masters.

A `*_model_states.pt` lists each group's parameters in order, and has the buffers and what is frozen.

- Stages 1 and 2: a group's parameters lie end to end, and each rank has one stretch of that. There is one model file.
- Stage 3: each parameter is padded and cut into equal shares, and a rank's shares lie end to end. Each rank has a
  model file too, with its shares of the frozen parameters.

So a parameter is a few ranges of bytes, and the optimizer's moments are never read.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptbuild import limits
from ckptbuild.errors import BadFile, Unfinished
from ckptbuild.formats import translating
from ckptbuild.formats.huggingface import gathered
from ckptbuild.formats.pytorch import shards
from ckptbuild.formats.trees import Leaf
from ckptbuild.storage.entries import Entry
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.dtypes import FLOAT32
from ckptbuild.tensors.joined import Joined, Row, Run, Storages
from ckptbuild.tensors.tensor import Constant, Shape, Tensor, as_shape
from ckptbuild.tensors.widened import widened

_FILE = re.compile(r"(bf16_)?zero_pp_rank_([0-9]{1,18})_mp_rank_([0-9]+)_(optim|model)_states\.pt")
_MODEL = "mp_rank_00_model_states.pt"
_OWN_MODEL = "zero_pp_rank_{}_" + _MODEL
_PARTITIONS, _SHARES = "single_partition_of_fp32_groups", "fp32_flat_groups"
_CONVERT = "join it with the trainer's own converter, and name its output"


def recognise(entry: Entry, head: bytes) -> bool:
    return any(map(_FILE.fullmatch, entry.names()))


def read(entry: Entry) -> Checkpoint:
    optimizers = _optimizers(entry)
    if _SHARES in optimizers[0]:
        own = {int(file[2]) for file in map(_FILE.fullmatch, entry.names()) if file and file[4] == "model"}
        shards.check_ranks(entry, own, len(optimizers), _OWN_MODEL)
        model = _model(entry / _OWN_MODEL.format(0))
        tensors = dict(_from_shares(entry, model, optimizers))
    else:
        model = _model(entry / _MODEL)
        tensors = dict(_from_partitions(model, optimizers))
    items = {name: Item(tensor, Role.WEIGHT, name, "module") for name, tensor in _state(entry, model, tensors).items()}
    values = {key: value for key, value in model.items() if key != "module" and not str(key).startswith("frozen_")}
    checkpoint = Checkpoint(entry.label, "deepspeed", items, values=values, suffix=".safetensors", omits_optimizer=True)
    return _with_config(checkpoint, entry)


def _load(entry: Entry) -> Any:
    from ckptbuild.formats.pytorch.reader import load_tree

    with translating(entry):
        return dict(load_tree(entry.open()))


def _optimizers(folder: Entry) -> list[dict[str, Any]]:
    """Each rank's state, in order."""
    names = folder.names()
    files = [file for file in map(_FILE.fullmatch, names) if file]
    others = [name for name in names if re.match(r"(layer|expp_rank|mp_rank)_.*_states\.pt$", name) and name != _MODEL]
    if others := others + [file[0] for file in files if file[3] != "00"]:
        raise BadFile(folder, f"its model is cut into tensor, pipeline or expert shards ({others[0]})", _CONVERT)
    files = [file for file in files if file[4] == "optim"]
    if len({file[1] for file in files}) > 1:
        raise BadFile(folder, "it has the files of two saves, with and without bf16_", "move one save's files away")
    if not files:
        fact = "it lacks every rank's *_optim_states.pt, where ZeRO-3 keeps the weights"
        raise Unfinished(folder, fact, "copy them into it, or leave it out")

    def state(name: str) -> dict[str, Any]:
        whole = _load(folder / name)["optimizer_state_dict"]
        kept = ("partition_count", "param_alignment_paddings", _PARTITIONS, _SHARES)
        own = {key: whole[key] for key in kept if key in whole}
        counts = own["partition_count"]
        (own["partition_count"], *others) = set(counts) if type(counts) is list else [counts]
        if others or "ds_zero_partition_groups" in whole:
            raise BadFile(folder, "its experts are cut among other ranks than the rest of the model", _CONVERT)
        return own

    first, name = state(files[0][0]), f"{files[0][1] or ''}zero_pp_rank_{{}}_mp_rank_00_optim_states.pt"
    count = first["partition_count"]
    shards.check_ranks(folder, {int(file[2]) for file in files}, count, name)
    states = [first, *(state(name.format(rank)) for rank in range(1, count))]
    for rank, own in enumerate(states):
        if own["partition_count"] != count or own.keys() != first.keys():
            raise _of_another_save(folder / name.format(rank))
    return states


def _of_another_save(file: Entry) -> BadFile:
    return BadFile(file, "it is of another save than rank 0's file", "copy the checkpoint again, or leave it out")


def _model(file: Entry) -> Any:
    model = _load(file)
    shards.refuse_model_parallel(file.label, model)
    return model


def _mapping(value: Any) -> dict[Any, Any]:
    """An empty OrderedDict is read as an object with no arguments and no state."""
    return {} if value in (None, [None]) else dict(value)


def _shapes(listed: Any) -> dict[str, Shape]:
    """Each is a tuple, or a `torch.Size` as its one argument and its state."""
    return {name: as_shape(size[0] if size[1:] == [None] else size) for name, size in _mapping(listed).items()}


def _row(storages: Storages, leaves: Sequence[Leaf]) -> Row:
    return Row(storages.runs(leaf.tensor for leaf in leaves))


def _joined(shape: Shape, runs: list[Run]) -> Tensor:
    return Joined(runs[0].storage.tensor.dtype, shape, runs) if runs else Constant(FLOAT32, shape, b"")


def _from_partitions(model: Any, optimizers: Sequence[Any]) -> Iterator[tuple[str, Tensor]]:
    storages, groups = Storages(), zip(*(own[_PARTITIONS] for own in optimizers), strict=True)
    paddings, alignment = optimizers[0].get("param_alignment_paddings"), 2 * len(optimizers)
    for index, (listed, partitions) in enumerate(zip(model["param_shapes"], groups, strict=True)):
        row, offset, shapes = _row(storages, partitions), 0, _shapes(listed)
        for (name, shape), gap in zip(shapes.items(), paddings[index] if paddings else [0] * len(shapes), strict=True):
            yield name, _joined(shape, row.cut(offset, offset + math.prod(shape)))
            offset += math.prod(shape) + gap
        if -offset // alignment != -row.length // alignment:
            raise ValueError(f"the masters of group {index} have {row.length:,} values, not {offset:,}")


def _from_shares(folder: Entry, model: Any, optimizers: Sequence[Any]) -> Iterator[tuple[str, Tensor]]:
    storages = Storages()
    shapes = {name: shape for listed in model["param_shapes"] for name, shape in _shapes(listed).items()}
    frozen, rows = _shapes(model.get("frozen_param_shapes")), [_row(storages, own[_SHARES]) for own in optimizers]
    limits.check((len(shapes) + len(frozen)) * len(rows), limits.NODES, "shares of tensors")
    offset = 0
    for name, shape in shapes.items():
        share = -(-math.prod(shape) // len(rows))
        yield name, _joined(shape, [run for row in rows for run in row.cut(offset, offset + share)])
        offset += share
    if any(row.length != offset for row in rows):
        raise ValueError(f"a rank's masters do not have the {offset:,} values that the parameters need")
    fragments = [model.get("frozen_param_fragments")]
    for file in (folder / _OWN_MODEL.format(rank) for rank in range(1, len(rows))):
        own = _model(file)
        if any(own.get(key) != model.get(key) for key in ("global_steps", "param_shapes")):
            raise _of_another_save(file)
        fragments.append(own.get("frozen_param_fragments"))
    for name, shape in frozen.items():
        if any(own[name].tensor.count != -(-math.prod(shape) // len(rows)) for own in fragments):
            raise ValueError(f"a rank's share of '{name}' does not fit its shape")
        yield name, _joined(shape, _row(storages, [own[name] for own in fragments]).runs)


def _state(folder: Entry, model: Any, joined: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The module's state dict, with what was joined in place of its own values, and all of it at least float32."""
    saved = {name: leaf.tensor for name, leaf in _mapping(model["module"]).items() if type(leaf) is Leaf}
    tensors = saved | dict(joined)
    shared = {name: owner for name, owner in _mapping(model.get("shared_params")).items() if owner in tensors}
    # A tied parameter may go by either of its names in the lists.
    tensors |= {owner: joined[name] for name, owner in shared.items() if name in joined}
    tensors |= {name: tensors[owner] for name, owner in shared.items()}
    known = {*joined.values(), *(saved.get(name) for name in model.get("buffer_names") or ())}
    for name, tensor in tensors.items():
        if type(name) is not str:
            raise ValueError("a parameter's name is not text")
        if tensor.shape == (0,) and tensor not in known:
            fact = f"'{name}' was neither frozen nor in the optimizer, so ZeRO-3 saved no values for it"
            raise BadFile(folder, fact, "use weights that the trainer gathered")
    wide = {tensor: widened(tensor) for tensor in tensors.values()}
    return {name: wide[tensor] for name, tensor in tensors.items()}


def _with_config(checkpoint: Checkpoint, entry: Entry) -> Checkpoint:
    """The Trainer keeps the config one folder up. So may a run, whose list of names changes with each save."""
    if gathered.has_config(entry):
        return gathered.as_model(checkpoint, entry, [name for name in entry.names() if not name.endswith("_states.pt")])
    if not gathered.has_config(parent := entry.parent):
        return checkpoint
    listed = parent if (parent / "trainer_state.json").exists() else parent.afresh()
    (parent / "tokenizer_config.json").exists()  # so that a tokenizer that is added later is noticed
    return gathered.as_model(checkpoint, parent, [name for name in listed.names() if name != entry.name])
