"""Which saves are of one run: by their names, and by their tensors where the names leave that open."""

from collections.abc import Sequence

from ckptbuild.runs import names, order
from ckptbuild.runs.member import LeftOut, grouped
from ckptbuild.runs.names import Name
from ckptbuild.runs.order import Named
from ckptbuild.runs.save import Save
from ckptbuild.runs.source import Source


def split(named: Named, source: Source, left_out: list[LeftOut]) -> dict[object, Named]:
    """Each series by its identity. A name whose number turns out to tell no time loses its clock, in `named` too."""
    groups = _by_names(named, source)
    if len(groups) > 1 and _is_one_by_stored_steps(named):
        return {(): named}
    result: dict[object, Named] = {}
    for identity, group in groups.items():
        if not source.step and _numbers_models(group):
            named |= {save: name.without_clocks() for save, name in group.items()}
            result |= {save.entry.path: {save: named[save]} for save in group}
            continue
        result[identity], *others = _by_models(group, source)
        labelled = others and any(name.scheme.labelled for name in result[identity].values())
        for other in others:
            if labelled and not any(name.is_numbered for name in other.values()):
                left_out += (LeftOut(save, "other model", "which is not the run's model") for save in other)
            else:
                result[next(iter(other)).entry.path] = other
    return result


def difference(saves: Sequence[Save], *, by_weights: bool = True) -> str:
    """Why they are not one model at several times, or ''. The weights of only the last two are looked at."""
    sound = [save for save in saves if not save.fault()]
    if any(not save.has_tensors_of(sound[-1]) for save in sound):
        return "their tensors differ"
    return "their weights are unrelated" if by_weights and sound[1:] and sound[-1].is_unrelated_to(sound[-2]) else ""


def _by_names(named: Named, source: Source) -> dict[object, Named]:
    """A file with no number of its own goes with the only series around it."""

    def identity(name: Name) -> object:
        return (name.folder,) if source.step else name.series

    groups: dict[object, Named] = {}
    rest: list[tuple[Save, Name]] = []
    for save, name in named.items():
        if name.is_numbered:
            groups.setdefault(identity(name), {})[save] = name
        else:
            rest.append((save, name))
    folders = {key: next(iter(group.values())).folder for key, group in groups.items()}
    for save, name in sorted(rest, key=lambda pair: pair[1].scheme.alias):
        if name.scheme.alias and not folders:  # the series may have only scores in its names
            folders = {key: next(iter(group.values())).folder for key, group in groups.items() if len(group) > 1}
        around = [name.series] if name.series in folders else [k for k in folders if _is_around(name, folders[k])]
        vouched = len(around) == 1 and (name.scheme.alias or around == [name.series])
        if name.scheme.guessed and name.scheme.clocks and len(named) > 1 and not vouched:
            name = name.without_clocks()
        groups.setdefault(around[0] if len(around) == 1 else identity(name), {})[save] = name
    return groups


def _is_around(name: Name, folder: str) -> bool:
    """Whether it lies beside a series or above it, or below it in a folder such as best/."""
    below = not folder or f"{name.folder}/".startswith(f"{folder}/")
    return f"{folder}/".startswith(f"{name.folder}/") or not name.folder or (below and not name.scheme.clocks)


def _is_one_by_stored_steps(named: Named) -> bool:
    """Whether they are files side by side, with plain names, that hold one model and each a step of its own."""
    if not all(not name.scheme.clocks and names.is_plain(name.text) for name in named.values()):
        return False
    by_step = {step: save for save in named if not save.entry.is_folder() and (step := save.stored().step) is not None}
    beside = len({name.folder for name in named.values()}) == 1
    return beside and len(by_step) == len(named) and not difference([by_step[step] for step in sorted(by_step)])


def _numbers_models(group: Named) -> bool:
    """Whether a number with no label tells models apart, as in resnet18 and resnet34, or in an ensemble."""
    times = {save: name.time for save, name in group.items() if name.scheme.bare}
    sound = [save for save in order.sample(sorted(times, key=times.__getitem__)) if not save.fault()]
    if len(sound) < 2:
        return False
    labelled = group[sound[-1]].scheme.labelled
    for clock in () if labelled else ("step", "epoch"):
        stored = {save: getattr(save.facts(), clock) for save in sound}
        if any(all(stored[save] == times[save][0] + lead for save in sound) for lead in (0, 1, -1)):
            return False
    # Over a long interval, which is a round number, the weights of one run may lose all likeness.
    return bool(difference(sound, by_weights=not labelled and (times[sound[-1]][0] - times[sound[-2]][0]) % 5 != 0))


def _by_models(group: Named, source: Source) -> list[Named]:
    """Of those that are named alike, the newest stands for all. The first model is the series' own."""

    def is_other(save: Save, first: Save) -> bool:
        own, theirs = ({*one.stored().keys, *one.stored().metrics} for one in (save, first))
        told = source.step and order.as_told(save, source.step) is not None
        competes = group[save].scheme.clocks or told or own & theirs  # else it has no place in the order anyway
        copy = names.VARIANTS & (group[save].scheme.words - group[first].scheme.words)
        return bool(competes and (copy or not save.has_tensors_of(first)))

    if len(kinds := grouped(group, lambda save: group[save].series[1:])) == 1:
        return [group]
    models: dict[Save, Named] = {}
    for saves in kinds.values():
        newest = sorted(saves, key=lambda save: group[save].time, reverse=True)
        sound = next((save for save in newest if not save.fault()), newest[0])
        first = next((first for first in models if not is_other(sound, first)), sound)
        models.setdefault(first, {}).update((save, group[save]) for save in saves)
    return list(models.values())
