"""ckptbuild in CI and in a shell: the lock, the cache, the summary, the workflows, completion and help."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import cmarkgfm
import jsonschema
import numpy as np
import pytest
import yaml
from conftest import Project
from pages import AWKWARD, program
from safetensors.numpy import save_file

from ckptbuild.cli.arguments import COMMANDS, parse
from ckptbuild.rules.actions.work import Work

REPOSITORY = Path(__file__).parents[2]
WORKFLOW = REPOSITORY / "examples/github-actions/checkpoints.yml"
SHELL = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
MANIFEST = """
    sources: {run: run}
    averages:
      last3: {from: run, last: 3}
      soup: {from: run, last: 2, method: greedy, mode: max, evaluate: 'echo >> ../ran; wc -c < ${checkpoint}'}
    exports:
      web: {from: last3, format: tfjs, quantize: uint8}
    commands:
      size: {run: 'echo >> ../ran; wc -c < ${last3} > ${output}'}
"""
TARGETS = ("last3", "soup", "web", "size")


@pytest.fixture
def trained(project):
    for step in range(1, 5):
        weights = np.random.default_rng(step).normal(size=5000).astype(np.float32)
        save_file({"w": weights}, project.path(f"run/step-{step}.safetensors"))
    project.manifest(MANIFEST)
    return project


def clone(project, *left_out):
    folder = project.root.with_name("another clone")
    shutil.rmtree(folder, ignore_errors=True)
    ignore = shutil.ignore_patterns("build", ".ckptbuild", *left_out)
    return Project(shutil.copytree(project.root, folder, ignore=ignore, copy_function=shutil.copy))


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def every(state):
    return dict.fromkeys(TARGETS, state)


@pytest.mark.parametrize("left_out", [(), ("ckptbuild.lock",)])
def test_a_second_clone_restores_every_output_and_computes_none(trained, tmp_path, monkeypatch, left_out):
    assert trained.states("--cache", "../cache") == every("built")
    (tmp_path / "ran").unlink()
    monkeypatch.setattr(Work, "write", None)
    second = clone(trained, *left_out)
    assert second.states("--cache", tmp_path / "cache") == every("restored")
    assert not (tmp_path / "ran").exists()
    assert files(second / "build") == files(trained / "build")
    assert (second / "ckptbuild.lock").read_text() == (trained / "ckptbuild.lock").read_text()
    assert second.states() == every("fresh")


def test_the_cache_goes_by_content(trained):
    trained.build("--cache", "../cache")
    second = clone(trained)
    save_file({"w": np.ones(5000, np.float32)}, second / "run/step-2.safetensors")
    assert second.states("--cache", "../cache") == every("built") | {"soup": "restored"}


def test_the_cache_may_be_named_in_the_environment(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTBUILD_CACHE", str(tmp_path / "cache"))
    trained.build()
    assert clone(trained).states() == every("restored")
    assert clone(trained).states("--cache", "../empty") == every("built")


@pytest.mark.parametrize("kind", ["files", "results"])
@pytest.mark.parametrize("damage", ["flipped", "cut short", "deleted"])
def test_a_damaged_entry_is_built_again_and_mended(trained, tmp_path, kind, damage):
    trained.build("--cache", "../cache")
    for path in (tmp_path / "cache/v1" / kind).iterdir():
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.unlink()
        if damage != "deleted":
            path.write_bytes(data if damage == "flipped" else data[: len(data) // 2])
    second = clone(trained)
    assert second.states("--cache", "../cache") == every("built")
    assert files(second / "build") == files(trained / "build")
    assert clone(trained).states("--cache", "../cache") == every("restored")


def test_runners_share_a_cache_at_once(trained, tmp_path):
    clones = [Project(shutil.copytree(trained.root, tmp_path / f"runner{index}")) for index in range(3)]
    builds = [one.spawn("--cache", "../cache") for one in clones]
    for build in builds:
        notices = build.communicate()[1]
        assert build.returncode == 0 and "cache" not in notices, notices
    assert trained.states("--cache", "../cache") == every("restored")
    assert all(files(one / "build") == files(trained / "build") for one in clones)


def test_prune_keeps_what_was_used_last(trained, tmp_path):
    cache = tmp_path / "cache"
    trained.build("--cache", cache)
    for path in cache.rglob("*"):
        os.utime(path, (1e9, 1e9))
    clone(trained).build("last3", "--cache", cache)
    (cache / "notes.txt").write_text("not the cache's")
    pruned = trained.run("cache", "prune", "--cache", cache, "--max-size", "22kB", "--json").json
    assert 20_000 < pruned["size"] == sum(map(len, files(cache / "v1").values())) <= 22_000
    assert (cache / "notes.txt").exists()
    assert clone(trained).states("last3", "web", "--cache", cache) == {"last3": "restored", "web": "built"}


def test_prune_needs_a_cache_and_a_size(project):
    assert "CKPTBUILD_CACHE" in project.run("cache", "prune", "--max-size", "1GB", code=2).err
    assert "invalid size" in project.run("cache", "prune", "--cache", "c", "--max-size", "big", code=2).err
    assert project.run("cache", "prune", "--cache", "not yet", "--max-size", "1GB", "--json").json["removed"] == 0


def test_a_clone_with_no_checkpoints_checks_the_lock(trained):
    trained.build()
    bare, check = clone(trained, "run"), ("status", "--check", "--lock-only")
    bare.manifest(MANIFEST + "    # a comment\n")
    bare.run(*check)
    assert sorted(files(bare.root)) == ["ckptbuild.lock", "ckptbuild.yaml"]
    bare.run("status", "--check", code=1)

    bare.manifest(MANIFEST.replace("last: 3", "last: 4"))
    found = bare.targets(*check, code=3)
    assert {name: target["state"] for name, target in found.items()} == every("stale") | {"soup": "fresh"}
    assert found["last3"]["reasons"] == ["'last' changed from 3 to 4"]
    for edited in (MANIFEST.replace("run: run}", "run: other}"), MANIFEST + "      new: {run: 'true'}\n"):
        bare.manifest(edited)
        bare.run(*check, code=3)


def test_check_sees_a_new_checkpoint(trained):
    trained.run("status", "--check", code=3)
    trained.build()
    trained.run("status", "--check")
    save_file({"w": np.ones(5000, np.float32)}, trained / "run/step-5.safetensors")
    trained.run("status")
    trained.run("status", "--check", code=3)
    trained.run("status", "--check", "--lock-only")


def on_github(path):
    """The page and its table's rows, by GitHub's own renderer."""
    page = ElementTree.fromstring(f"<div>{cmarkgfm.github_flavored_markdown_to_html(path.read_text())}</div>")
    return page, [["".join(cell.itertext()) for cell in row] for row in page.iterfind("table/tbody/tr")]


def test_the_summary_is_appended_with_failures_first(trained):
    trained.manifest(MANIFEST + "      bad: {run: 'echo no such model >&2; false'}\n")
    trained.write("summary.md", "An earlier step.")
    trained.run("-k", "--summary", "summary.md", code=1)
    page, rows = on_github(trained / "summary.md")
    assert (page.findtext("p"), page.findtext("h3")) == ("An earlier step.", "ckptbuild: 4 built, 1 failed")
    assert [row[:2] for row in rows] == [["bad", "failed"], *([name, "built"] for name in TARGETS)]
    assert rows[1][2:5] == ["mean of steps 2..4 (3)", "build/last3.safetensors", "20.1 kB"]
    assert "worst error" in rows[3][2] and "no such model" in page.findtext("pre/code")


def test_names_stay_text_in_the_summary(project):
    command = {"run": "printf '```\\n# %s' ${n} >&2; false", "matrix": {"n": AWKWARD}}
    project.manifest(json.dumps({"commands": {"c": command}}))
    project.run("-k", "--summary", "failed.md", code=1)
    page, rows = on_github(project / "failed.md")
    assert [row[0] for row in rows] == ["c@" + text.replace("\\", "_").replace("\n", "\\n") for text in AWKWARD]
    assert [child.tag for child in page] == ["h3", "table", *["pre"] * len(AWKWARD)]

    project.manifest("commands: {c: {needs: 'in/*', run: 'echo > ${output}'}}")
    project.write("in/first", "")
    project.build()
    for text in AWKWARD:
        project.write(f"in/1{text}", "")
        project.run("--summary", "built.md")
    page, rows = on_github(project / "built.md")
    assert [row[-1] for row in rows] == ["new input 1" + text.replace("\n", "\\n") for text in AWKWARD]
    assert all([inner.tag for inner in row[-1]] == ["code"] for row in page.iterfind("table/tbody/tr"))


def test_a_long_summary_says_what_it_leaves_out(project):
    project.manifest(f"commands: {{c: {{run: 'true', matrix: {{n: {list(range(250))}}}}}}}")
    project.run("status", "--summary", "summary.md")
    page, rows = on_github(project / "summary.md")
    assert (len(rows), page.findtext("p")) == (200, "Not listed: 50 stale.")


def test_the_workflows_pass_actionlint():
    linted = subprocess.run(
        [program("actionlint"), *WORKFLOW.parent.iterdir(), REPOSITORY / ".github/workflows/tests.yml"], check=False
    )
    assert linted.returncode == 0


def test_the_example_workflows_commands_run(trained, tmp_path):
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["build"]["steps"]
    script = "\n".join(step["run"] for step in steps if step.get("run", "").startswith("ckptbuild"))
    for state, runner in (("built", trained), ("restored", clone(trained))):
        environment = SHELL | {"HOME": str(tmp_path), "GITHUB_STEP_SUMMARY": str(tmp_path / state)}
        subprocess.run(["bash", "-ec", script], cwd=runner.root, env=environment, check=True)
        assert f"4 {state}" in (tmp_path / state).read_text()
        assert all((runner / path).exists() for path in steps[-1]["with"]["path"].split())
    saved = {step["with"]["path"] for step in steps if step.get("uses", "").startswith("actions/cache")}
    assert saved == {"~/.cache/ckptbuild"} and files(tmp_path / ".cache/ckptbuild")


def test_clean_removes_only_what_was_built(trained):
    trained.build()
    trained.write("build/notes.txt", "mine")
    trained.write("build/size", "edited")
    before = files(trained / "build")
    assert "would remove  build/web" in trained.run("clean", "-n").out and files(trained / "build") == before
    assert trained.run("clean", "web", "--json").json["removed"] == ["build/web"]
    assert "kept build/size" in trained.run("clean").err
    assert sorted(files(trained / "build")) == ["notes.txt", "size"] and len(files(trained / "run")) == 4
    assert trained.states() == every("built")


def test_the_schema_judges_manifests(project):
    schema = project.run("schema").json
    jsonschema.validate(yaml.safe_load((REPOSITORY / "ckptbuild.yaml").read_text()), schema)
    jsonschema.validate(yaml.safe_load(MANIFEST), schema)
    with pytest.raises(jsonschema.ValidationError, match="lats"):
        jsonschema.validate(yaml.safe_load(MANIFEST.replace("last: 3", "lats: 3")), schema)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples_that_parse(project, command):
    examples = project.run(*command.split(), "--help").out.partition("\nexamples:\n")[2].splitlines()
    assert examples
    for example in (example for example in examples if "--help" not in example):
        program_name, *words = shlex.split(example.split(" | ")[0].split(" >")[0])
        assert program_name == "ckptbuild" and parse(words).command == (command or parse(words).command)


COMPLETIONS = {
    "ckptbuild sta": "ckptbuild status",
    "ckptbuild status --lock": "ckptbuild status --lock-only",
    "ckptbuild graph --format m": "ckptbuild graph --format mermaid",
    "ckptbuild average --method gr": "ckptbuild average --method greedy",
    "ckptbuild build -k la": "ckptbuild build -k last3",
    "ckptbuild clean web so": "ckptbuild clean web soup",
    "ckptbuild inspect run/step-2": "ckptbuild inspect run/step-2.safetensors",
    "ckptbuild average a.pt run/step-3": "ckptbuild average a.pt run/step-3.safetensors",
    "ckptbuild status -f ckptbuild.y": "ckptbuild status -f ckptbuild.yaml",
}


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_tab_completes_in_a_real_shell(trained, tmp_path, shell):
    import pexpect

    trained.manifest(MANIFEST + "      odd: {run: 'true', matrix: {n: ['$(touch expanded)']}}\n")
    flags, setup = (["--norc"], "") if shell == "bash" else (["-f"], "bindkey -e; autoload compinit; compinit -D -u;")
    environment = SHELL | {"HOME": str(tmp_path), "TERM": "dumb", "PS1": "ready> "}
    with pexpect.spawn(program(shell), flags, cwd=trained.root, env=environment, timeout=60) as terminal:
        terminal.sendline(f'{setup} eval "$(ckptbuild completion {shell})"')
        for typed in COMPLETIONS:
            terminal.expect_exact("ready> ")
            terminal.sendline(f"{typed}\t >> ../lines\x01echo ")  # Ctrl-A goes to the start of the line
        terminal.sendline("exit")
        terminal.expect(pexpect.EOF)
    assert (tmp_path / "lines").read_text().splitlines() == list(COMPLETIONS.values())
    assert not (trained / "expanded").exists()
