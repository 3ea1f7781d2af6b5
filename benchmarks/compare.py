"""Times ckptbuild beside its peers, whole process against whole process, and prints a Markdown table."""

import argparse
import contextlib
import itertools
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

import memory
import table
from rows import rows
from rows.entrants import floor
from timing import measure

SETTLING = 3.1  # ckptbuild remembers nothing about a file that is newer than three seconds
PROCESS_BYTES = 300e6  # what an interpreter with its libraries takes
STRAY_BYTES = 20e6  # a warm timing reads less from the disk


def settle():
    settled = time.monotonic() + SETTLING
    os.sync()
    time.sleep(max(0, settled - time.monotonic()))


def furnish(entrant, folder, run):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "run").symlink_to(run)
    for name, text in entrant.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    entrant.once(entrant, folder)


def time_once(row, entrant, folder, run):
    if entrant.before is None:
        furnish(entrant, folder, run)
    else:
        if not folder.exists():
            furnish(entrant, folder, run)
            settle()
            measure(entrant.command, folder)
        entrant.before(folder)
    os.sync()  # nobody pays for another's unflushed writes
    inputs = memory.size_of(run)
    if row.cold:
        memory.evict(run)
    elif row.outputs:
        measure(floor(0, 0).command, folder)
    if row.outputs:
        memory.claim(PROCESS_BYTES + (row.outputs + entrant.copies) * inputs / row.data.count + row.cold * inputs)
    try:
        return entrant.timer(entrant.command, folder)
    finally:
        if entrant.before is None:
            shutil.rmtree(folder)


def time_first(row, entrant, folder, run):
    """It may be the only timing, so it does not count if it had to fill the page cache."""
    timing = time_once(row, entrant, folder, run)
    if timing.read > STRAY_BYTES and not row.cold:
        return time_once(row, entrant, folder, run)
    return timing


def time_row(row, run, scratch, repeats):
    """The entrants take turns, so that a slow minute falls on all of them."""
    entrants = [*row.ours, *row.peers]
    if row.floor:
        entrants.append(floor(row.outputs, memory.size_of(run) // row.data.count))
    samples = {entrant.name: [] for entrant in entrants}
    for _ in range(min(repeats, row.most_repeats)):
        for index, entrant in enumerate(entrants):
            own = samples[entrant.name]
            if sum(timing.seconds for timing in own) < row.patience * (1 if entrant in row.peers else 3):
                own.append((time_once if own else time_first)(row, entrant, scratch / str(index), run))
    return samples


@contextlib.contextmanager
def reported(what, failures):
    """Says how long a step took. One that fails does not end the run."""
    began = time.monotonic()
    try:
        yield
    except Exception:
        traceback.print_exc()
        failures.append(what)
        what = f"FAILED: {what}"
    print(f"{time.monotonic() - began:6.1f} s  {what}", file=sys.stderr, flush=True)


def time_group(data, group, options, failures):
    """Rows that share their data, which is deleted after them."""
    with tempfile.TemporaryDirectory() as home:
        run = Path(options.keep or home).resolve() / "-".join(map(str, data))
        if not run.exists():
            with reported(f"generating {data}", failures):
                data.generated(run)
                settle()
        for row in group if run.exists() else ():
            row = row._replace(peers=[peer for peer in row.peers if not re.search(options.without, peer.name)])
            with reported(row, failures), tempfile.TemporaryDirectory() as scratch:
                print(table.line(row, time_row(row, run, Path(scratch), options.repeats)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex that picks rows, such as '^mean, 8 x 124M'")
    parser.add_argument("--list", action="store_true", help="only name the rows")
    parser.add_argument("--repeats", type=int, default=3, help="timings to take the median of (default: 3)")
    parser.add_argument("--without", default="^$", help="a regex for the peers to leave out")
    parser.add_argument("--gpu", action="store_true", help="add the rows that need CUDA")
    parser.add_argument("--small", action="store_true", help="use tiny models, only to see that the rows work")
    parser.add_argument("--keep", type=Path, help="a folder to keep the data in, for the next run")
    options = parser.parse_args()
    chosen = [row for row in rows(options.gpu) if re.search(options.pattern, str(row))]
    if options.list:
        print(*chosen, sep="\n")
        return
    if options.small:
        chosen = [row._replace(data=row.data.small) for row in chosen]
    print(table.HEADER, flush=True)
    failures = []
    with reported("in all", failures):
        for data, group in itertools.groupby(chosen, lambda row: row.data):
            time_group(data, group, options, failures)
    if failures:
        sys.exit("\n  ".join(["failed:", *map(str, failures)]))


if __name__ == "__main__":
    main()
