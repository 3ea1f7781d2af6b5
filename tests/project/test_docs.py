"""The manual agrees with the product, and its examples run."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ckptbuild.cli.arguments import COMMANDS
from ckptbuild.manifest import schema

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), re.MULTILINE | re.DOTALL)


MANIFESTS = [(name, text) for name in PAGES for text in blocks(name, "yaml") if "sources:" in text]


@pytest.fixture
def project(project, monkeypatch):
    shutil.copytree(ROOT / "examples/run", project / "examples/run")
    shutil.copy(ROOT / "examples/train.py", project / "examples")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    return project


@pytest.mark.parametrize(("page", "text"), MANIFESTS, ids=[name for name, _ in MANIFESTS])
def test_each_manifest_is_valid_and_builds_if_its_run_is_the_example(project, page, text):
    project.manifest(text)
    assert project.run("graph").out
    if "examples/run" in text:
        assert set(project.states().values()) == {"built"}


def comparable(text):
    """Targets are built side by side, so their times and the order of their lines vary."""
    return sorted(re.sub(r" [\d.]+ s\b", "", line).split() for line in text.splitlines())


@pytest.fixture
def terminal(project, tmp_path):
    """Types a command into one lasting shell, and gives what is printed. It waits for a background job's `lines`."""
    screen = tmp_path / "screen"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with (
        screen.open("a") as written,
        screen.open() as read,
        subprocess.Popen(
            ["bash"], cwd=project.root, env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=written, **options
        ) as shell,
    ):

        def enter(command, lines=0):
            print(f"{{ {command}\n}} >&2; echo $?", file=shell.stdin, flush=True)
            assert shell.stdout.readline() == "0\n", command + read.read()
            text, deadline = read.read(), time.monotonic() + 60
            while text.count("\n") < lines and time.monotonic() < deadline:
                time.sleep(0.05)
                text += read.read()
            return text

        yield enter
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", "averaging.md", "watching.md", "rebuilding.md"])
def test_each_guide_prints_what_it_shows(terminal, name):
    typed = 0
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGES[name].read_text(), re.MULTILINE | re.DOTALL):
        if language == "yaml":
            terminal(f"printf %s {shlex.quote(text)} > ckptbuild.yaml")
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                assert comparable(terminal(command, shown.count("\n"))) == comparable(shown), command
                typed += 1
    assert typed


def test_the_one_shot_examples_run(project):
    (script,) = blocks("commands.md", "sh")
    for line in script.splitlines():
        assert project.run(*shlex.split(line)[1:]).out


def test_the_demo_shows_a_build_a_no_op_and_an_incremental_rebuild(project):
    shutil.copy(ROOT / "ckptbuild.yaml", project.root)
    assert [project.run().out.splitlines()[-1] for _ in range(2)] == ["5 built", "5 fresh"]
    assert os.spawnv(os.P_WAIT, sys.executable, [sys.executable, project / "examples/train.py"]) == 0
    assert project.run().out.endswith("4 built, 1 fresh\n")


@pytest.mark.parametrize(
    ("path", "flags"), [("schemas/ckptbuild.schema.json", []), ("docs/reference.md", ["--markdown"])]
)
def test_the_generated_files_are_current(project, path, flags):
    assert project.run("schema", *flags).out == (ROOT / path).read_text(), "run scripts/generate"


@pytest.mark.parametrize("kind", ["source", "average", "export", "evaluation", "command"])
def test_the_reference_describes_each_key_once_in_its_section_or_one_that_it_links(kind):
    parts = re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", PAGES["reference.md"].read_text(), re.MULTILINE)
    sections = {title.lower(): text for title, text in parts}
    own = sections[f"{kind}s"]
    text = own + "".join(sections[title] for title in re.findall(r"\[(.*?)\]\(#", own))
    assert sorted(re.findall(r"^\| `(\w+)` \|.* \| .* \|$", text, re.MULTILINE)) == sorted(schema.keys(kind))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_every_command_and_flag(project, command):
    text, usage = PAGES["commands.md"].read_text(), project.run(command, "--help").out.split("\n\n")[0]
    keys = {key.replace("_", "-") for kind in ("source", "average", "export") for key in schema.keys(kind)}
    assert re.search(rf"[`\[]{command}\b", text)
    assert not [
        flag for flag in re.findall(r"[\[ ](--?[\w-]+)", usage) if flag[2:] not in keys and flag not in text + "-h"
    ]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", PAGES[name].read_text()):
        path, _, anchor = link.partition("#")
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link
