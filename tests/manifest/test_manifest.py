"""Manifests as people type them, and their mistakes."""

import json
import subprocess
import sys

import pytest
import tiny

CLEAN = "sources:\n  run: run\naverages:\n  a:\n    from: run\n    last: 2\n"


@pytest.fixture
def project(project):
    tiny.save_run(project, [1, 2, 4])
    return project


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "---\n# é\n" + CLEAN.rstrip() + "\t# two\n...\n",
        CLEAN.replace("last: 2", "last: 002"),
        CLEAN.replace("last: 2", "last: 2.0"),
        CLEAN.replace(": run\na", ": ./run/\na"),
        CLEAN + "exports:\ncommands: {}\n",
        "vars: {n: 2, dir: ru}\n" + CLEAN.replace("2", "${n}").replace("run: run", "run: ${dir}n"),
        "vars:\n  common: &c {from: run, last: 3}\n" + CLEAN.replace("from: run", "<<: *c"),
        json.dumps({"sources": {"run": ["run"]}, "averages": {"a": {"from": ["run"], "last": 2}}}, indent="\t"),
    ],
)
def test_other_spellings_give_the_clean_result(project, text):
    project.path("ckptbuild.yaml").write_bytes(text.encode())
    project.build()
    assert tiny.value(project, "build/a.safetensors") == 3


@pytest.mark.parametrize("folder", ["my run", "läuft/训练", "run[1]", "lr=1e-3,wd=0.1", "it's; $HOME"])
@pytest.mark.parametrize("tail", ["", "/step-*"])
def test_a_path_is_meant_as_typed(project, folder, tail):
    (project / "run").rename(project.path(folder))
    project.manifest(CLEAN.replace("run: run", f"run: {json.dumps(folder + tail, ensure_ascii=False)}"))
    assert tiny.steps(project.build()["a"]) == [2, 4]
    assert project.states() == {"a": "fresh"}


def test_a_run_may_be_at_home_or_behind_a_link(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (project / "run").rename(tmp_path / "elsewhere")
    (project / "link").symlink_to(tmp_path / "elsewhere")
    for path in ("~/elsewhere", "~/else*/step-*", "link", "../elsewhere"):
        project.manifest(CLEAN.replace("run: run", f"run: {path}"))
        assert tiny.steps(project.build()["a"]) == [2, 4]
        assert str(tmp_path) not in (project / "ckptbuild.lock").read_text()


def test_a_scalar_means_what_was_typed(project):
    project.manifest("""
        sources: {no: run, 2024: run}
        averages:
          größe: {from: no, method: ema, decay: 5e-1, steps: {max: 010}}
          1.50: {from: 2024}
    """)
    targets = project.build()
    assert [row["weight"] for row in targets["größe"]["inputs"]] == [1 / 7, 2 / 7, 4 / 7]
    assert targets["1.50"]["output"] == "build/1.50.safetensors"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("last", "lats"), ":6: averages.a: unknown key 'lats'; did you mean 'last'?"),
        (CLEAN.replace("averages", "average"), "unknown key 'average'; did you mean 'averages'?"),
        (CLEAN + "    last: 3\n", ":7: the key 'last' is repeated from line 6"),
        (CLEAN.replace("    last", "\tlast"), ":6: not valid YAML"),
        (CLEAN.replace("  ", "\t"), "indent with spaces, not tabs"),
        (CLEAN.replace("run: run", "run: *.pt"), "quote a value that starts with *"),
        ("vars: {n: 2}\naverages: {a: {last: ${n}}}", ":2: not valid YAML"),
        ("vars: {n: 2}\naverages: {a: {last: ${n}}}", "quote a value that holds ${...}"),
        (CLEAN.replace("from: run", "from: rnu"), ":5: averages.a: there is no source or target 'rnu'; did you mean"),
        (CLEAN.replace("2", "two"), ":6: averages.a: 'last' must be a whole number, not 'two'"),
        (CLEAN.replace("2", "0"), "'last' must be at least 1"),
        (CLEAN.replace("2", "${m}"), ":6: averages.a: unknown variable 'm'"),
        (CLEAN.replace("2", "${env.NOT_SET_HERE}"), "NOT_SET_HERE is not set"),
        (CLEAN + "    method: emma\n", "did you mean 'ema'?"),
        (CLEAN + "    decay: 0.9\n", ":7: averages.a: 'decay' is for method ema, not mean"),
        (CLEAN + "    best: {metric: loss}\n", "'best' needs 'mode'"),
        (CLEAN + "    copy: ['*.bias']\n", "which is not a regex"),
        (CLEAN + "    method: weighted\n    weights: [1, -1]\n", ":8: averages.a: they sum to about zero"),
        (CLEAN + "  b: {from: c}\n  c: {from: b}\n", "a cycle: b -> c -> b"),
        (CLEAN + "  run: {from: a}\n", "the name 'run' is also in sources"),
        (CLEAN + "    output: x\n  b: {from: run, output: ./x}\n", "b and a both write x"),
        (CLEAN + "    output: x\n  b: {from: run, output: x/y}\n", "its output lies inside that of a"),
        (CLEAN + "    output: run\n", "its output is or holds run, an input of a"),
        (CLEAN + "    output: .\n", "its output would replace ckptbuild.yaml"),
        (CLEAN + "exports: {e: {from: a}}\n", "an export needs 'format'"),
        (CLEAN.replace("  a:", "  a/b:"), "A name is letters"),
        (CLEAN.replace("  ", "\u00a0 "), "no-break space"),
        (CLEAN.replace("run: run", "run: \u201crun\u201d"), "curly quotes"),
        ("- run\n", "must be a mapping"),
        ("vars: {a: '${b}', b: '${a}'}\nsources: {run: '${a}'}", "a cycle of variables"),
    ],
)
def test_a_mistake_is_one_line_with_its_place(project, text, message):
    project.manifest(text)
    (line,) = project.run(code=2).err.splitlines()
    assert line.startswith("ckptbuild.yaml:")
    assert message in line
    assert not (project / "build").exists()


