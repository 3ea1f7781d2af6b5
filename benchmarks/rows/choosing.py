"""Choosing the best, by a trainer's log or by an evaluation."""

from rows.entrants import (
    GPT2_SAFETENSORS,
    TINY_SAFETENSORS,
    Entrant,
    Row,
    flag_value,
    interfaces,
    manifest,
    python,
    script,
    torch_loop,
)

BEST = {"count": 3, "metric": "loss", "mode": "min"}
SCORE = "cksum < ${checkpoint} | cut -d ' ' -f 1"  # reads the candidate, and takes next to no time itself


def log_line(step):
    return f"{step},{1 + abs(step - 4.9) / 10:.4f}\n"  # lowest at steps 4, 5 and 6


def log(steps):
    return "step,loss\n" + "".join(map(log_line, range(1, steps + 1)))


def best_by_log(data):
    """The peer is told which checkpoints are the best."""
    ours = interfaces("average", "run", data.suffix, {"log.csv": log(data.count)}, metrics="log.csv", best=BEST)
    return Row("mean of the best 3 by a log", data, ours, [torch_loop(data, paths=data.paths[3:6])])


def evaluation(data):
    """It has no one-shot command."""
    counts = [2, 4, 6, 8]
    ours = manifest(
        averages={"swa": {"from": "run", "last": "${k}", "matrix": {"k": counts}, "keep": False}},
        evaluations={"val": {"from": "swa", "run": SCORE}},
        exports={"ship": {"from": "val", "best": {"metric": "score", "mode": "min"}, "format": "safetensors"}},
    )
    command = script("torch_search.py", f"out{data.suffix}", SCORE, flag_value(counts), *data.paths)
    peer = Entrant("torch loop", command, {}, copies=1)  # it keeps two outputs, and the rest is for its sum
    work = f"evaluate a sweep of {len(counts)}, and export the best"
    return Row(work, data, [ours, python("build()", ours.files)], [peer], outputs=len(counts) + 1)


def rows():
    for data in (TINY_SAFETENSORS, GPT2_SAFETENSORS):
        yield from (best_by_log(data), evaluation(data))
