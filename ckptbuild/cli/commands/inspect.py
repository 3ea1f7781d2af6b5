"""`ckptbuild inspect`."""

import argparse
import math
from collections import Counter

from ckptbuild.api import scoring
from ckptbuild.api.checkpoints import CheckpointFile
from ckptbuild.api.runs import Run
from ckptbuild.cli.reply import Reply, counted, size_text, table
from ckptbuild.errors import listing
from ckptbuild.tensors.checkpoint import Role

_COLUMNS = 4  # of scores


def run(args: argparse.Namespace) -> Reply:
    found = Run(args.path)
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


def _run(found: Run) -> Reply:
    standings = found.standings()
    ready = [member for member, state, _ in standings if state == "ready"]
    scores = scoring.find(found.root, found.entry, ready)
    checkpoints, rows = [], []
    for member, state, problem in standings:
        facts = None if problem else member.facts()
        own = {score.name: score.values[member] for score in scores if member in score.values}
        metrics = (facts["metrics"] if facts else {}) | own
        known = {"path": member.entry.label, "format": facts and facts["format"], "step": member.step}
        checkpoints.append(known | {"state": state, "problem": problem, "metrics": metrics})
        cells = [f"{own[score.name]:g}" if score.name in own else "-" for score in scores[:_COLUMNS]]
        fact = f": {problem.removeprefix(f'{member.entry}: ').split(';')[0]}" if problem else ""
        step = "-" if member.step is None else str(member.step)
        rows.append([member.entry.label, step, *cells, "" if state == "ready" else state + fact])

    unit = "epoch" if ready and ready[-1].basis == "epoch" else "step"
    header = ["checkpoint", unit, *(score.name for score in scores[:_COLUMNS]), ""]
    formats = listing(dict.fromkeys(member.facts()["format"] for member in ready))
    tally = [counted(len(ready), "checkpoint") + (f" ({formats})" if formats else "")]
    tally += (f"{count} {state}" for state, count in Counter(s.state for s in standings).items() if state != "ready")
    tally += dict.fromkeys(f"scores from {score.file}" for score in scores[:_COLUMNS] if score.file)
    data = {"kind": "run", "path": found.entry.label, "checkpoints": checkpoints}
    return Reply(data, f"{table([header, *rows])}\n{', '.join(tally)}")
