"""`ckptbuild inspect`."""

import argparse
import math
from collections import Counter
from typing import Any

from ckptbuild.api import scoring
from ckptbuild.api.checkpoints import CheckpointFile
from ckptbuild.api.runs import Inspection, Sighting
from ckptbuild.cli.reply import Reply, counted, size_text, table
from ckptbuild.errors import listing
from ckptbuild.runs.member import Member
from ckptbuild.tensors.checkpoint import Role

_COLUMNS = 4  # of scores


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
    trainer, doubts = (
        newest.save.trainer,
        dict.fromkeys(str(d) for member in run for d in (member.doubt, member.tie) if d),
    )
    data: dict[str, Any] = {
        "path": found.listing.path_of(run) if found.listing.runs[1:] else found.entry.label,
        "trainer": trainer.name or None,
        "evidence": trainer.evidence or None,
        "step": newest.run.evidence or None,
        "scores": {score.name: score.origins for score in scores},
        "doubts": list(doubts),
    }
    head = [
        ["series", data["path"] if isinstance(data["path"], str) else listing(data["path"])],
        ["trainer", f"{trainer.name}, known by {trainer.evidence}" if trainer.name else "none that is known"],
        ["order", newest.run.evidence or "nothing tells it"],
        *([score.name, f"from {listing(score.origins)}"] for score in scores),
    ]
    checkpoints, rows = [], []
    for save, member, state, problem in sightings:
        facts, step = save.stored(), member and member.step
        own = {score.name: score.values[save] for score in scores if save in score.values}
        known = {"path": save.entry.label, "format": facts.format or None, "step": step}
        checkpoints.append(known | {"state": state, "problem": problem, "metrics": {**facts.metrics, **own}})
        cells = [f"{own[score.name]:g}" if score.name in own else "-" for score in scores[:_COLUMNS]]
        fact = f": {problem.removeprefix(f'{save.entry}: ').split(';')[0]}" if problem else ""
        rows.append(
            [save.entry.label, "-" if step is None else str(step), *cells, "" if state == "ready" else state + fact]
        )

    header = [
        "checkpoint",
        "epoch" if newest.run.clock == "epoch" else "step",
        *(s.name for s in scores[:_COLUMNS]),
        "",
    ]
    states = Counter(sighting.state for sighting in sightings)
    formats = listing(dict.fromkeys(member.save.facts().format for member in sound))
    tally = [counted(states.pop("ready", 0), "checkpoint") + (f" ({formats})" if formats else "")]
    tally += (f"{count} {state}" for state, count in states.items())
    return data, checkpoints, "\n".join([table(head), "", table([header, *rows]), ", ".join(tally), *doubts])
