"""A manifest's sections as sources and targets, with variables filled in and matrices multiplied out."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ckptbuild import environment, limits
from ckptbuild.errors import UsageError, suggest
from ckptbuild.manifest import schema
from ckptbuild.manifest.document import Document, Path, as_text
from ckptbuild.manifest.variables import Variables
from ckptbuild.rules.options import kinds
from ckptbuild.storage import globs

SECTIONS = {kind.section: name for name, kind in kinds().items()}
STEP = "${step}"  # left in the output of a sliding target, until its windows are known
_TARGET_BYTES = 1000  # about what the smallest target takes in memory


class Declared(NamedTuple):
    """A source or a target, not yet validated."""

    path: Path
    kind: str
    options: Any
    masked: Any  # the same, with `${env.NAME}` as typed
    environment: dict[str, str]


class Expansion(NamedTuple):
    declared: dict[str, Declared]
    groups: dict[str, list[str]]  # what each target's name stands for: itself, or all of its matrix
    globbed: Collection[str] = ()  # the declarations whose matrix has a glob


def expand(document: Document, root: str, overrides: Mapping[str, Any]) -> Expansion:
    top = {} if document.value is None else document.value
    top = {key: value for key, value in top.items() if not key.startswith("x-")} if isinstance(top, dict) else top
    known = ("vars", *SECTIONS)
    if not isinstance(top, dict) or any(key not in known or not isinstance(top[key] or {}, dict) for key in top):
        outline = (
            {key: {} if isinstance(value, dict) else value for key, value in top.items()}
            if isinstance(top, dict)
            else top
        )
        schema.validate(document, [((), "", outline)])
    declared = top.get("vars") or {}
    for name in overrides.keys() - declared.keys():
        raise UsageError(f"--set {name}: {document.label} has no such variable", suggest(name, declared))
    _check_names(document, top)
    real, masking = (Variables(document, {**declared, **overrides}, masking=mask) for mask in (False, True))

    cases = [
        ((section, name), full_name, value, local)
        for section in top
        if section != "vars"
        for name, value in (top[section] or {}).items()
        for full_name, local in _cases(document, root, real, (section, name), value)
    ]
    groups: dict[str, list[str]] = {
        name: [] for section in top if section not in ("vars", "sources") for name in top[section] or ()
    }
    for (section, name), full_name, _, _ in cases:
        if section != "sources":
            groups.setdefault(name, []).append(full_name)
            groups[full_name] = [full_name]
    names = dict.fromkeys([*groups, *(top.get("sources") or ())])

    result: dict[str, Declared] = {}
    for path, full_name, value, local in cases:
        kind, real.environment = SECTIONS[path[0]], {}
        options = _fill(real, kind, value, path, local, names)
        masked = _fill(masking, kind, value, path, local, names) if real.environment else options
        if full_name in result:
            raise document.error((*path, "matrix"), f"its matrix gives {full_name} twice", "remove the repeated value")
        result[full_name] = Declared(
            path, kind, environment.paired(options, masked) if real.environment else options, masked, real.environment
        )
    for name in top.get("averages") or ():
        _share_out_keys([result[target] for target in groups[name]])
    globbed = [
        name for section in top.keys() - {"vars"} for name, value in (top[section] or {}).items() if _has_glob(value)
    ]
    return Expansion(result, groups, globbed)


def _share_out_keys(sweep: list[Declared]) -> None:
    """In a matrix over methods, a key that only some of them take is left out of the others."""
    if len(sweep) < 2 or not (choice := (kind := kinds()[sweep[0].kind]).choice):
        return
    values = [str(one.options.get(choice.key)) for one in sweep]
    for key in sweep[0].options.keys() - kind.options.fields.keys():
        owners = set(choice.owners(key)) & set(values)
        for one in (one for one, value in zip(sweep, values, strict=True) if owners and value not in owners):
            del one.options[key]
            one.masked.pop(key, None)


def _check_names(document: Document, top: dict[str, Any]) -> None:
    owners: dict[str, str] = {}
    for section, entries in top.items():
        for name in entries or ():
            if not re.fullmatch(r"\w[\w.-]*", name):
                schema.validate(document, [((section, name), "name", name)])
            if owners.setdefault(name, section) != section:
                raise document.error((section, name), f"the name '{name}' is also in {owners[name]}", "rename one")


def _cases(
    document: Document, root: str, variables: Variables, path: tuple[str, str], value: Any
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the matrix values of each target that a declaration gives."""
    if not isinstance(value, dict) or "matrix" not in value or path[0] == "sources":
        yield path[1], {}
        return
    place = (*path, "matrix")
    variables.environment = {}
    matrix = variables.fill(value["matrix"], place, {})
    if variables.environment:
        raise document.error(place, "a matrix's values go into the lock, so none may come from ${env...}", "use --set")
    axes = list(matrix.values()) if isinstance(matrix, dict) else []
    if not axes or not all(map(_is_axis, axes)):
        schema.validate(document, [(place, "matrix", matrix)])
    axes = [globs.wildcard_texts(root, axis["glob"]) if isinstance(axis, dict) else axis for axis in axes]
    if math.prod(map(len, axes)) > limits.MATRIX:
        raise document.error(place, f"its matrix gives over {limits.MATRIX:,} targets, which is the limit")
    # Each target is a copy of the declaration, under a name made of its values.
    size = _TARGET_BYTES + len(str(value | {"matrix": [max(map(_label, axis), key=len, default="") for axis in axes]}))
    variables.spend(size * math.prod(map(len, axes)), place)
    # The name is also the default output's, so it may not lead to another folder.
    labels = [[re.sub(r"[/\\\0]", "_", _label(value)) for value in axis] for axis in axes]
    for label, values in zip(itertools.product(*labels), itertools.product(*axes), strict=True):
        yield f"{path[1]}@{','.join(label)}", dict(zip(matrix, values, strict=True))


def _has_glob(value: Any) -> bool:
    matrix = value.get("matrix") if isinstance(value, dict) else None
    return isinstance(matrix, dict) and any(isinstance(axis, dict) for axis in matrix.values())


def _is_axis(axis: Any) -> bool:
    """So that a valid manifest need not load the validator."""
    if isinstance(axis, dict):
        return list(axis) == ["glob"] and isinstance(axis["glob"], str)
    values = (
        [one for value in axis for one in (value if type(value) is list else [value])] if type(axis) is list else []
    )
    return bool(values) and all(isinstance(value, str | int | float) for value in values)


def _label(value: Any) -> str:
    return "+".join(map(as_text, value)) if isinstance(value, list) else as_text(value)


def _fill(
    variables: Variables, kind: str, value: Any, path: Path, local: Mapping[str, Any], names: dict[str, None]
) -> Any:
    if not isinstance(value, dict):
        return schema.as_declared(variables.fill(value, path, local), schema.definition(kind))
    options, local = {}, {"step": STEP, **local} if value.get("sliding") and "step" not in variables.declared else local
    fields, schemas = kinds()[kind].fields, schema.keys(kind)
    for key, inner in value.items():
        if (field := fields.get(key)) and field.script and isinstance(inner, str | int | float):
            options[key] = variables.script(as_text(inner), (*path, key), local, field.script, names)
        elif key != "matrix" or kind == "source":
            options[key] = schema.as_declared(variables.fill(inner, (*path, key), local), schemas.get(key, {}))
    return options
