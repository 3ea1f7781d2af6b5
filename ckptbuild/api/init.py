"""A first manifest for a run, which builds as it is written."""

import os
import re
import sys
from collections.abc import Iterator, Sequence

import yaml

from ckptbuild import formats
from ckptbuild.api import mergekit, scoring
from ckptbuild.api.runs import Inspection
from ckptbuild.errors import Error, NoCheckpoints, TooFew, UsageError, listing
from ckptbuild.formats.description import Flattening
from ckptbuild.formats.registry import SUGGESTED
from ckptbuild.manifest.document import Document, scalar
from ckptbuild.progress import notice
from ckptbuild.rules.actions.exporting import Exporting
from ckptbuild.runs import select
from ckptbuild.runs.member import Member
from ckptbuild.storage.entries import is_url, relative
from ckptbuild.tensors import average, names
from ckptbuild.tensors.checkpoint import Checkpoint

_HEADING = "# 'ckptbuild' builds what is stale, and 'ckptbuild status' says what is. Paths are relative to this file."
_LAST, _BEST = 5, 3
_PLAIN = re.compile(r"[\w./][\w./-]*", re.ASCII)


def init(manifest: str, path: str | None) -> str:
    """Write a manifest for the run at `path`, or for the only run below this folder. Returns its text."""
    if os.path.lexists(manifest):
        raise UsageError(manifest, "it exists already", "edit it, or name another file with -f")
    path, root = path or _only_folder(), os.path.dirname(os.path.abspath(manifest))
    try:
        lines = mergekit.lines(path, root) if mergekit.is_config(path) else list(_lines(Inspection(path), root))
    except NoCheckpoints:
        if not os.path.isdir(path):
            raise
        notice(f"{path} has no checkpoint yet; 'ckptbuild watch' builds as they arrive")
        lines = ["sources:", f"  run: {_path(root, os.path.normpath(path))}", "", "averages:"]
        lines.append(f"  last{_LAST}: {{from: run, last: {_LAST}, at_least: 1}}")
    text = "".join(f"{line}\n" for line in (_HEADING, "", *lines))
    try:
        Document(manifest, text)
    except UsageError as error:
        raise Error(path, "a manifest can hold only names that are UTF-8", "rename it, or link to it") from error
    with open(manifest, "x", encoding="utf-8", newline="\n") as file:
        file.write(text)
    return text


def _only_folder() -> str:
    try:
        found = Inspection(".")
    except TooFew:
        raise UsageError("there is no checkpoint below this folder", "name the run: ckptbuild init RUN") from None
    paths = [found.listing.path_of(run) for run in found.listing.runs]
    tops = (path.partition("/")[0] if isinstance(path, str) else "." for path in paths)
    folders = sorted({top if os.path.isdir(top) else "." for top in tops})
    if len(folders) > 1:
        raise UsageError(f"there are checkpoints in {listing(folders)}", "name one run: ckptbuild init RUN")
    return paths[0] if len(paths) == 1 and isinstance(paths[0], str) and os.path.isdir(paths[0]) else folders[0]


def _lines(found: Inspection, root: str) -> Iterator[str]:
    """Each series gets a source and targets of its own."""
    runs, sources, averages = found.listing.runs, [], []
    if not any((run[-1].run.evidence and run[1:]) or found.listing.named[run[-1].save].scheme.clocks for run in runs):
        runs = [[member for run in runs for member in run]]
    for index, run in enumerate(runs):
        paths = found.listing.path_of(run) if runs[1:] else found.entry.label
        name, tail = (f"run{index + 1}", f"_run{index + 1}") if runs[1:] else ("run", "")
        path = _path(root, paths) if isinstance(paths, str) else f"[{', '.join(_path(root, one) for one in paths)}]"
        members = [member for member in run if not member.aside]
        ordered = len({member.run.identity for member in run}) == 1 and bool(run[-1].run.evidence)
        if not members[-1].save.facts(hold=True).weights:
            raise Error(members[-1].entry, "it holds no floating weights to average", "check the path")
        sound = [member for member in members if not member.save.fault()]
        if ordered:  # this raises any doubt
            select.select(found.root, members, select.Selection({"last": _LAST, "at_least": 1}), ordered=True)
        for fault in filter(None, (*(member.save.fault() for member in members), _mismatch(sound[-_LAST:]))):
            notice(f"a build may fail: {fault}")
        score = next((one for one in scoring.find(found.root, sound) if one.is_sure), None) if ordered else None
        source = f"{{path: {path}, metrics: {_path(root, score.file.label)}}}" if score and score.file else path
        sources.append(f"  {name}: {source}")
        last = f"last{_LAST}{tail}" if ordered else f"mean{tail}"
        averages.append(f"  {last}: {{from: {name}{f', last: {_LAST}{_at_least(len(members), _LAST)}' * ordered}}}")
        if score:
            best = f"{{count: {_BEST}, metric: {_value(score.name)}, mode: {score.mode}}}"
            averages.append(f"  best{_BEST}{tail}: {{from: {name}, best: {best}{_at_least(len(score.values), _BEST)}}}")
    yield from ("sources:", *sources, "", "# Each has the format and the structure of its newest checkpoint.")
    yield from ("averages:", *averages)
    if not runs[1:]:
        yield from ("", *_export(members[-1].save.open(), last))


def _mismatch(members: Sequence[Member]) -> Error | None:
    try:
        average.terms([member.save.open() for member in members], average.Policy())
    except Error as error:
        return error
    return None


def _at_least(found: int, asked: int) -> str:
    return "" if found >= asked else f", at_least: {found}"


def _export(newest: Checkpoint, origin: str) -> Iterator[str]:
    form = formats.named(newest.format)
    if form.holds_files or form.name == SUGGESTED[0] or (form.flattened_as and not names.groups(newest)[1:]):
        output = ", output: build/small" * form.holds_files
        yield "# For a copy in half precision:"
        yield "# exports:"
        yield f"#   small: {{from: {origin}, format: {SUGGESTED[0]}, dtype: bfloat16{output}}}"
        return
    sizes = dict.fromkeys(names.model_groups(newest), 0)
    for item in newest.weights().values():
        if item.group in sizes:
            sizes[item.group] += item.tensor.count * item.summable
    keys = [max(filter(None, sizes), key=sizes.__getitem__)] if len(sizes) > 1 else []
    if fitting := next((name for name in SUGGESTED if _exports(newest, name, keys)), None):
        yield "# The weights alone, for code that has no trainer."
        if keys:
            yield f"# 'key' chooses among the state dicts: {listing(map(_value, filter(None, sizes)), 8)}."
        yield "exports:"
        yield f"  weights: {{from: {origin}, format: {fitting}{''.join(f', key: {_value(key)}' for key in keys)}}}"


def _exports(checkpoint: Checkpoint, name: str, keys: Sequence[str]) -> bool:
    try:
        Exporting(Flattening(), formats.named(name), [keys]).lay_out([checkpoint])
    except Error:
        return False
    return True


def _path(root: str, label: str) -> str:
    path = label if os.path.isabs(label) or is_url(label) else relative(root, os.path.abspath(label))
    return _value(f"./{path}" if path.startswith("~") else path)


def _value(text: str) -> str:
    """Text as a manifest must spell it, on one line."""
    if _PLAIN.fullmatch(text) and scalar(text) == text:
        return text
    return str(yaml.dump(text.replace("${", "$${"), default_style='"', allow_unicode=True, width=sys.maxsize)).strip()
