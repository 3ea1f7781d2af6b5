"""`ckptbuild inspect`."""

import argparse
import math
import textwrap
from collections import Counter
from typing import Any

from ckptbuild.api import scoring
from ckptbuild.api.checkpoints import CheckpointFile
from ckptbuild.api.runs import Inspection, Sighting
from ckptbuild.cli.reply import Reply, counted, size_text, table
from ckptbuild.errors import listing
from ckptbuild.runs.member import Member
from ckptbuild.storage.prefixes import common_prefix
from ckptbuild.tensors.checkpoint import Role

_COLUMNS = 4  # of scores
_TALLIED = {"no weights": "without weights", "no step": "without a step", "repeat": "repeated"}
_WIDTH = 100  # of the text beside a label


def run(args: argparse.Namespace) -> Reply:
    found = Inspection(args.path)
    return _checkpoint(CheckpointFile(found.newest())) if found.is_checkpoint else _run(found)


def _checkpoint(checkpoint: CheckpointFile) -> Reply:
    facts = {name: getattr(checkpoint, name) for name in ("path", "format", "step", "epoch")}
    tensors = checkpoint.tensors
    data = {"kind": "checkpoint", **facts, "metrics": dict(checkpoint.metrics)}
    data["tensors"] = [{"name": name, **info._asdict()} for name, info in tensors.items()]

    head = [[name, str(value)] for name, value in facts.items() if value is not None]
    metrics = [f"{name} {value:g}" for name, value in checkpoint.metrics.items() if name not in facts]
    if metrics:
        head.append(["metrics", listing(metrics, len(metrics) if len(metrics) < 12 else 10)])
    for role in Role:
        if own := [info for info in tensors.values() if info.role == role]:
            values, size = sum(math.prod(info.shape) for info in own), sum(info.size for info in own)
            head.append([role, f"{counted(len(own), 'tensor')}, {counted(values, 'value')}, {size_text(size)}"])
    rows = [[name, i.role, i.dtype, str(list(i.shape)), size_text(i.size)] for name, i in tensors.items()]
    return Reply(data, f"{table(head)}\n\n{table([['name', 'role', 'dtype', 'shape', 'size'], *rows])}")


def _run(found: Inspection) -> Reply:
    runs, left_out = found.listing.runs, list(found.left_out())
    described = [_series(found, run, left_out if run is runs[-1] else []) for run in runs]
    series = [data for data, _, _ in described]
    checkpoints = [row for _, rows, _ in described for row in rows]
    text = "\n\n".join(text for _, _, text in described)
    head = f"{found.entry} holds {len(runs)} series of checkpoints\n\n" if runs[1:] else ""
    return Reply({"kind": "run", "path": found.entry.label, "series": series, "checkpoints": checkpoints}, head + text)


def _series(found: Inspection, run: list[Member], left_out: list[Sighting]) -> tuple[dict[str, Any], list[Any], str]:
    """What was recognised and why, its checkpoints, and both as text."""
    sightings = [*found.sightings(run), *left_out]
    sound = [member for member in run if not member.save.fault()]
    scores, newest = scoring.find(found.root, sound), (sound or run)[-1]
    trainer = newest.save.trainer
    data: dict[str, Any] = {
        "path": found.listing.path_of(run) if found.listing.runs[1:] else found.entry.label,
        "trainer": trainer.name or None,
        "evidence": trainer.evidence or None,
        "step": newest.run.evidence or None,
        "scores": {score.name: score.origins for score in scores},
        "doubts": list(dict.fromkeys(str(doubt) for m in run for doubt in (m.doubt, m.tie) if doubt)),
    }
    checkpoints = [
        {"path": save.entry.label, "format": save.stored().format or None, "step": member and member.step}
        | {"state": state, "problem": problem}
        | {"metrics": {**save.stored().metrics, **{s.name: s.values[save] for s in scores if save in s.values}}}
        for save, member, state, problem in sightings
    ]
    states = Counter(sighting.state for sighting in sightings)
    formats = listing(dict.fromkeys(member.save.facts().format for member in sound))
    tally = [counted(states.pop("ready", 0), "checkpoint") + (f" ({formats})" if formats else "")]
    tally += (f"{count} {_TALLIED.get(state, state)}" for state, count in states.items())
    rows = _rows([one for one in sightings if one.state != "no weights"], scores[:_COLUMNS], newest.run.clock)
    return data, checkpoints, "\n".join([_head(data, scores), "", rows, ", ".join(tally), *data["doubts"]])


def _head(data: dict[str, Any], scores: list[scoring.Score]) -> str:
    origins: dict[str, list[str]] = {}
    for score in scores:
        origin = listing(score.origins, 3) + ", once 'metrics' names it" * bool(score.file)
        origins.setdefault(origin, []).append(score.name)
    facts = {
        "series": [data["path"] if isinstance(data["path"], str) else listing(data["path"], 3)],
        "trainer": [f"{data['trainer']}, known by {data['evidence']}" if data["trainer"] else "none that is known"],
        "order": [f"by {data['step']}" if data["step"] else "nothing tells it"],
        "scores": [f"{', '.join(names)}: from {origin}" for origin, names in origins.items()] or ["none found"],
    }
    rows = []
    for label, texts in facts.items():
        wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        lines = [line for text in texts for line in wrapper.wrap(text)]
        rows += [[label * (index == 0), line] for index, line in enumerate(lines)]
    return table(rows)


def _rows(sightings: list[Sighting], scores: list[scoring.Score], clock: str) -> str:
    """The folder that they share is given once."""
    folder = common_prefix([one.save.entry.label for one in sightings]).rpartition("/")
    shared = folder[0] + folder[1]
    rows = [["checkpoint", {"epoch": "epoch", "": "number"}.get(clock, "step"), *(s.name for s in scores), ""]]
    for save, member, state, problem in sightings:
        step = "-" if member is None or member.step is None else str(member.step)
        cells = [f"{score.values[save]:g}" if save in score.values else "-" for score in scores]
        fact = fault.about(save.entry) if (fault := save.fault()) else problem or ""
        note = "" if state == "ready" else fact if fact.startswith(state) else state + f": {fact}" * bool(fact)
        rows.append([save.entry.label.removeprefix(shared), step, *cells, note])
    return f"in {shared}\n" * bool(shared) + table(rows)
