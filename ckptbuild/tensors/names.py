"""Which tensors are the weights, and what they are called."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ckptbuild.errors import Error, listing, suggest
from ckptbuild.tensors.checkpoint import Checkpoint, Item, Role

_WRAPPER = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_SETTINGS = re.compile(r"(datamodule_)?hyper_parameters(\.|$)")  # Lightning's copy of the constructor's arguments
_WHOLE_MODEL = re.compile(r"(.*\.)?(model|net|network|module|weights|(model_|net_)?state(_dict)?)", re.IGNORECASE)
_TRAINING_AID = re.compile(
    r"(?<![a-z])(args|cfg|config|hparams|criterion|loss|metric|meter|scheduler|scaler|rng|transform)s?(?![a-z])",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(?<![a-z])(mean|std|var|min|max|count|total|sum|n)(?![a-z])")
_SMALL = 4  # a bystander has at most one value for this many of the model's


def full_name(item: Item) -> str:
    return f"{item.group}.{item.name}" if item.group else item.name


def groups(checkpoint: Checkpoint) -> list[str]:
    """The dotted paths of its state dicts."""
    return list(checkpoint.once(_groups))


def _groups(checkpoint: Checkpoint) -> dict[str, None]:
    return dict.fromkeys([item.group for item in checkpoint.weights().values() if not item.loose])


def model_groups(checkpoint: Checkpoint) -> list[str]:
    """The state dicts that may be the model. Size alone rules none out, since a head is small beside its backbone."""
    every = groups(checkpoint)
    found = [group for group in every if not _SETTINGS.match(group)] or every
    if len(found) < 2:
        return found
    weights = [item for item in checkpoint.weights().values() if not item.loose]
    sizes: Counter[str] = Counter()
    for item in weights:
        sizes[item.group] += item.tensor.count
    largest = max(found, key=sizes.__getitem__)
    if not _WHOLE_MODEL.fullmatch(largest):
        return found
    learnt = {item.group for item in weights if len(item.tensor.shape) > 1 or not _STATISTIC.search(item.name)}
    aids = {group for group in found if group not in learnt or _TRAINING_AID.search(group)} - {largest}
    return [group for group in found if group not in aids or sizes[group] * _SMALL > sizes[largest]]


def the_model(checkpoint: Checkpoint) -> Checkpoint:
    """What an export takes where no key is given: the weights of the one model, without those beside it."""
    found = model_groups(checkpoint)
    if len(found) > 1:
        choices = listing((f"'{group}'" for group in found), 20)
        raise Error(checkpoint.label, f"it has several state dicts, {choices}", "choose with 'key'")
    beside = {own: item for own, item in checkpoint.weights().items() if item.loose or item.group not in found}
    return checkpoint.with_items({**checkpoint.items, **{own: _demoted(item) for own, item in beside.items()}})


def beside_the_model(checkpoint: Checkpoint) -> list[str]:
    """The keys that would name what `the_model` leaves out."""
    found = model_groups(checkpoint)
    loose = (re.sub(r"\.\d+$", "", item.name) for item in checkpoint.weights().values() if item.loose)
    return list(dict.fromkeys([*(group for group in groups(checkpoint) if group not in found), *loose]))


def _demoted(item: Item) -> Item:
    return item._replace(role=Role.OTHER, name=full_name(item), group="", loose=False)


def under(checkpoint: Checkpoint, key: str) -> dict[str, str]:
    """The items below a dotted path, with their names from there on."""
    names = {own: full_name(item) for own, item in checkpoint.items.items()}
    found = {
        own: name[len(key) + 1 :] or key for own, name in names.items() if f"{name}.".startswith((f"{key}.", f"{key}/"))
    }
    # An optimizer inside the named part is still an optimizer, unless it is all that was named.
    return {own: name for own, name in found.items() if checkpoint.items[own].role is not Role.OPTIMIZER} or found


def with_key(checkpoint: Checkpoint, keys: Sequence[str]) -> Checkpoint:
    """Make the weights exactly those below the keys, each key one state dict."""
    if not keys:
        return checkpoint
    items = {own: _demoted(item) if item.role is Role.WEIGHT else item for own, item in checkpoint.items.items()}
    for key in keys:
        if not (found := under(checkpoint, key)):
            tops = {re.split(r"[./]", item.name)[0] for item in checkpoint.weights().values()}
            choices = [group for group in groups(checkpoint) if group] or tops
            raise Error(checkpoint.label, f"it has no tensors under the key '{key}'", suggest(key, choices))
        items |= {own: items[own]._replace(role=Role.WEIGHT, name=name, group=key) for own, name in found.items()}
    return checkpoint.with_items(items)


def matching_names(checkpoint: Checkpoint) -> Mapping[str, str]:
    """Each item's key, by the name under which inputs are compared. A lone state dict's own path is no part of it."""
    return checkpoint.once(_matching_names)


def _matching_names(checkpoint: Checkpoint) -> dict[str, str]:
    single = len(groups(checkpoint)) == 1
    items = checkpoint.items
    names = [item.name for item in items.values()] if single else list(map(full_name, items.values()))
    for spellings in ([_WRAPPER.sub("", name) for name in names] if _may_be_wrapped(names) else (), names):
        if len(candidate := dict(zip(spellings, items, strict=False))) == len(items):
            return candidate
    return {key: key for key in items}


def _may_be_wrapped(names: Sequence[str]) -> bool:
    return "module." in (every := " ".join(names)) or "_orig_mod." in every


def matches(patterns: Sequence[str], *names: str) -> bool:
    return any(name and re.search(pattern, name) for pattern in patterns for name in names)


def unwrapped(items: Mapping[str, Item]) -> dict[str, Item]:
    """Strip what torch.compile and DataParallel add. A `module` that has siblings is a real submodule, and stays."""
    if not _may_be_wrapped([item.name for item in items.values()]):
        return dict(items)
    result = {key: item._replace(name=_COMPILED.sub("", item.name)) for key, item in items.items()}
    for group in {item.group for item in result.values()}:
        own = [key for key, item in result.items() if item.group == group and item.role is Role.WEIGHT]
        floating = [key for key in own if result[key].tensor.dtype.floating]
        while floating and all(result[key].name.startswith("module.") for key in floating):
            result |= {key: result[key]._replace(name=result[key].name.removeprefix("module.")) for key in own}
            # The counter of an AveragedModel, which goes with its wrapper.
            result = {key: item for key, item in result.items() if (item.group, item.name) != (group, "n_averaged")}
            own = [key for key in own if key in result]
    return result


def renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        try:
            result, count = re.subn(pattern, replacement, name, count=1)
        except (re.error, IndexError) as error:
            raise Error(f"rename: '{replacement}' is no valid replacement ({error})", "write groups as \\1") from error
        if count:
            return result
    return name


def by_name(label: str, items: Iterable[tuple[str, Item]]) -> dict[str, Item]:
    """Items under their final names, which must differ."""
    result: dict[str, Item] = {}
    origins: dict[str, str] = {}
    for key, item in items:
        if origins.setdefault(item.name, key) != key:
            both = listing([f"'{origins[item.name]}'", f"'{key}'"])
            raise Error(label, f"{both} would both be called '{item.name}'", "change 'rename', or exclude one")
        result[item.name] = item
    return result
