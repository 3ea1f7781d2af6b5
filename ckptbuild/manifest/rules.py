"""Validated declarations as rules, checked against each other."""

import os
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from ckptbuild import environment
from ckptbuild.engine import graph
from ckptbuild.engine.lock import Record
from ckptbuild.engine.workspace import FOLDER
from ckptbuild.errors import Error, suggest
from ckptbuild.manifest.document import Document
from ckptbuild.manifest.expand import Declared, Expansion
from ckptbuild.manifest.schema import BAD_REGEX
from ckptbuild.methods.base import Cumulative, Search
from ckptbuild.options import BadOption
from ckptbuild.rules.average import Average
from ckptbuild.rules.base import Declaration, Rule, listed
from ckptbuild.rules.command import Command
from ckptbuild.rules.export import Export
from ckptbuild.rules.options import AverageOptions, ChoosingOptions, SourceOptions, StreamingOptions, kinds
from ckptbuild.rules.shell import Script
from ckptbuild.runs.source import Source
from ckptbuild.storage import globs
from ckptbuild.storage.entries import RealPaths, relative, resolve

_ORDERED = ("rename", "tensors")  # mappings whose order counts, which the lock would sort


def make(document: Document, root: str, expansion: Expansion, protected: list[str]) -> dict[str, Rule]:
    declared = expansion.declared
    sources = {
        name: _source(document, one)._replace(name=name if one.path[1:] and document.lines else "")
        for name, one in declared.items()
        if one.kind == "source"
    }
    meanings: dict[str, Source | list[str]] = {**sources, **expansion.groups}
    rules = {}
    for name, one in declared.items():
        if one.kind != "source":
            try:
                rules[name] = _kind(one)(_declaration(document, root, name, declared, meanings))
            except BadOption as error:
                raise document.error((*one.path, error.key), error.fact, error.remedy) from None
    try:
        graph.ordered(rules, rules)
    except graph.Cycle as cycle:
        names = cycle.args[0]
        raise document.error(declared[names[0]].path, f"a cycle: {' -> '.join(names)}", "remove one link") from None
    _check_outputs(document, root, rules, declared, protected)
    _follow_needs(root, rules, declared)
    _link_evaluations(document, rules, declared)
    return rules


def revive(root: str, record: Record, values: Mapping[str, str]) -> Rule | None:
    """The rule that made a record, whatever the manifest says now. It can judge the record, but not build."""
    try:
        options = environment.expand(record["recipe"], {**os.environ, **values})
        options |= {key: dict(options[key]) for key in _ORDERED if isinstance(options.get(key), list)}
        declared = {name: Declared((), "source", one, one, {}) for name, one in options.pop("sources", {}).items()}
        names = {name: _source(Document(""), one) for name, one in declared.items()}
        names |= {path: Source([path]) for path in listed(options.get("from")) if "/" in path}
        kind = _kind(Declared((), record["rule"].partition("/")[0], options, options, {}))
        rule = kind(Declaration("", root, options, record["recipe"], {}, names))
    except Error, LookupError, TypeError, ValueError, AttributeError:  # another release's, or edited by hand
        return None
    return rule if rule.rule == record["rule"] else None


def _follow_needs(root: str, rules: Mapping[str, Rule], declared: Mapping[str, Declared]) -> None:
    """A glob or a folder under `needs` brings in the targets whose outputs it covers, except those that come later."""

    @cache
    def covered(pattern: str) -> list[str]:
        if f"{root}{os.sep}".startswith(resolve(root, pattern) + os.sep):  # the project's own files are meant
            return []
        reaches = globs.reach(root, pattern)
        return [name for name, rule in rules.items() if any(reaches(output.path) for output in rule.outputs)]

    for name, rule in rules.items():
        for pattern in (pattern for pattern in rule.options.needs if pattern not in rule.names):
            for other in covered(pattern):
                siblings = declared[other].path == declared[name].path
                if not siblings and other not in rule.after and name not in graph.ordered(rules, [other]):
                    rule.after.append(other)


def _link_evaluations(document: Document, rules: Mapping[str, Rule], declared: Mapping[str, Declared]) -> None:
    """Tell each evaluation who chooses from it. A candidate that is not kept comes after what the evaluation needs."""
    for name, rule in rules.items():
        if not rule.after:
            continue
        for other in rule.options.view(ChoosingOptions).from_:
            made = [rules[target] for target in meaning] if isinstance(meaning := rule.names.get(other), list) else []
            options = rule.options.view(StreamingOptions)
            sliding = made and made[0].options.given.get("sliding") and other not in rules and not options.sliding
            if (
                any(one.kind == "evaluation" for one in made) or (sliding and rule.kind == "export")
            ) and not options.best:
                fact = f"'{other}' stands for several candidates"
                raise document.error((*declared[name].path, "from"), fact, "choose among them with 'best'")
            for one in made:
                one.choices += filter(None, [options.best])
        first = [other for other in rule.after if other not in rule.scored] if rule.scored else []
        for candidate in (rules[other] for other in rule.scored if first and rules[other].transient):
            candidate.after += [other for other in first if candidate.name not in graph.ordered(rules, [other])]


