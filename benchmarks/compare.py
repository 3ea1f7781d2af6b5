"""Times ckptbuild beside its peers, whole process against whole process, and prints a Markdown table."""

import argparse
import itertools
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from rows import HERE, Entrant, rows
from timing import claim_memory, evict, files_in, measure

SETTLING = 3.1  # ckptbuild remembers nothing about a file that is newer than three seconds
PATIENCE = 30  # seconds; an entrant that takes longer is timed only once


def furnish(entrant, folder, run):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "run").symlink_to(run)
    for name, text in entrant.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    entrant.once(entrant, folder)


def size_of_one(row, run):
    return sum(map(os.path.getsize, files_in(run))) // row.data.count


def time_once(row, entrant, folder, run):
    if entrant.before is None:
        furnish(entrant, folder, run)
    elif folder.exists():
        entrant.before(folder)
    else:
        furnish(entrant, folder, run)
        time.sleep(SETTLING)
        measure(entrant.command, folder)
        entrant.before(folder)
    os.sync()  # nobody pays for another's unflushed writes
    if row.cold:
        evict(run)
    elif entrant.before is None:
        measure([sys.executable, HERE / "peers/floor.py", "warming", 0, run], folder)
    if entrant.before is None:
        claim_memory(min(13 * size_of_one(row, run), 6 << 30))
    return entrant.timer(entrant.command, folder)


def time_row(row, run, scratch, repeats):
    """The entrants take turns, so that a slow minute falls on all of them."""
    entrants = [row.ours, *row.peers]
    if row.floor:
        size = size_of_one(row, run)
        entrants.append(Entrant("floor", [sys.executable, HERE / "peers/floor.py", "out", size, "run"], {}))
    timings = [[] for _ in entrants]
    for _ in range(repeats):
        for index, entrant in enumerate(entrants):
            if timings[index] and timings[index][0].seconds > PATIENCE:
                continue
            timings[index].append(time_once(row, entrant, scratch / str(index), run))
            if entrant.before is None:
                shutil.rmtree(scratch / str(index))
    seconds = [statistics.median(timing.seconds for timing in own) for own in timings]
    memory = [max(timing.megabytes for timing in own) for own in timings]

    def beside(index):
        ratio, goal = seconds[index] / seconds[0], entrants[index].goal
        verdict = "" if goal is None or ratio >= goal else f", **under {goal}x**"
        times = f"{ratio:.1f}x" if ratio >= 1 else f"{ratio:.2f}x"
        return f"{entrants[index].name} {seconds[index]:.2f} s, {memory[index]:.0f} MB: {times}{verdict}"

    floor = f"{seconds[-1]:.2f} s: {seconds[0] / seconds[-1]:.1f}x" if row.floor else ""
    peers = "; ".join(beside(index + 1) for index in range(len(row.peers)))
    return f"| {row.work} | {row.data} | {seconds[0]:.2f} s, {memory[0]:.0f} MB | {peers} | {floor} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex that picks rows, such as '^mean, 8 x 124M'")
    parser.add_argument("--list", action="store_true", help="only name the rows")
    parser.add_argument("--repeats", type=int, default=3, help="timings to take the median of (default: 3)")
    parser.add_argument("--without", default="^$", help="a regex for the peers to leave out")
    parser.add_argument("--gpu", action="store_true", help="add the rows that need CUDA")
    parser.add_argument("--keep", type=Path, help="a folder to keep the data in, for the next run")
    args = parser.parse_args()
    chosen = [row for row in rows(args.gpu) if re.search(args.pattern, str(row))]
    if args.list:
        print(*chosen, sep="\n")
        return
    print("| work | data | ckptbuild | peers, and how much faster ckptbuild is | floor, and how much slower |")
    print("| --- | --- | --- | --- | --- |")
    for data, group in itertools.groupby(chosen, lambda row: row.data):
        with tempfile.TemporaryDirectory() as home:
            run = Path(args.keep or home).resolve() / "-".join(map(str, data))
            if not run.exists():
                measure([sys.executable, HERE / data.generator, run, *data], home)
                time.sleep(SETTLING)
            for row in group:
                peers = [peer for peer in row.peers if not re.search(args.without, peer.name)]
                with tempfile.TemporaryDirectory() as scratch:
                    print(time_row(row._replace(peers=peers), run, Path(scratch), args.repeats), flush=True)


if __name__ == "__main__":
    main()
