"""A value from the environment is in nothing that ckptbuild records or shows."""

import json

import pytest
import tiny

SECRET = "sEcReT9"
RUN = "sources: {run: run}\n"
SCORE = "wc -c < ${checkpoint}"
# Each has the value of ${env.V}, and a manifest that builds with it.
WORKING = {
    "source": (f"{SECRET}/run", "sources: {run: '${env.V}'}\naverages: {a: {from: run, last: 2}}"),
    "absolute source": (f"ROOT/{SECRET}/run", "sources: {run: '${env.V}'}\naverages: {a: {from: run}}"),
    "part of a source": (SECRET, "sources: {run: 'ROOT/${env.V}/run'}\naverages: {a: {from: run, running: true}}"),
    "glob": (SECRET, "sources: {run: '${env.V}/*/step-*'}\naverages: {a: {from: run}}"),
    "deep glob": (SECRET, "sources: {run: '**/${env.V}/**/*.safetensors'}\naverages: {a: {from: run}}"),
    "after a wildcard": (SECRET, "sources: {run: 'named/*-${env.V}.safetensors'}\naverages: {a: {from: run}}"),
    "a glob as the value": (f"{SECRET}/run/*", "sources: {run: '${env.V}'}\naverages: {a: {from: run}}"),
    "list": (SECRET, "sources: {run: ['named/step-1-${env.V}.safetensors']}\nexports: {a: {from: run, format: npz}}"),
    "variable": (SECRET, "vars: {d: '${env.V}'}\nsources: {run: '${d}/run'}\naverages: {a: {from: run}}"),
    "metrics": (
        SECRET,
        "sources: {run: {path: run, metrics: '${env.V}/log.csv'}}\n"
        "averages: {a: {from: run, best: {metric: loss, mode: min}}}",
    ),
    "metric": (
        SECRET,
        "sources: {run: {path: run, metrics: log.csv}}\n"
        "averages: {a: {from: run, best: {metric: '${env.V}', mode: min}}}",
    ),
    "step": (SECRET, "sources: {run: {path: run, step: '(?:${env.V}|step)-(\\d+)'}}\naverages: {a: {from: run}}"),
    "output": (
        SECRET,
        RUN + "averages: {a: {from: run, output: 'out/${env.V}.safetensors'}}\nexports: {b: {from: a, format: npz}}\n"
        "commands: {c: {run: 'ls ${a}; cp ${a} ${output}', output: 'out/${env.V}/c'}}",
    ),
    "running output": (SECRET, RUN + "averages: {a: {from: run, running: true, output: 'out/${env.V}.safetensors'}}"),
    "copy": (SECRET, RUN + "averages: {a: {from: run, copy: '${env.V}'}}"),
    "patterns": (
        SECRET,
        RUN + "exports: {a: {from: run, format: npz, include: 'w|${env.V}', exclude: '${env.V}', "
        "rename: {w: '${env.V}'}}}",
    ),
    "prefix": (SECRET, RUN + "exports: {a: {from: run, format: tf_checkpoint, prefix: '${env.V}'}}"),
    "dtype": ("bfloat16", RUN + "exports: {a: {from: run, format: safetensors, dtype: '${env.V}'}}"),
    "method": ("anneal", RUN + "averages: {a: {from: run, method: '${env.V}'}}"),
    "needs": (SECRET, "commands: {a: {run: 'echo > ${output}', needs: ['${env.V}/*.csv', '${env.V}/run']}}"),
    "run": (SECRET, "commands: {a: {run: 'echo ${env.V}; echo ${env.V} >&2; echo > ${output}'}}"),
    "script": (SECRET, "commands: {a: {run: 'bash ${env.V}/tool.sh > ${output}'}}"),
    "absolute script": (f"ROOT/{SECRET}", "commands: {a: {run: 'bash ${env.V}/tool.sh > ${output}'}}"),
    "source of a command": (SECRET, "sources: {run: '${env.V}/run'}\ncommands: {a: {run: 'ls ${run}; : > ${output}'}}"),
    "evaluate": (
        SECRET,
        "sources: {run: '${env.V}/run'}\n"
        f"averages: {{a: {{from: run, method: greedy, mode: min, evaluate: 'echo ${{env.V}}; {SCORE}'}}}}",
    ),
}
FAILING = {
    "no source": (SECRET, "sources: {run: 'absent/${env.V}'}\naverages: {a: {from: run}}"),
    "no match": (SECRET, "sources: {run: 'absent/${env.V}/*'}\naverages: {a: {from: run}}"),
    "URL": (SECRET, "sources: {run: 'unknown://${env.V}/run'}\naverages: {a: {from: run}}"),
    "damaged": (SECRET, "sources: {run: ['${env.V}/log.csv']}\naverages: {a: {from: run}}"),
    "no need": (SECRET, "commands: {a: {run: 'echo > ${output}', needs: 'absent/${env.V}'}}"),
    "no key": (SECRET, RUN + "averages: {a: {from: run, key: '${env.V}'}}"),
    "no metric": (SECRET, RUN + "averages: {a: {from: run, best: {metric: '${env.V}', mode: min}}}"),
    "no such name": (SECRET, RUN + "averages: {a: {from: '${env.V}'}}"),
    "no choice": (SECRET, RUN + "averages: {a: {from: run, method: '${env.V}'}}"),
    "no number": (SECRET, RUN + "averages: {a: {from: run, last: '${env.V}'}}"),
    "a long value": (SECRET * 30, RUN + "averages: {a: {from: run, last: '${env.V}'}}"),
    "no size": (SECRET, RUN + "exports: {a: {from: run, format: tfjs, shard_size: '${env.V}'}}"),
    "no regex": (f"({SECRET}\\d", RUN + "averages: {a: {from: run, copy: '${env.V}'}}"),
    "no interpreter": (SECRET, RUN + "exports: {a: {from: run, format: tfjs_model, python: '${env.V}'}}"),
    "a stranger": (SECRET, "commands: {a: {run: 'echo > ${output}', output: '${env.V}/log.csv'}}"),
    "an input": (SECRET, "sources: {run: '${env.V}/run'}\naverages: {a: {from: run, output: '${env.V}'}}"),
    "log": (SECRET, "commands: {a: {run: 'echo token=${env.V}; echo ${env.V} >&2; false'}}"),
    "lines of a log": (f"{SECRET}\n'{SECRET}\\", "commands: {a: {run: 'echo ${env.V}; false'}}"),
    "sibling": (SECRET, "commands: {a: {run: 'touch ${output} ${output}.${env.V}'}}"),
    "no score": (
        SECRET * 30,
        RUN + "averages: {a: {from: run, method: greedy, mode: min, evaluate: 'echo ${env.V} ${checkpoint} x'}}",
    ),
}


