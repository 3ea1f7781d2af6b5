"""A command is stale when anything that its shell would see differs."""

import os
import sys

import pytest
from conftest import Project


@pytest.fixture(autouse=True)
def python_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)


def said(project, name="a"):
    return (project / "build" / name).read_text().strip()


def test_a_file_that_its_script_imports(project):
    project.write("score.py", "import net\nprint(net.WIDTH)")
    project.manifest("commands: {a: {run: 'python -B score.py > ${output}'}}")
    for width, reason in ((1, "never built"), (2, "net.py changed")):
        project.write("net.py", f"WIDTH = {width}")
        assert project.build()["a"]["reasons"] == [reason]
        assert said(project) == str(width)


def test_projects_that_share_a_cache_get_their_own_results(tmp_path):
    for name in ("one", "two"):
        project = Project(tmp_path / name)
        project.write("card.sh", f"echo {name}")
        project.manifest("commands: {a: {run: 'bash card.sh > ${output}'}}")
        assert project.states("--cache", tmp_path / "cache") == {"a": "built"}
        assert said(project) == name


@pytest.mark.parametrize(("keys", "state", "runs"), [("", "restored", 1), ("cache: false", "built", 2)])
def test_a_command_with_effects_runs_though_the_cache_is_warm(project, keys, state, runs):
    project.manifest(f"commands: {{a: {{run: 'echo >> uploads; echo done > ${{output}}', {keys}}}}}")
    project.run("--cache", "cache")
    project.run("clean")
    assert project.states("--cache", "cache") == {"a": state}
    assert (project / "uploads").read_text() == "\n" * runs


def test_a_shell_variable_counts_unless_it_describes_the_machine(project, monkeypatch):
    project.manifest("commands: {a: {run: 'echo $LEVEL > ${output}; : $HOME'}}")
    for name, value, state in (("LEVEL", "1", "built"), ("HOME", "/elsewhere", "fresh"), ("LEVEL", "2", "built")):
        monkeypatch.setenv(name, value)
        assert project.states("--cache", "cache") == {"a": state}
    assert said(project) == "2"


def test_the_whole_project_under_needs_settles(project):
    project.manifest("commands: {a: {run: 'echo x > ${output}', needs: .}}")
    assert [project.states()["a"] for _ in range(2)] == ["built", "fresh"]
    project.write("notes.txt", "new")
    assert project.states() == {"a": "built"}


def test_a_glob_under_needs_follows_the_target_that_it_matches(project):
    project.write("out/b.txt", "plain")
    for word in ("one", "two"):
        project.manifest(f"""
            commands:
              all: {{run: 'cat out/*.txt > ${{output}}', needs: 'out/*.txt'}}
              part: {{run: 'echo {word} > ${{output}}', output: out/a.txt}}
        """)
        project.run("all")
        assert said(project, "all") == f"{word}\nplain"


def generating(project, word, command):
    project.write("main.py", "import made")
    project.manifest(f"""
        commands:
          maker: {{run: 'echo "print({word})" > ${{output}}', output: made.py}}
          copy: {{run: 'echo > ${{output}}', needs: maker}}
          a: {{{command}}}
    """)


@pytest.mark.parametrize(
    "command",
    [
        "run: 'python ${maker} > ${output}'",
        "run: 'python made.py > ${output}', needs: maker",
        "run: 'python made.py > ${output}', needs: copy",
        "run: 'python -B main.py > ${output}', needs: maker",
    ],
)
def test_a_script_that_an_earlier_target_writes(project, command):
    for word in (1, 2):
        generating(project, word, command)
        project.run("a")
        assert said(project) == str(word)
        assert project.states("a")["a"] == "fresh"


@pytest.mark.parametrize("script", ["made.py", "main.py"])
def test_a_script_that_an_unrelated_target_writes_is_refused(project, script):
    generating(project, 1, f"run: 'python -B {script} > ${{output}}'")
    project.run("maker")
    assert project.failure() == "it runs made.py, which the target maker writes; add 'maker' to its 'needs'"


def test_a_file_that_a_written_script_imports(project):
    project.manifest("""
        commands:
          maker: {run: 'echo "import net" > ${output}', output: made.py}
          a: {run: 'python -B ${maker} > ${output}'}
    """)
    for width in (1, 2):
        project.write("net.py", f"print({width})")
        project.run()
        assert said(project) == str(width)


def test_its_own_output_is_no_input(project):
    project.write("main.py", "def later():\n    import made\nprint('x = 1')")
    project.manifest("commands: {a: {run: 'python main.py > ${output}', output: made.py}}")
    assert [project.states()["a"] for _ in range(2)] == ["built", "fresh"]
