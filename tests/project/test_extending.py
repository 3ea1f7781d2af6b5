"""A method and an export format each take one new module and one line, as the architecture page says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import ckptbuild

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
BLOCK = r":\n\n```\w+\n((?s:.*?))```"


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A copy of the package, changed as the page tells."""
    root = tmp_path_factory.mktemp("extended")
    shutil.copytree(Path(ckptbuild.__file__).parent, root / "ckptbuild")
    modules = re.findall(f"Create `(.+)`{BLOCK}", PAGE)
    lines = re.findall(f"In `(.+)`, add this line above the one that has `(.+)`{BLOCK}", PAGE)
    assert len(modules) == len(lines) == 2
    for name, code in modules:
        (root / name).write_text(code)
    for name, mark, line in lines:
        text = (root / name).read_text()
        start = text.rindex("\n", 0, text.index(mark)) + 1
        (root / name).write_text(text[:start] + line + text[start:])
    return root


@pytest.fixture
def run(project, extended):
    def run(*args, code=0):
        environment = os.environ | {"PYTHONPATH": str(extended)}
        command = [sys.executable, "-m", "ckptbuild", *args]
        done = subprocess.run(command, cwd=project.root, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    tiny.save_run(project, [0, 9])
    return run


def test_they_build_from_a_manifest_and_from_flags(project, run):
    project.manifest("""
        sources: {run: run}
        averages: {a: {from: run, method: power, power: 3}}
        exports: {e: {from: a, format: raw, dtype: float16}}
    """)
    run()
    assert (project / "build/e.raw").read_bytes() == b"\x00\x48" * 6  # 8 as float16
    run("average", "run", "--method", "power", "--power", "1", "-o", "flags.safetensors")
    assert tiny.value(project, "flags.safetensors") == 6
    run("export", "flags.safetensors", "-o", "flags.raw")
    assert (project / "flags.raw").stat().st_size == 24


def test_they_are_validated(run):
    assert "'power' must be at least 0" in run(
        "average", "run", "--method", "power", "--power=-1", "-o", "a.pt", code=2
    )
    assert "'power' is for method power, not mean" in run("average", "run", "--power", "1", "-o", "a.pt", code=2)
    assert "'compress' is for format npz, not raw" in run("export", "run", "--compress", "-o", "a.raw", code=2)


def test_they_complete_and_are_in_the_reference(run):
    script, reference = run("completion", "bash"), run("schema", "--markdown")
    assert "--power" in script and " raw" in script.replace("'", "")
    assert "| `power` | a number | For power: the exponent. Default: 2. |" in reference
    assert "| `power` | Input i has the weight i to a power. |" in reference and "| `raw` | bytes |" in reference