def test_a_manifest_in_another_encoding_says_so(project):
    project.path("ckptbuild.yaml").write_bytes(CLEAN.encode("utf-16"))
    assert "not UTF-8 text" in project.run("--json", code=2).json["error"]


def test_set_overrides_a_variable(project):
    project.manifest("vars: {n: 2}\n" + CLEAN.replace("last: 2", "last: ${n}"))
    assert tiny.steps(project.build("--set", "n=1")["a"]) == [4]
    assert "did you mean 'n'?" in project.run("--set", "nn=1", code=2).err


def test_the_lock_holds_no_value_from_the_environment(project, monkeypatch):
    (project / "run").rename(project / "secret-folder")
    project.manifest(
        CLEAN.replace("run: run", "run: ${env.RUN}") + "commands: {c: {run: 'echo ${env.TOKEN} $${HOME} > ${output}'}}"
    )
    monkeypatch.setenv("RUN", "secret-folder")
    monkeypatch.setenv("TOKEN", "secret-token")
    assert project.build()["a"]["inputs"][0]["path"] == "${env.RUN}/step-2.safetensors"
    assert "secret" not in (project / "ckptbuild.lock").read_text()
    monkeypatch.setenv("TOKEN", "another")
    assert project.states() == {"a": "fresh", "c": "built"}


def test_paths_are_relative_to_the_manifest(project):
    project.write("sub/other.yaml", CLEAN.replace("run: run", "run: ../run"))
    project.run("-f", "sub/other.yaml")
    assert (project / "sub/other.lock").exists()
    assert project.states("-C", "sub", "-f", "other.yaml") == {"a": "fresh"}


def test_a_no_op_loads_nothing_heavy_and_opens_no_checkpoint(project):
    project.manifest(CLEAN + "exports: {e: {from: a, format: tfjs}}")
    script = """if True:
        import sys
        from ckptbuild.storage import memo
        memo.SETTLING_NS = 0
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
        from ckptbuild.cli import main
        main(["-q"])
        heavy = {"numpy", "jsonschema", "rich", "llvmlite", "hashlib", "dataclasses", "ckptbuild.tensors"}
        heavy |= {"inspect", "shutil"}
        print(sorted(heavy & sys.modules.keys()), [path for path in opened if path.endswith((".safetensors", ".bin"))])
    """
    for _ in range(3):
        printed = subprocess.check_output([sys.executable, "-c", script], cwd=project.root, text=True)
    assert printed == "[] []\n"
