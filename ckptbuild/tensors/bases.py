"""Finds, for each weight of a base, its counterpart in every input. The base gives the output its structure."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptbuild import progress
from ckptbuild.errors import Error, listing
from ckptbuild.storage.threads import Scratch
from ckptbuild.tensors import names
from ckptbuild.tensors.average import Policy
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.dtypes import DType
from ckptbuild.tensors.sums import Casts
from ckptbuild.tensors.tensor import Tensor

# Buffers that a model computes for itself, and that only some releases of its library store.
_COMPUTED = re.compile(
    r"(^|\.)((attn|attention|crossattention)\.(bias|masked_bias)|inv_freq|position_ids|causal_mask)$"
)
_PARAMETER = re.compile(r"(^|[./])(weight|bias|kernel)$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|predictions\.decoder|vocab_projector)(\.decoder)?\.weight$")
# What a language model has once, and cannot do without.
_NEEDED = re.compile(r"^(\w+\.)?(lm_head|embed_out|embed_tokens|wte|wpe|norm|ln_f)\.weight$")
_OLD_NORM = re.compile(r"(?<=LayerNorm\.)(gamma|beta)$")  # as the first BERT checkpoints have them


class Match(NamedTuple):
    template: Checkpoint  # the output, but for the weights that are combined
    terms: dict[str, list[Tensor]]  # by the template's matching names: the base's tensor, and then each input's


def match(base: Checkpoint, inputs: Sequence[Checkpoint], policy: Policy, *, can_copy: bool = True) -> Match:
    """What is not combined comes from the newest input, as in any average."""
    newest, ours = inputs[-1], _weights(base)
    paired = [_pair(base, checkpoint) for checkpoint in inputs]
    wanted = policy.combined(base)
    remedy = "check 'base', or " + ("list it under 'copy' to take it from the last input" if can_copy else "remove it")
    named, theirs = _copied(base, policy), _weights(newest)
    named_there = {theirs[name].tensor for name in _copied(newest, policy) if name in theirs}
    copied = named | {name for name, item in paired[-1].items() if item.tensor in named_there}
    terms: dict[str, list[Tensor]] = {}
    for name in (name for name in ours if name in wanted and name not in copied):
        lacking = [checkpoint for checkpoint, own in zip(inputs, paired, strict=True) if name not in own]
        if lacking and not _COMPUTED.search(name) and (len(lacking) < len(inputs) or _is_missed(name, paired[-1])):
            otherwise = ", or else from the base" if can_copy else ""
            raise Error(lacking[-1].label, f"it has no '{name}', which is in {base.label}", remedy + otherwise)
        if not lacking:
            terms[name] = [ours[name].tensor, *(own[name].tensor for own in paired)]
            _check_shapes(name, terms[name], [base, *inputs], remedy)
    for name in (name for name in paired[-1] if name not in terms and name not in copied):  # integers, above all
        _check_shapes(name, [ours[name].tensor, paired[-1][name].tensor], [base, newest], remedy)
    _tie_heads(terms)
    extra = [_extra(checkpoint, own, policy, remedy) for checkpoint, own in zip(inputs, paired, strict=True)]
    for checkpoint, own in zip(inputs, extra, strict=True):
        if lost := [name for name in own if name not in theirs]:
            fact = f"'copy' leaves out {listing(lost)} of {checkpoint.label}, which the last input lacks"
            progress.notice(f"{fact}; to keep that, list {checkpoint.label} last")
    taken = {name: item for name, item in paired[-1].items() if name not in terms}
    if reshaped := [*extra[-1], *(name for name, item in taken.items() if not _fits(item, ours[name]))]:
        return _on_newest(base, newest, reshaped[0], terms, paired[-1])
    if alone := [name for name in ours if name not in terms and name not in taken]:
        progress.notice(f"not in every input, so taken from the base: {listing(alone, 3)}")
    keys, casts = names.matching_names(base), Casts(newest.label)
    items = {
        keys[name]: ours[name]._replace(tensor=casts.to(name, item.tensor, ours[name].dtype_under(policy.dtype)))
        for name, item in taken.items()
    }
    return Match(base.with_items({**base.items, **items}), terms)


def _copied(checkpoint: Checkpoint, policy: Policy) -> set[str]:
    return replace(policy, copy=()).combined(checkpoint).keys() - policy.combined(checkpoint) if policy.copy else set()


def _tie_heads(terms: dict[str, list[Tensor]]) -> None:
    """A head that is a copy of the embedding in every checkpoint must come out as one too, whatever is drawn."""
    for name in filter(_HEAD.search, terms):
        for other in (tensors for own, tensors in terms.items() if own != name):
            if all(_is_twin(name, *pair) for pair in zip(terms[name], other, strict=True)):
                terms[name] = other
                break


def _weights(checkpoint: Checkpoint) -> dict[str, Item]:
    items = {name: checkpoint.items[key] for name, key in names.matching_names(checkpoint).items()}
    return {name: item for name, item in items.items() if item.role is Role.WEIGHT}


def _pair(base: Checkpoint, checkpoint: Checkpoint) -> dict[str, Item]:
    """The input's weights under the base's names. A tied weight may be stored under fewer names in either."""
    ours, theirs = _weights(base), {_modern(name): item for name, item in _weights(checkpoint).items()}
    paired = {name: item for name in ours if (item := theirs.get(_modern(name)))}
    # A model with a head puts a prefix, such as `transformer.`, before the names of the same model without one.
    for prefix in sorted({f"{name.partition('.')[0]}." for name in (*ours, *theirs) if "." in name}):
        if 2 * len(paired) < min(len(ours), len(theirs)):
            for spell in (prefix.__add__, lambda name, prefix=prefix: name.removeprefix(prefix)):
                found = {name: item for name in ours if (item := theirs.get(spell(_modern(name))) or paired.get(name))}
                paired = max(paired, found, key=len)
    if not any(item.tensor.dtype.floating for item in paired.values()):
        name = next(iter(theirs), "")
        raise Error(checkpoint.label, f"{base.label} has none of its weights, such as '{name}'", "check 'base'")
    for name in (name for name in ours if name not in paired):
        if twin := next((other for other in paired if _is_twin(name, ours[name].tensor, ours[other].tensor)), None):
            paired[name] = paired[twin]
    return {name: item for name, item in paired.items() if _fits(item, ours[name]) or not _COMPUTED.search(name)}


def _modern(name: str) -> str:
    return _OLD_NORM.sub(lambda found: "weight" if found[0] == "gamma" else "bias", name)


def _is_twin(name: str, tensor: Tensor, other: Tensor) -> bool:
    """Whether they are tied, or a head is stored as a copy of the embedding."""
    if tensor is other or not _HEAD.search(name) or (tensor.dtype, tensor.shape) != (other.dtype, other.shape):
        return tensor is other
    return all(bytes(a) == bytes(b) for a, b in zip(tensor.blocks(Scratch()), other.blocks(Scratch()), strict=True))


def _is_missed(name: str, paired: Mapping[str, Item]) -> bool:
    """Whether an input needs it: it has its like in another layer, or another parameter of its module."""
    if _NEEDED.search(name):
        return True
    kind, module = re.sub(r"\d+", "#", name), _PARAMETER.sub("", name)
    return any(re.sub(r"\d+", "#", other) == kind or _PARAMETER.sub("", other) == module for other in paired)


def _check_shapes(name: str, tensors: Sequence[Tensor], checkpoints: Sequence[Checkpoint], remedy: str) -> None:
    model = tensors[0]
    for tensor, checkpoint in zip(tensors, checkpoints, strict=True):
        if tensor.shape != model.shape or tensor.dtype.kind != model.dtype.kind:
            ours, theirs = (t.dtype.name if tensor.shape == model.shape else list(t.shape) for t in (tensor, model))
            fact = f"'{name}' is {ours}, but {theirs} in the base {checkpoints[0].label}"
            raise Error(checkpoint.label, fact, remedy)


def _extra(checkpoint: Checkpoint, paired: Mapping[str, Item], policy: Policy, remedy: str) -> list[str]:
    """The weights that the base has no place for, which `copy` must name."""
    placed, combined = dict.fromkeys(item.tensor for item in paired.values()), policy.combined(checkpoint)
    extra = [
        name
        for name, item in _weights(checkpoint).items()
        if item.tensor not in placed
        and item.tensor.dtype.floating
        and not (_COMPUTED.search(name) or any(_is_twin(name, item.tensor, other) for other in placed))
    ]
    for name in (name for name in extra if name in combined):
        raise Error(checkpoint.label, f"the base has no '{name}'", remedy)
    return extra


def _fits(item: Item, place: Item) -> bool:
    return (item.tensor.shape, item.tensor.dtype.kind) == (place.tensor.shape, place.tensor.dtype.kind)


def _on_newest(
    base: Checkpoint, newest: Checkpoint, why: str, terms: dict[str, list[Tensor]], paired: Mapping[str, Item]
) -> Match:
    """A larger vocabulary or a new head loads only with the config and the tokenizer that go with it."""
    if newest.format != base.format:
        raise Error(newest.label, f"'{why}' does not fit the base {base.label}", "convert them to one format first")
    progress.notice(f"'{why}' does not fit the base, so the output has the structure and side files of {newest.label}")
    by_tensor = {paired[name].tensor: tensors for name, tensors in terms.items()}
    own = {name: by_tensor[item.tensor] for name, item in _weights(newest).items() if item.tensor in by_tensor}
    return Match(newest, own)


def rebased(matched: Match, label: str, dtype: DType | None) -> Checkpoint:
    """The base, with the weights of its one input in place of its own."""
    template, terms = matched
    keys, casts = names.matching_names(template), Casts(label)
    items = dict(template.items)
    for name, (_, own) in terms.items():
        place = items[keys[name]]
        items[keys[name]] = place._replace(tensor=casts.to(name, own, place.dtype_under(dtype)))
    return replace(template, label=label, items=items)
