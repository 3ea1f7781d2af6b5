"""`sliding`: a target `name@step` for each checkpoint that ends a full selection, now or when the lock was written."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckptbuild import environment
from ckptbuild.engine import graph
from ckptbuild.engine.target import Context, Settings
from ckptbuild.engine.workspace import Project, Workspace
from ckptbuild.errors import Error, TooFew
from ckptbuild.manifest.expand import STEP, Declared, Expansion
from ckptbuild.progress import Progress
from ckptbuild.rules.base import Rule
from ckptbuild.rules.streaming import Streaming


def expanded(project: Project, rules: Mapping[str, Rule], expansion: Expansion) -> Expansion:
    """A declaration stays among the targets while it has no window, or a fault to report."""
    outputs = {name: rule.outputs[0] for name, rule in rules.items()}
    context = Context(Workspace(project), Settings(dry_run=True), outputs)
    locked: dict[str, list[tuple[int, dict[str, Any]]]] = {}
    for name, record in context.workspace.lock.targets.items():
        if type(end := _end_of(record["recipe"])) is int:
            locked.setdefault(name.removesuffix(str(end))[:-1], []).append((end, record["recipe"]))
    windows: dict[str, dict[str, Declared]] = {}
    ends: dict[str, list[int]] = {}
    for name in graph.ordered(rules, rules):
        if not (isinstance(rule := rules[name], Streaming) and rule.options.sliding):
            continue
        one, failed = expansion.declared[name], False
        if rule.after and (earlier := rule.options.from_[0]) in ends:  # one for each window of another
            own = {end: {"from": _name(earlier, end)} for end in ends[earlier]}
        else:
            own = {end: {} for end, recipe in locked.get(name, []) if _terms(recipe) == _terms(rule.recipe)}
            try:
                with suppress(TooFew), Progress().active():
                    own |= {end: {} for end in rule.window_ends(context)}
            except Error, OSError:
                failed = True
        ends[name] = sorted(own)
        windows[name] = {_name(name, end): _window(one, end, own[end]) for end in ends[name]}
        windows[name] |= {name: one} if failed or not own else {}

    def members(names: list[str]) -> Iterator[str]:
        return (window for name in names for window in windows.get(name, [name]))

    declared = {w: new for name, one in expansion.declared.items() for w, new in windows.get(name, {name: one}).items()}
    groups = {window: [window] for own in windows.values() for window in own}
    groups |= {name: list(members(names)) for name, names in expansion.groups.items()}
    return expansion._replace(declared=declared, groups=groups)


def _name(name: str, end: int) -> str:
    return f"{name}{',' if '@' in name else '@'}{end}"


def _end_of(recipe: Mapping[str, Any]) -> object:
    return sliding.get("end") if isinstance(sliding := recipe.get("sliding"), dict) else None


def _terms(recipe: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in recipe.items() if key not in ("sliding", "output")}


def _window(one: Declared, end: int, changes: Mapping[str, Any]) -> Declared:
    options, masked = ({**given, **changes, "sliding": {"end": end}} for given in (one.options, one.masked))
    for key in options.keys() & {"output", "publish"}:
        real, masked[key] = (given[key].replace(STEP, str(end)) for given in (options, masked))
        options[key] = environment.paired(real, masked[key])
    return one._replace(options=options, masked=masked)
