"""Builds that have little or nothing to do."""

import os
import subprocess
import time

from data import Data
from memory import files_in
from timing import Timing, isolated, measure

from rows.choosing import BEST, log, log_line
from rows.entrants import (
    GPT2_PT,
    PEERS,
    TINY_SAFETENSORS,
    Entrant,
    Row,
    averaging,
    dvc,
    dvc_around_torch,
    manifest,
    torch_loop,
)

HALF_A_SECOND = {"seconds": 0.5, "cpu": 0.5}
LOGGED = 10_000  # lines that the log starts with
WATCHED = 20  # seconds


def built(entrant, before=lambda folder: None, prepare=lambda folder: None):
    """The same, timed when it has already run."""

    def once(own, folder):
        prepare(folder)
        measure(own.command, folder)

    return entrant._replace(once=once, before=before)


def no_op(work, data, ours, *peers, **fields):
    return Row(work, data, [ours], list(peers), outputs=0, **fields)


def touch(folder):
    for path in files_in(folder / "run"):
        os.utime(path)


def link(folder, paths):
    """Makes `live`, a run of these checkpoints that other files may be put in."""
    (folder / "live").mkdir()
    for path in paths:
        (folder / path.replace("run/", "live/")).symlink_to(folder / path)


def doit(data):
    action = " ".join(map(str, torch_loop(data).command))
    task = {"actions": [action], "file_dep": data.paths, "targets": [f"out{data.suffix}"]}
    return Entrant("doit", [PEERS / "doit"], {"dodo.py": f"def task_out():\n    return {task!r}\n"}, 1)


def echoes(data, count):
    commands = {f"t{n}": {"run": f"echo {n} > ${{output}}", "needs": [data.paths[0]]} for n in range(count)}
    return built(manifest(commands=commands))


def dvc_echoes(data, count):
    stages = {f"t{n}": {"cmd": f"echo {n} > t{n}", "deps": [data.paths[0]], "outs": [f"t{n}"]} for n in range(count)}

    def commit(entrant, folder):  # running a thousand stages takes DVC many minutes
        for n in range(count):
            (folder / f"t{n}").write_text(f"{n}\n")
        measure([PEERS / "dvc", "commit", "--force"], folder)

    return built(dvc(stages, 4))._replace(once=commit)


def beside_unrelated(data):
    def prepare(folder):
        link(folder, data.paths)
        for index in range(100_000):
            os.mknod(f"{folder}/live/sample-{index}.png")

    ours = built(manifest(source="live", averages={"out": {"from": "run"}}), prepare=prepare)
    return no_op("no-op beside 100,000 unrelated files", data, ours, limits=HALF_A_SECOND)


def many_checkpoints(data):
    ten = manifest(source="live", averages={"out": {"from": "run", "last": 5}})
    peer = built(ten, prepare=lambda folder: link(folder, data.paths[:10]))
    return no_op("no-op of the last 5", data, built(averaging(last=5)), peer._replace(name="ckptbuild on 10", goal=0.5))


def beside_a_growing_log(command, folder):
    """The CPU time from the end of the first build, and the peak memory from the start."""
    import psutil

    path = folder / "live/log.csv"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, cwd=folder, env=isolated(folder), **pipes) as watch:
        try:
            watch.stdout.readline()  # that it is watching
            if not (line := watch.stdout.readline()).startswith("built"):
                raise RuntimeError(f"watch did not build: {line}")
            began, spent = time.perf_counter(), sum(watch.cpu_times()[:4])
            for step in range(LOGGED + 1, LOGGED + 1 + 10 * WATCHED):
                with open(path, "a") as file:
                    file.write(log_line(step))
                time.sleep(0.1)
            with open(f"/proc/{watch.pid}/status") as status:  # it has no peak if the process has ended
                (peak,) = (int(line.split()[1]) for line in status if line.startswith("VmHWM"))
            return Timing(time.perf_counter() - began, peak * 1024 / 1e6, sum(watch.cpu_times()[:4]) - spent)
        finally:
            watch.terminate()


def watching(data):
    def prepare(entrant, folder):
        link(folder, data.paths)
        (folder / "live/log.csv").write_text(log(LOGGED))

    source = {"path": "live", "metrics": "live/log.csv"}
    ours = manifest("watch", source=source, averages={"out": {"from": "run", "best": BEST}})
    ours = ours._replace(once=prepare, timer=beside_a_growing_log)
    work = "watch, beside a log that grows ten times a second"
    return no_op(work, data, ours, limits={"load": 2, "megabytes": 150}, most_repeats=1)


def at_scale():
    data = TINY_SAFETENSORS
    yield no_op("no-op of 5,000 targets", data, echoes(data, 5000), limits=HALF_A_SECOND)
    yield beside_unrelated(data)
    yield watching(data)


def rows():
    data = GPT2_PT
    yield no_op("no-op", data, built(averaging()), built(dvc_around_torch(data, 6)), built(doit(data)))
    yield no_op("after touch", data, built(averaging(), touch), built(dvc_around_torch(data, 6), touch))
    data = TINY_SAFETENSORS
    yield no_op("no-op of 1,000 targets", data, echoes(data, 1000), dvc_echoes(data, 1000))
    yield many_checkpoints(Data("tiny", "float32", "safetensors", 2000))
