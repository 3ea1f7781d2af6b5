"""A first manifest for a run, which builds as it is written."""

import os
import re
import sys
from collections.abc import Iterator, Sequence

import yaml

from ckptbuild.api import scoring
from ckptbuild.api.runs import Run
from ckptbuild.errors import Error, TooFew, UsageError, listing
from ckptbuild.manifest.document import Document, scalar
from ckptbuild.progress import notice
from ckptbuild.rules.actions.exporting import Exporting
from ckptbuild.runs import order, steps
from ckptbuild.runs.member import Member
from ckptbuild.storage.entries import Entry, is_url, relative
from ckptbuild.tensors import average, names
from ckptbuild.tensors.checkpoint import Checkpoint

_LAST, _BEST = 5, 3
_PLAIN = re.compile(r"[\w./][\w./-]*", re.ASCII)


def init(manifest: str, path: str | None) -> str:
    """Write a manifest for the run at `path`, or for the only run below this folder. Returns its text."""
    if os.path.lexists(manifest):
        raise UsageError(f"{manifest}: it exists already; edit it, or name another file with -f")
    run = Run(path or _only_run())
    text = "".join(f"{line}\n" for line in _lines(run, os.path.dirname(os.path.abspath(manifest))))
    try:
        Document(manifest, text)
    except UsageError as error:
        raise Error(f"{run.entry}: a manifest can hold only names that are UTF-8; rename it, or link to it") from error
    with open(manifest, "x", encoding="utf-8", newline="\n") as file:
        file.write(text)
    return text


def _only_run() -> str:
    try:
        found = Run(".").found
    except TooFew:
        raise UsageError("there is no checkpoint below this folder; name the run: ckptbuild init RUN") from None
    folders = set()
    for member in found:
        folder = member.entry if member.outright else member.entry.parent
        # Such as checkpoint-500/, around one file.
        while steps.has_label(os.path.basename(folder.label)) and folder.parent.path != folder.path:
            folder = folder.parent
        folders.add((scoring.lightning_folder(member) or folder).label)
    if len(folders) > 1:
        raise UsageError(f"there are checkpoints in {listing(sorted(folders))}; name one run: ckptbuild init RUN")
    return folders.pop()


def _lines(run: Run, root: str) -> Iterator[str]:
    ordered = any(member.step is not None for member in order.members(run, ordered=False))
    members = order.members(run, ordered=ordered)
    members[-1].facts(hold=True)
    if not members[-1].facts()["weights"]:
        raise Error(f"{members[-1].entry}: it holds no floating weights to average; check the path")
    sound = [member for member in members if not member.fault()]
    for fault in filter(None, (*map(Member.fault, members), _mismatch(sound[-_LAST:]))):
        notice(f"a build may fail: {fault}")
    scores = scoring.find(run.root, run.entry, sound) if ordered else []

    yield "# 'ckptbuild' builds what is stale, and 'ckptbuild status' says what is. Paths are relative to this file."
    yield ""
    yield "sources:"
    if scores and scores[0].file:
        yield f"  run: {{path: {_path(root, run.entry)}, metrics: {_path(root, scores[0].file)}}}"
    else:
        yield f"  run: {_path(root, run.entry)}"
    yield ""
    yield "# Each loads wherever the newest of its checkpoints does."
    yield "averages:"
    name = f"last{_LAST}" if ordered else "mean"
    yield f"  {name}: {{from: run{f', last: {_LAST}{_at_least(len(members), _LAST)}' if ordered else ''}}}"
    for score in scores[:1]:
        best = f"{{count: {_BEST}, metric: {_value(score.name)}, mode: {score.mode}}}"
        yield f"  best{_BEST}: {{from: run, best: {best}{_at_least(len(score.values), _BEST)}}}"
    yield ""
    yield from _export(members[-1].open(), name)


def _mismatch(members: Sequence[Member]) -> Error | None:
    try:
        average.terms([member.open() for member in members], average.Policy())
    except Error as error:
        return error
    return None


def _at_least(found: int, asked: int) -> str:
    return "" if found >= asked else f", at_least: {found}"


def _export(newest: Checkpoint, origin: str) -> Iterator[str]:
    if newest.format in ("huggingface", "safetensors") or (newest.written_as and not names.groups(newest)[1:]):
        output = ", output: build/small" if newest.format == "huggingface" else ""
        yield "# For a copy in half precision:"
        yield "# exports:"
        yield f"#   small: {{from: {origin}, format: safetensors, dtype: bfloat16{output}}}"
        return
    sizes = dict.fromkeys(names.model_groups(newest), 0)
    for item in newest.weights().values():
        if item.group in sizes:
            sizes[item.group] += item.tensor.count * item.summable
    keys = [max(filter(None, sizes), key=sizes.__getitem__)] if len(sizes) > 1 else []
    if fitting := next((name for name in ("safetensors", "torch") if _exports(newest, name, keys)), None):
        yield "# The weights alone, for code that has no trainer."
        if keys:
            yield f"# 'key' chooses among the state dicts: {listing(map(_value, filter(None, sizes)), 8)}."
        yield "exports:"
        yield f"  weights: {{from: {origin}, format: {fitting}{''.join(f', key: {_value(key)}' for key in keys)}}}"


def _exports(checkpoint: Checkpoint, name: str, keys: Sequence[str]) -> bool:
    try:
        Exporting({}, name, [keys]).lay_out([checkpoint])
    except Error:
        return False
    return True


def _path(root: str, entry: Entry) -> str:
    path = entry.label if os.path.isabs(entry.label) or is_url(entry.label) else relative(root, entry.path)
    return _value(f"./{path}" if path.startswith("~") else path)


def _value(text: str) -> str:
    """Text as a manifest must spell it, on one line."""
    if _PLAIN.fullmatch(text) and scalar(text) == text:
        return text
    return str(yaml.dump(text.replace("${", "$${"), default_style='"', allow_unicode=True, width=sys.maxsize)).strip()
