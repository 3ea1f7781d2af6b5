"""`ema_weights`: the trainer's own moving average of the weights, in their place.

A copy is tied to its weight by the format, by its variable's name, by its name in a second state dict, or by its
position in a list. A position counts only where no other reading fits.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ckptbuild import formats
from ckptbuild.errors import Error, listing
from ckptbuild.tensors import names, origins
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role
from ckptbuild.tensors.tensor import Tensor

type _Items = Mapping[str, Item]
type _Pairs = dict[str, str]  # the key of a weight's copy, by its own

_EMA = re.compile(r"(?<!non[_-])(?<!no[_-])(?<![a-z])(ema|shadow(_params)?)(?![a-z])", re.IGNORECASE)
_LISTED = re.compile(r"(.*shadow_params)\.\d+")
_SHADOW = re.compile(r"(.+)/(?:ExponentialMovingAverage|EMA|ema)(?:_\d+)?")  # tf.train.ExponentialMovingAverage
_SLOT = re.compile(r"(?:.*?/)?average/(.+)|.*/([^/]+)_average")  # of Keras 2, and of Keras 3
_STATISTIC = re.compile(
    r"(^|[./])(running_(mean|var)|num_batches_tracked|moving_(mean|variance)|batch_normalization\w*/vars/[23])$"
)
_BY_NAME = "have the trainer copy the EMA into a model, with copy_to, and save that model's state dict"


class Taken(NamedTuple):
    checkpoint: Checkpoint  # with the copies under the weights' own keys and names
    copies: _Pairs
    notices: list[str]


def take(checkpoint: Checkpoint, keys: Sequence[str] = ()) -> Taken:
    """`keys` name the model, or the one to take of several copies."""
    items = dict(checkpoint.items)
    with formats.translating(checkpoint.label):
        pairs: _Pairs = getattr(formats.named(checkpoint.format).code, "ema_copies", lambda _: {})(checkpoint)
    if pairs:
        _check_positions(checkpoint, pairs, "load it in Keras, call optimizer.finalize_variable_values, and save it")
    spent = set((pairs := pairs or _by_variable(checkpoint)).values())
    if any(items[key].role is Role.OPTIMIZER for key in spent) and _is_untrained(checkpoint):
        raise Error(checkpoint.label, "its optimizer has made no step, so it has no EMA yet", "take a later checkpoint")

    every = _groups(checkpoint)
    marked = [name for name in every if _EMA.search(name)]
    models = {name: own for name, own in every.items() if name not in marked}
    chosen = [name for name in marked if name in keys]
    if not pairs and marked and not models and not any(map(_is_list, every.values())):
        return Taken(checkpoint, {}, [])  # all that was saved is the EMA
    taken: dict[str, str] = {}
    problems: list[Error] = []
    for name in chosen or marked:
        try:
            owner, found = _owner(checkpoint, name, every[name], models)
        except Error as error:
            problems.append(error)
            continue
        spent |= every[name].keys()
        if keys and not chosen and not any(f"{key}.".startswith(f"{owner}.") or owner.startswith(key) for key in keys):
            continue
        if taken.setdefault(owner, name) != name:
            fact = f"it has several EMA copies, '{taken[owner]}' and '{name}'"
            raise Error(checkpoint.label, fact, f"choose one, as in 'key: {name}'")
        pairs |= found
        if chosen:
            items |= {key: items[key]._replace(group=name) for key in models[owner]}

    tied = {items[key].tensor: copy for key, copy in pairs.items()}
    pairs = {key: tied[item.tensor] for key, item in checkpoint.weights().items() if item.tensor in tied} | pairs
    items |= {key: items[key].holding(items[copy].tensor) for key, copy in pairs.items()}
    result = checkpoint.with_items({k: i for k, i in items.items() if k not in spent or i.role is Role.OPTIMIZER})
    wanted = {key: item for key, item in names.with_key(result, keys).weights().items() if not item.loose}
    if wanted.keys().isdisjoint(pairs):
        fact = "no EMA copy is found" + (f" for {listing(f'{key!r}' for key in keys)}" if keys else " in it")
        raise next(iter(problems), Error(checkpoint.label, fact, "remove 'ema_weights'; 'key' can name any weights"))
    groups = {wanted[key].group for key in wanted if key in pairs} if not keys else set(keys)
    plain = [
        names.full_name(item)
        for key, item in wanted.items()
        if key not in pairs and item.group in groups and item.tensor.dtype.floating and not _is_statistic(item)
    ]
    return Taken(
        result, pairs, [f"these have no EMA copy, and are kept as they are: {listing(plain)}"] if plain else []
    )


def _is_statistic(item: Item) -> bool:
    return bool(_STATISTIC.search(item.name) or _STATISTIC.search(item.alias))


def _is_untrained(checkpoint: Checkpoint) -> bool:
    steps = checkpoint.values.get("iterations", checkpoint.values.get("optimizer/iterations"))
    return bool((steps.number() if isinstance(steps, Tensor) else steps) == 0)


def _by_variable(checkpoint: Checkpoint) -> _Pairs:
    """TensorFlow and Keras name a copy after its variable, perhaps inside a further scope."""
    named: dict[str, list[str]] = {}
    for key, item in checkpoint.weights().items():
        own = item.alias or item.name
        for spelling in {own, own.replace("/", "_")}:
            named.setdefault(spelling, []).append(key)
    pairs: _Pairs = {}
    for key, item in checkpoint.items.items():
        slot = item.role is Role.OPTIMIZER
        if not (match := (_SLOT if slot else _SHADOW).fullmatch(item.alias or item.name)):
            continue
        scopes = match[match.lastindex or 0].split("/")
        tails = ("/".join(scopes[first:]) for first in range(1 if slot else len(scopes)))
        found = next((named[tail] for tail in tails if tail in named), [])
        found = [one for one in found if checkpoint.items[one].tensor.shape == item.tensor.shape]
        if not found and not slot:
            continue  # the average of a tensor that is no variable, such as a loss or a batch's mean
        if len(found) != 1 or pairs.setdefault(found[0], key) != key:
            fact = f"'{item.name}' is not the one EMA copy of one variable"
            raise Error(checkpoint.label, fact, "assign the averages to the variables in the trainer, and save those")
    return pairs


def _groups(checkpoint: Checkpoint) -> dict[str, dict[str, Item]]:
    """Each state dict, and each list of shadow parameters, by its path."""
    found: dict[str, dict[str, Item]] = {}
    for key, item in checkpoint.weights().items():
        if listed := _LISTED.fullmatch(names.full_name(item)):
            found.setdefault(listed[1], {})[key] = item
        elif not item.loose:
            found.setdefault(item.group, {})[key] = item
    return found


def _is_list(items: _Items) -> bool:
    return all(_LISTED.fullmatch(names.full_name(item)) for item in items.values())


def _owner(checkpoint: Checkpoint, name: str, copies: _Items, models: Mapping[str, _Items]) -> tuple[str, _Pairs]:
    """The model that these are copies of: the one that they are named after, or else the only one that they fit."""
    stem = _EMA.sub("", name).strip("._-")
    models = {stem: models[stem]} if stem and stem in models else models
    listed = _is_list(copies)
    remedy = _BY_NAME if listed else f"export it as it is, with 'key: {name}' and no 'ema_weights'"
    fits = {
        model: pairs
        for model, own in models.items()
        if (pairs := _by_position(checkpoint.label, name, copies, own) if listed else _by_name(copies, own))
    }
    if len(fits) != 1:
        which = listing(f"'{model}'" for model in fits) if fits else "none of its state dicts"
        raise Error(checkpoint.label, f"the EMA copy '{name}' fits {which}", remedy)
    ((owner, pairs),) = fits.items()
    if listed:
        _check_positions(checkpoint, pairs, remedy)
    return owner, pairs


def _by_name(copies: _Items, model: _Items) -> _Pairs:
    keys = {item.name: key for key, item in names.unwrapped(model).items()}
    # A scalar that the model lacks is a count or a decay.
    own = {key: item for key, item in names.unwrapped(copies).items() if item.name in keys or item.tensor.shape}
    if all(item.name in keys and model[keys[item.name]].tensor.shape == item.tensor.shape for item in own.values()):
        return {keys[item.name]: key for key, item in own.items()}
    return {}


def _by_position(label: str, name: str, copies: _Items, model: _Items) -> _Pairs:
    """The list follows `parameters()`: the state dict without buffers and repeats, and perhaps without frozen ones."""

    def earliest(wanted: Iterable[str], among: Iterable[str]) -> list[str]:
        rest = iter(among)
        return [next((key for key in rest if kind(model[key]) == kind(copies[copy])), "") for copy in wanted]

    def kind(item: Item) -> object:
        return item.tensor.shape, item.tensor.dtype.floating

    firsts = {item.tensor: key for key, item in reversed(list(model.items()))}
    candidates = [key for key, item in model.items() if firsts[item.tensor] == key and not _STATISTIC.search(item.name)]
    early = earliest(copies, candidates)
    if not all(early):
        return {}
    # Any other match lies between the earliest and the latest.
    late = earliest(reversed(list(copies)), reversed(candidates))[::-1]
    for copy, first, last in zip(copies.values(), early, late, strict=True):
        if first != last:
            fact = (
                f"'{name}' has no names, and fewer tensors than the state dict, as with frozen parameters or buffers, "
                f"so '{names.full_name(copy)}' may be the copy of '{model[first].name}' or of '{model[last].name}'"
            )
            raise Error(label, fact, _BY_NAME)
    return dict(zip(early, copies, strict=True))


def _check_positions(checkpoint: Checkpoint, pairs: _Pairs, remedy: str) -> None:
    """Shapes cannot show that a list is in another order, or of other weights, but values can."""
    weights = checkpoint.weights()
    copies = {key: checkpoint.items[copy].tensor for key, copy in pairs.items()}
    spent = set(pairs.values())
    if mistaken := origins.misplaced(copies, {key: item.tensor for key, item in weights.items() if key not in spent}):
        key, other = mistaken
        fact = (
            f"'{names.full_name(checkpoint.items[pairs[key]])}' stands where the EMA copy of '{weights[key].name}' "
            f"would, but its values are those of '{weights[other].name}'"
        )
        raise Error(checkpoint.label, fact, remedy)