def declare(project, monkeypatch, value, manifest):
    for name in ("run/step-{}", SECRET + "/run/step-{}", "named/step-{}-" + SECRET):
        tiny.save_run(project, [1, 2, 3], f"{name}.safetensors")
    project.write(f"{SECRET}/log.csv", "step,loss\n1,3\n2,1\n3,2\n")
    project.write("log.csv", f"step,{SECRET}\n1,3\n2,1\n3,2\n")
    project.write(f"{SECRET}/tool.sh", "echo done")
    project.manifest(manifest.replace("ROOT", str(project.root)))
    monkeypatch.setenv("V", value.replace("ROOT", str(project.root)))


def all_that_is_shown(project):
    build = ["build", "--cache", "cache", "--summary", "summary.md"]
    commands = [["status", "-v"], [*build, "-v"], [*build, "-B"], [*build, "-B", "--json"], ["status", "--json"]]
    commands += [["graph", "--format", name] for name in ("tree", "dot", "mermaid")]
    commands += [["report", "-o", "page.html"], ["clean", "-v"], [*build, "-v"], ["clean", "--json"]]
    shown = {f"{place} {words}": "".join(project.run(*words, code=None)[1:]) for place, words in enumerate(commands)}
    files = [project / name for name in ("ckptbuild.lock", "summary.md", "page.html")]
    for path in project.root.glob("cache/*/results/*"):  # the rest is the output's own list of files
        shown[path.name] = json.dumps(json.loads(path.read_text())["result"]["record"])
    return shown | {path.name: path.read_text() for path in files if path.exists()}


def assert_hidden(project, text):
    for place, said in all_that_is_shown(project).items():
        assert not [line for line in said.splitlines() if text in line], place


@pytest.mark.parametrize("key", WORKING)
def test_a_build_that_succeeds(project, monkeypatch, key):
    declare(project, monkeypatch, *WORKING[key])
    assert set(project.states().values()) == {"built"}
    assert set(project.states().values()) == {"fresh"}
    assert_hidden(project, SECRET if SECRET in WORKING[key][0] else WORKING[key][0])


@pytest.mark.parametrize("key", FAILING)
def test_a_build_that_fails(project, monkeypatch, key):
    declare(project, monkeypatch, *FAILING[key])
    assert project.run(code=None).code in (1, 2)
    assert_hidden(project, SECRET)


def test_a_failed_log_shows_the_reference(project, monkeypatch):
    declare(project, monkeypatch, *FAILING["log"])
    assert "token=${env.V}" in project.failure()


def test_a_path_that_only_contains_the_value_is_recorded_as_it_is(project, monkeypatch):
    tiny.save_run(project, [1])
    monkeypatch.setenv("DIR", str(project / "run"))
    project.manifest("sources: {all: '${env.DIR}'}\naverages: {run_mean: {from: all}}")
    project.run()
    record = json.loads((project / "ckptbuild.lock").read_text())["targets"]["run_mean"]
    assert record["output"] == "build/run_mean.safetensors"
    assert [row["path"] for row in record["inputs"]] == ["${env.DIR}/step-1.safetensors"]
    project.run("status", "--check")
