"""ckptbuild as a user installs it: outside the checkout, with no framework."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def call(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A git repository of the source as it is now, and a new environment."""
    home = tmp_path_factory.mktemp("installation")
    for name in ("ckptbuild", "schemas"):
        shutil.copytree(ROOT / name, home / "source" / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, home / "source")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message", "The source"]):
        call("git", *arguments, cwd=home / "source")
    call(sys.executable, "-m", "venv", home / "env")
    return home


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_builds_the_root_manifest(home, project, way):
    pip, program = home / "env/bin/pip", home / "env/bin/ckptbuild"
    package = f"git+{(home / 'source').as_uri()}"
    if way == "wheel":
        call(sys.executable, "-m", "build", home / "source", "--outdir", home / "dist")  # by way of the sdist
        (package,) = (home / "dist").glob("*.whl")
    call(pip, "uninstall", "--yes", "ckptbuild")
    call(pip, "install", "--no-compile", package)
    assert not {"torch", "tensorflow"} & set(call(pip, "list").split())

    shutil.copy(ROOT / "ckptbuild.yaml", project.root)
    shutil.copytree(ROOT / "examples/run", project / "examples/run")
    assert call(program, cwd=project.root).endswith("5 built\n")
    assert call(program, cwd=project.root) == "5 fresh\n"
    assert load_file(project / "build/last4.safetensors")["head.weight"].shape == (1, 16)
    call(program, "report", cwd=project.root)
    missing = subprocess.run([program, "-B", "--device", "cuda"], cwd=project.root, capture_output=True, text=True)
    assert f"this needs torch; run: {home}/env/bin/python" in missing.stderr
    assert ' -m pip install "torch<3,>=2.9"' in missing.stderr
