"""The frameworks' scripts run under the interpreter of a training environment, which may be as old as Python 3.11."""

import ast
import shutil
import subprocess
from pathlib import Path

import pytest

import ckptbuild

SCRIPTS = sorted(Path(ckptbuild.__file__).with_name("frameworks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_script_has_the_older_syntax_and_imports_nothing_of_ckptbuild(script):
    tree = ast.parse(script.read_bytes(), feature_version=(3, 11))
    imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not [line for line in imports if "ckptbuild" in line]


def test_the_scripts_load_under_python_3_11(tmp_path):
    """It evaluates annotations at once, and lacks the newer names of the standard library."""
    python = shutil.which("python3.11")
    if not python or subprocess.run([python, "--version"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs python3.11")
    load = "import runpy, sys; [runpy.run_path(path, run_name='script') for path in sys.argv[1:]]"
    started = [script for script in SCRIPTS if "protocol.answer(" in script.read_text()]
    assert started
    subprocess.run([python, "-I", "-B", "-c", load, *started], cwd=tmp_path, check=True)