def _kind(one: Declared) -> type[Rule]:
    if one.kind == "evaluation":
        from ckptbuild.rules.evaluation import Evaluation

        return Evaluation
    if one.kind != "average":
        return Export if one.kind == "export" else Command
    method = AverageOptions(one.options).chosen_method()
    if isinstance(method, Search):
        from ckptbuild.rules.searching import Searching

        return Searching
    if isinstance(method, Cumulative) and method.running:
        from ckptbuild.rules.running import Running

        return Running
    return Average


def _source(document: Document, one: Declared) -> Source:
    options = SourceOptions(one.options if isinstance(one.options, dict) else {"path": one.options})
    if "(" in (step := options.step):
        try:
            groups = re.compile(step).groups
        except BAD_REGEX as error:
            raise document.error((*one.path, "step"), f"'step' is not a regex ({error})") from None
        if groups != 1:
            raise document.error((*one.path, "step"), f"the regex in 'step' needs one group, and has {groups}")
    return Source(options.path, options.key, step or None, options.metrics, "globbed" in options.given)


def _declaration(
    document: Document,
    root: str,
    name: str,
    declared: Mapping[str, Declared],
    meanings: Mapping[str, Source | list[str]],
) -> Declaration:
    one = declared[name]
    fields, mentioned = kinds()[one.kind].fields, list[str]()
    paths: dict[str, Source | list[str]] = {}  # they stand for sources, and are in the recipe as they are
    for key in sorted([key for key in one.options if fields[key].names_checkpoints], key="from".__ne__):
        for other in listed(one.options[key]):
            if other in meanings:
                mentioned.append(other)
            elif "/" in other:
                paths[other] = Source([other], name="run")
            elif other != "auto" or key == "from":
                is_path = re.search(r"[*]", other) or os.path.lexists(resolve(root, other))
                remedy = f"write './{other}' for a path" if is_path else suggest(other, meanings.keys() - {name})
                raise document.error((*one.path, key), f"there is no source or target '{other}'", remedy)
    scripts = {key: value for key, value in one.options.items() if isinstance(value, Script)}
    mentioned += [other for key, value in one.options.items() if fields[key].is_input for other in listed(value)]
    mentioned += [
        other for key, script in scripts.items() for other in script.references if other != fields[key].script
    ]
    if "best" in one.options:  # a source's metrics may be a target's output
        sources_used = [source for other in mentioned if isinstance(source := meanings.get(other), Source)]
        mentioned += (log for source in sources_used for log in source.metrics if isinstance(meanings.get(log), list))
    names = {other: meanings[other] for other in mentioned if other in meanings}
    sources = {other: declared[other] for other in names if isinstance(names[other], Source)}

    recipe: dict[str, Any] = {
        key: str(v) if key in scripts else v for key, v in one.masked.items() if fields[key].in_recipe
    }
    for key in _ORDERED:
        if isinstance(recipe.get(key), dict):
            recipe[key] = list(map(list, recipe[key].items()))
    if sources:
        recipe["sources"] = {other: source.masked for other, source in sources.items()}
    environment = {key: value for part in (one, *sources.values()) for key, value in part.environment.items()}
    return Declaration(name, root, one.options, recipe, environment, names | paths)


def _check_outputs(
    document: Document, root: str, rules: Mapping[str, Rule], declared: Mapping[str, Declared], protected: list[str]
) -> None:
    place = RealPaths().of
    owners: dict[str, str] = {}

    @cache
    def owner_above(path: str) -> str | None:
        """The target whose output is or holds a path."""
        folder, name = os.path.split(path)
        return owners.get(path) or (owner_above(folder) if name else None)

    def refuse(name: str, message: str) -> Exception:
        return document.error((*declared[name].path, "output"), message)

    for name, rule in rules.items():
        for output in (*rule.outputs, *(output.plus(".state") for output in rule.outputs if rule.accumulates)):
            if (first := owners.setdefault(place(output.path), name)) != name:
                raise refuse(name, f"{name} and {first} both write {output}; give each its own 'output'")
    for name, rule in rules.items():
        if other := owner_above(os.path.dirname(place(rule.outputs[0].path))):
            raise refuse(name, f"its output lies inside that of {other}; give each its own 'output'")
        if FOLDER in rule.outputs[0].path.split(os.sep):
            raise refuse(name, f"{FOLDER} may be deleted at any time; put 'output' elsewhere")
    for path in protected:
        if other := owner_above(place(path)):
            raise refuse(other, f"its output would replace {relative(root, path)}; give it a path of its own")
    for pattern, name in {path: user for user in reversed(list(rules)) for path in rules[user].paths()}.items():
        fixed = resolve(root, globs.fixed_part(pattern))
        if other := owner_above(place(fixed)) or owner_above(os.path.realpath(fixed)):
            remedy = "give it another 'output'" if other == name else f"name '{other}' in place of the path"
            raise refuse(other, f"its output is or holds {pattern}, an input of {name}; {remedy}")
