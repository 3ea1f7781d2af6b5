"""Fuzzes the parsers one at a time, each in a process and a folder of its own. Exits with 1 on any finding."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from parsers import PARSERS

HERE = Path(__file__).resolve().parent
WORK = HERE.parents[1] / "build" / "fuzz"
CAPS = ["-timeout=60", "-rss_limit_mb=1024", "-max_len=16384"]  # seconds for one input, memory, bytes of input


def seeds():
    if not (folder := WORK / "seeds").exists():
        with tempfile.TemporaryDirectory() as made:
            subprocess.run([sys.executable, HERE / "seeds.py", made], check=True)
            shutil.copytree(made, folder)
    return folder


def cpu_seconds():
    return os.times().children_user + os.times().children_system


def fuzz(name, runs, seconds):
    findings, corpus, log = WORK / "findings" / name, WORK / "corpus" / name, WORK / f"{name}.log"
    shutil.rmtree(findings, ignore_errors=True)
    for folder in (findings, corpus):
        folder.mkdir(parents=True, exist_ok=True)
    flags = [*CAPS, f"-runs={runs}", f"-max_total_time={seconds}", f"-artifact_prefix={findings}{os.sep}"]
    start = seeds()
    before = cpu_seconds()
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
        shutil.copytree(start, folder, dirs_exist_ok=True)
        command = [sys.executable, HERE / "worker.py", name, findings, corpus, *flags]
        code = subprocess.run(command, cwd=folder, stdout=output, stderr=output).returncode
    done = re.findall(r"^(?:#|Done )(\d+)", log.read_text(errors="replace"), re.MULTILINE)
    found = [path for path in findings.iterdir() if path.suffix != ".txt"] + ([log] if code else [])
    print(
        f"{name:13} {int(done[-1]) if done else 0:9,} runs {cpu_seconds() - before:5.0f} CPU s  {len(found)} findings"
    )
    print(*(f"  {path}\n" for path in found), sep="", end="", flush=True)
    return not found


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    arguments.add_argument("parser", nargs="?", default="all", choices=["all", *PARSERS])
    arguments.add_argument("runs", nargs="?", type=int, default=10_000, help="for each parser (default: 10000)")
    arguments.add_argument("--seconds", type=int, default=0, help="stop each parser after this long")
    given = arguments.parse_args()
    passed = [fuzz(name, given.runs, given.seconds) for name in PARSERS if given.parser in ("all", name)]
    sys.exit(not all(passed))
