"""Commands, `needs`, `matrix`, and the greedy soup, whose judge is a command."""

import json
import sys

import pytest
import tiny

AWKWARD = ["two words", "it's", 'a "b"', "x; touch hacked", "$(touch hacked)", "`touch hacked`", "*", "a\nb", ""]


def command(project, run, head="", **keys):
    project.manifest(head + "\ncommands: " + json.dumps({"c": {"run": run, **keys}}))


@pytest.mark.parametrize("form", ["${v}", '"${v}"', "'${v}'", '"$(printf %s ${v})"'])
@pytest.mark.parametrize("value", AWKWARD)
def test_a_value_is_one_argument(project, value, form):
    command(project, f"printf '[%s]' {form} > ${{output}}", "vars: " + json.dumps({"v": value}))
    project.build()
    assert (project / "build/c").read_text() == f"[{value}]"
    assert not (project / "hacked").exists()


def test_a_path_is_one_argument(project):
    tiny.save(project, "in; 'x'.safetensors", 1)
    head = {"sources": {"s": "in; 'x'.safetensors"}, "averages": {"a": {"from": "s", "output": 'my "avg";.pt'}}}
    head = "".join(f"{key}: {json.dumps(value)}\n" for key, value in head.items())
    command(project, "printf '[%s]' ${s} ${a} > ${output}", head, output="o u;t/it's")
    project.build()
    assert (project / "o u;t/it's").read_text() == "[in; 'x'.safetensors][my \"avg\";.pt]"


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("echo new > ${output}; echo oops >&2; exit 7", "exited with code 7:\n    oops"),
        ("false | cat > ${output}", "exited with code 1"),
        ("false\necho new > ${output}", "exited with code 1"),
        ("true ${output}", "wrote nothing at ${output}"),
    ],
)
def test_a_failed_command_leaves_the_previous_output(project, run, message):
    command(project, "echo old > ${output}")
    project.build()
    command(project, run)
    assert message in project.failure()
    assert [path.read_text() for path in (project / "build").iterdir()] == ["old\n"]


def test_needs_takes_files_folders_and_globs(project):
    for name in ("eval.py", "data/a.txt", "conf/x.gin"):
        project.write(name, "1")
    command(project, "date +%N > ${output}", needs=["eval.py", "data", "conf/*.gin"])
    project.build()
    project.write("conf/notes.txt", "1")
    assert project.states() == {"c": "fresh"}
    for name in ("eval.py", "data/deep/b.txt", "conf/y.gin"):
        project.write(name, "2")
        assert project.states() == {"c": "built"}
    (project / "eval.py").unlink()
    assert "it needs eval.py, and there is no such file" in project.failure()


def test_a_command_may_write_a_run_or_a_checkpoint(project):
    tiny.save_run(project, [1, 2, 4], "archive/step-{}.safetensors")
    project.manifest("""
        commands:
          fetch: {run: 'cp -r archive ${output}', needs: archive}
          one: {run: 'cp archive/step-1.safetensors ${output}'}
        averages:
          a: {from: fetch, last: 2}
          b: {from: [one, a]}
    """)
    project.build()
    assert tiny.value(project, "build/b.safetensors") == 2
    assert set(project.states().values()) == {"fresh"}


def test_a_matrix_gives_a_target_for_each_value(project):
    tiny.save_run(project, [1, 2, 6])
    text = """
        sources: {run: run}
        averages:
          a: {from: run, matrix: {n: [1, 2]}, last: '${n}'}
          all: {from: a}
        exports:
          e: {from: 'a@${n}', matrix: {n: [2], t: [float16, bfloat16]}, dtype: '${t}', format: torch}
        commands:
          list: {run: 'echo ${a} > ${output}'}
    """
    project.manifest(text)
    assert list(project.states("e")) == ["a@2", "e@2,float16", "e@2,bfloat16"]
    project.build()
    assert tiny.value(project, "build/all.safetensors") == 5
    assert (project / "build/list").read_text() == "build/a@1.safetensors build/a@2.safetensors\n"
    project.manifest(text.replace("[1, 2]", "[1, 2, 3]"))
    assert [name for name, state in project.states().items() if state == "built"] == ["a@3", "all", "list"]


def test_jobs_run_side_by_side(project):
    meet = "touch ${n}; for i in $(seq 600); do [ -e a -a -e b ] && break; sleep 0.05; done; cat a b > ${output}"
    command(project, meet, matrix={"n": ["a", "b"]})
    assert project.states("-j", "2") == {"c@a": "built", "c@b": "built"}


@pytest.fixture
def soup(project):
    """The best weights are all 10."""
    project.write(
        "judge.py",
        """
        import struct, sys
        (value,) = struct.unpack("<f", open(sys.argv[1], "rb").read()[-4:])
        print(value, file=open("judged", "a"))
        print("evaluating 3 batches...")
        print("loss:", abs(value - 10))
        """,
    )
    for step, value in enumerate([30, 7, 12, 5]):
        tiny.save(project, f"run/step-{step}.safetensors", value)
    keys = {"from": "run", "method": "greedy", "mode": "min", "needs": "judge.py"}
    keys["evaluate"] = f"{sys.executable} -S judge.py ${{checkpoint}}"
    project.manifest(json.dumps({"sources": {"run": "run"}, "averages": {"soup": keys}}))
    return project


def judged(project):
    values = [float(line) for line in (project / "judged").read_text().split()]
    (project / "judged").write_text("")
    return values


def test_a_greedy_soup_keeps_only_what_improves_it(soup):
    assert tiny.steps(soup.build()["soup"]) == [1, 2]
    assert tiny.value(soup, "build/soup.safetensors") == 9.5
    assert judged(soup) == pytest.approx([30, 7, 12, 5, 9.5, 8, 49 / 3])
    trials = json.loads((soup / "ckptbuild.lock").read_text())["targets"]["soup"]["details"]["trials"]
    assert [(trial["score"], len(trial["inputs"])) for trial in trials if trial["kept"]] == [(2, 1), (0.5, 2)]
    assert soup.states() == {"soup": "fresh"}


def test_a_new_checkpoint_repeats_no_valid_evaluation(soup):
    soup.build()
    judged(soup)
    (soup / ".ckptbuild/ckptbuild.memo").unlink()
    tiny.save(soup, "run/step-9.safetensors", 50)
    soup.build()
    assert judged(soup) == [50, 23]
    soup.write("judge.py", (soup / "judge.py").read_text().replace("10", "30"))
    assert tiny.steps(soup.build()["soup"]) == [0]


def test_an_evaluation_with_no_score_fails(soup):
    soup.write("judge.py", "print('done')")
    assert "must print a score last, and it printed 'done'" in soup.failure()


def test_needs_sees_the_output_of_a_job_outside_the_manifest(project):
    tiny.save_run(project, [1, 2])
    project.run("average", "run", "-o", "made/a.safetensors")
    command(project, "cp made/a.safetensors ${output}", needs="made")
    project.build()
    project.run("average", "run", "--last", 1, "-o", "made/a.safetensors")
    assert project.states() == {"c": "built"}
    assert tiny.value(project, "build/c") == 2


def test_a_matrix_takes_no_value_from_the_environment(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    command(project, "echo ${n} > ${output}", matrix={"n": ["${env.TOKEN}"]})
    assert "none may come from ${env...}" in project.run(code=2).err
