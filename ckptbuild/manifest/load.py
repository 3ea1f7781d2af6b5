"""A manifest, from its file or from the arguments of a one-shot job."""

import copy
import fnmatch
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ckptbuild import environment, limits
from ckptbuild.engine.lock import Lock
from ckptbuild.engine.workspace import FOLDER, Home, Project
from ckptbuild.errors import UsageError, suggest
from ckptbuild.manifest import rules, schema
from ckptbuild.manifest.document import Document, Path
from ckptbuild.manifest.expand import Declared, Expansion, expand
from ckptbuild.manifest.variables import Variables
from ckptbuild.rules.base import Rule
from ckptbuild.storage import digests
from ckptbuild.storage.entries import Entry, resolve, stamp_at
from ckptbuild.version import __version__

DEFAULT = "ckptbuild.yaml"
SOURCE_KEYS = ("step", "metrics")  # which a one-shot job takes beside its own


class Manifest(Project):
    targets: Mapping[str, Rule]

    def __init__(self, document: Document, home: Home, expansion: Expansion, protected: list[str]) -> None:
        """`protected` are the project's own files, which no output may hold."""
        targets = rules.make(document, home.root, expansion, protected)
        super().__init__(home, targets, partial(rules.revive, home.root))
        declared = expansion.declared.values()
        if any(one.options.get("sliding") for one in declared if one.kind != "source"):
            from ckptbuild.manifest import sliding

            expansion = sliding.expanded(self, targets, expansion)
            self.targets = rules.make(document, home.root, expansion, protected)
        self.variables = {name: value for one in declared for name, value in one.environment.items()}
        self.groups, self.globbed = expansion.groups, expansion.globbed
        self.receipt = ""  # the digest of what was just validated

    def select(self, names: Sequence[str]) -> list[str]:
        """The targets that these names stand for; all of them for none."""
        found = []
        for name in names:
            if not (matching := [name] if name in self.groups else fnmatch.filter(self.groups, name)):
                raise UsageError(f"there is no target '{name}'", suggest(name, self.groups))
            found += [target for group in matching for target in self.groups[group]]
        return list(dict.fromkeys(found)) if names else list(self.targets)

    def with_absent_runs(self) -> Manifest:
        """With the lock's targets for the runs that a matrix's glob does not find here. Those cannot be built."""
        targets, groups = dict(self.targets), dict(self.groups)
        for name, record in Lock(Entry.at(self.home.root, self.home.lock)).targets.items():
            group = name.partition("@")[0]
            if group in self.globbed and name not in targets and isinstance(rule := self.revive(record, {}), Rule):
                rule.name, rule.outputs = name, [Entry.at(self.home.root, environment.expand(record["output"]))]
                targets[name], groups[name], groups[group] = rule, [name], [*groups[group], name]
        wider = copy.copy(self)
        wider.targets, wider.groups = targets, groups
        return wider

    def remember(self) -> None:
        """Note that it is valid, so that the next build need not load the validator."""
        if self.receipt:
            with suppress(OSError), open(self.home.receipt, "w") as file:
                file.write(self.receipt)


def load(path: str, overrides: Mapping[str, Any]) -> Manifest:
    root, name = os.path.split(os.path.abspath(path))
    home = Home(root, os.path.join(root, f"{os.path.splitext(name)[0]}.lock"), os.path.splitext(name)[0])
    try:
        stamp_at(os.path.join(root, name))  # for `watch`, which notes each look
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limits.MANIFEST_BYTES + 1)
    except OSError as error:
        raise UsageError(
            path, error.strerror, "name a manifest with -f, or write one with 'ckptbuild init RUN'"
        ) from error
    except UnicodeError as error:
        raise UsageError(path, "not UTF-8 text", "save it again as UTF-8") from error
    if len(text) > limits.MANIFEST_BYTES:
        raise UsageError(path, f"over {limits.MANIFEST_BYTES:,} characters, which is the limit for a manifest", "")
    try:
        return _validated(Document(path, text), overrides, home, os.path.join(root, name))
    except RecursionError:
        raise UsageError(path, f"aliases or variables nest it over {limits.NESTING} deep, the limit", "") from None
    except UsageError as error:  # it may quote a value
        used = {name: os.environ[name] for name in environment.names(text + str(overrides)) if name in os.environ}
        raise UsageError(*(environment.masked(part, used) for part in error.args)) from None


def _validated(document: Document, overrides: Mapping[str, Any], home: Home, file: str) -> Manifest:
    expansion = expand(document, home.root, overrides)
    parts = [(one.path, one.kind, one.options) for one in expansion.declared.values()]
    receipt = digests.of_value([__version__, parts])
    with suppress(OSError), open(home.receipt, "rb") as noted:
        receipt = "" if noted.read() == receipt.encode() else receipt
    if receipt:
        schema.validate(document, parts)
    manifest = Manifest(document, home, expansion, [file, home.lock, os.path.join(home.root, ".git")])
    manifest.receipt = receipt
    return manifest


class _Arguments(Document):
    """Stands in for the file, in messages."""

    def error(self, path: Path, fact: str, remedy: str = "") -> UsageError:
        return UsageError(self.label, fact, remedy)


def _look_globbed(paths: Sequence[str]) -> bool:
    """Whether they are sorted as a shell sorts them: by code point, or by letters and digits alone."""
    orders = sorted(set(paths)), sorted(set(paths), key=lambda path: re.sub(r"[\W_]", "", path.lower()))
    return len(paths) > 1 and list(paths) in orders


def one_shot(kind: str, paths: Sequence[str], output: str, keys: Mapping[str, Any]) -> Manifest:
    """The manifest of one average or export. Its record is kept in `.ckptbuild/`, not in a lock to commit."""
    root, document = os.getcwd(), _Arguments(kind)
    for key in keys.keys() & {"sliding", "keep"}:
        raise UsageError(kind, f"a single job cannot have '{key}'", "write a manifest")
    source = {"path": list(paths)} | {key: value for key, value in keys.items() if key in SOURCE_KEYS}
    options = {key: value for key, value in keys.items() if key not in SOURCE_KEYS} | {
        "from": "input",
        "output": output,
    }
    options = schema.as_declared(options, {"properties": schema.keys(kind)})
    if isinstance(base := options.get("base"), str) and base not in ("", "auto") and "/" not in base:
        options["base"] = f"./{base}"  # a single job has no names, so it is a path
    if isinstance(options.get("evaluate"), str):
        options["evaluate"] = Variables(document, {}).script(options["evaluate"], (), {}, "checkpoint")
    declared = {
        "input": Declared(("sources", "input"), "source", source, source, {}),
        kind: Declared((kind, kind), kind, options, options, {}),
    }
    schema.validate(document, [(one.path, one.kind, one.options) for one in declared.values()])
    if not options.keys() & {"weights", "density", "t", "tensors"} and _look_globbed(paths):
        declared["input"] = declared["input"]._replace(options=source | {"globbed": True})
    # Jobs with different outputs run side by side, also from within a build's command.
    name = f"job-{digests.of_value(resolve(root, output))[:16]}"
    home = Home(root, os.path.join(root, FOLDER, f"{name}.lock"), name)
    return Manifest(document, home, Expansion(declared, {kind: [kind]}), [home.lock])
