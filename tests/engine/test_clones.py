"""A clone that has the manifest, the lock and the code, and no checkpoints."""

import json
import shutil
import subprocess

import pytest
from conftest import Project
from faults import content
from tiny import save_run, value

import ckptbuild

MANIFEST = """
    sources: {run: run}
    averages:
      mean: {from: run, last: 2}
      all: {from: run, running: true}
      brief: {from: run, last: 3, keep: false}
    exports:
      web: {from: mean, format: tfjs, files: {README.md: card.md, stats/size.txt: size}}
      small: {from: brief, format: safetensors, dtype: float16}
    commands:
      size: {run: 'sh size.sh ${mean} > ${output}', needs: 'configs/*.gin'}
      count: {run: 'echo ${run} > ${output}'}
"""


@pytest.fixture
def cache(tmp_path):
    return "--cache", tmp_path / "cache"


@pytest.fixture
def clone(project, cache, tmp_path):
    project.manifest(MANIFEST)
    for name, text in {"card.md": "# A model", "size.sh": 'wc -c < "$1"', "configs/a.gin": "width = 1"}.items():
        project.write(name, text)
    save_run(project, [1, 2, 3])
    project.run(*cache)
    shutil.copytree(project.root, tmp_path / "clone", ignore=shutil.ignore_patterns("run", "build", ".ckptbuild"))
    return Project(tmp_path / "clone")


def outputs(project):
    return {name: data for name, data in content(project / "build").items() if not name.endswith(".state")}


def states(project, *words, code=0):
    return {name: target["state"] for name, target in project.targets(*words, code=code).items()}


def test_pull_restores_every_output_and_a_build_goes_on(project, clone, cache):
    assert set(states(clone, "pull", *cache).values()) == {"restored"}
    assert outputs(clone) == outputs(project) and content(clone / "ckptbuild.lock") == content(
        project / "ckptbuild.lock"
    )
    assert set(states(clone, "pull", *cache).values()) == set(clone.states().values()) == {"fresh"}
    clone.manifest(MANIFEST.replace("from: brief", "from: mean"))
    clone.write("card.md", "# A better card")
    assert {name for name, state in clone.states().items() if state == "built"} == {"small", "web"}
    assert value(clone, "build/small.safetensors") == 2.5


def test_pull_from_python(clone, cache):
    assert ckptbuild.pull("mean", manifest=clone / "ckptbuild.yaml", cache=cache[1])["mean"].state == "restored"
    assert list(content(clone / "build")) == ["mean.safetensors"]


def test_pull_reads_a_cache_that_has_outputs_only_by_their_inputs(project, clone, cache):
    from ckptbuild.engine.cache import _key_of

    (
        cache[1] / "v1/results" / _key_of(json.loads(content(clone / "ckptbuild.lock"))["targets"]["web"]["digest"])
    ).unlink()
    clone.run("pull", "web", *cache)
    assert content(clone / "build/web") == content(project / "build/web")


def test_pull_refuses_damaged_bytes_and_restores_the_rest(project, clone, cache):
    (stored,) = (p for p in cache[1].glob("v1/files/*") if content(p) == content(project / "build/mean.safetensors"))
    stored.write_bytes(content(stored)[:-1] + b"!")
    found = states(clone, "pull", *cache, code=1)
    assert found.pop("mean") == "failed" and set(found.values()) == {"restored"}
    assert not (clone / "build/mean.safetensors").exists()


def test_pull_keeps_what_lies_in_its_way(clone, cache):
    clone.write("build/mean.safetensors", "mine")
    clone.run("pull", "mean", *cache)
    assert content(clone / "build/mean.safetensors.bak") == b"mine"


def test_pull_needs_a_cache(clone):
    assert "--cache" in clone.run("pull", code=2).err


def test_an_untouched_clone_agrees_with_the_lock(project, clone):
    for one in (project, clone):
        assert set(states(one, "status", "--check", "--lock-only").values()) == {"fresh"}
    clone.write("run/step-3.safetensors", "version https://git-lfs.github.com/spec/v1\n")
    clone.run("status", "--check", "--lock-only")


@pytest.mark.parametrize(
    ("file", "stale"),
    [("card.md", {"web"}), *((name, {"size", "web"}) for name in ("size.sh", "configs/a.gin", "configs/new.gin"))],
)
def test_lock_only_sees_an_edited_input(clone, file, stale):
    clone.write(file, "# edited")
    found = clone.targets("status", "--check", "--lock-only", code=3)
    assert {name for name, target in found.items() if target["state"] == "stale"} == stale
    assert any(file in reason for target in found.values() for reason in target["reasons"])


def test_lock_only_sees_a_checkpoint_that_is_here_and_differs(clone):
    save_run(clone, [9], "run/step-3.safetensors")
    assert states(clone, "status", "--check", "--lock-only", code=3)["mean"] == "stale"


def test_lock_only_sees_a_checkpoint_that_is_gone_from_among_the_others(project, clone):
    (project / "run/step-2.safetensors").unlink()
    found = stale(project)
    assert found["mean"] == found["count"] == ["run/step-2.safetensors is gone"] and "all" not in found


@pytest.mark.parametrize("needs", ["'configs/*'", "[configs/a.gin, configs/b.gin, configs/data.bin, data, code]"])
def test_lock_only_sees_a_file_that_is_gone_from_among_its_like(project, needs):
    project.manifest(f"commands: {{one: {{run: 'echo > ${{output}}', needs: {needs}}}}}")
    for name in ("configs/a.gin", "configs/b.gin", "configs/data.bin", "data/train.txt", "code/net.py"):
        project.write(name, "")
    project.run()
    (project / "configs/data.bin").unlink()
    shutil.rmtree(project / "data")
    assert stale(project) == {}
    (project / "configs/b.gin").unlink()
    assert stale(project) == {"one": ["configs/b.gin is gone"]}
    subprocess.run(["git", "init", "-q", project.root], check=True)
    assert stale(project)
    project.write(".gitignore", "b.gin")
    assert stale(project) == {}


def test_lock_only_sees_a_removed_target(clone):
    clone.manifest(MANIFEST.replace("      all: {from: run, running: true}\n", ""))
    assert clone.targets("status", "--check", "--lock-only", code=3)["all"]["reasons"] == ["it has left the manifest"]


def test_lock_only_sees_a_target_that_was_left_behind(project, clone):
    save_run(project, [4])
    project.run("mean")
    shutil.copy(project / "ckptbuild.lock", clone.root)
    assert states(clone, "status", "--check", "--lock-only", code=3)["web"] == "stale"


def test_a_clone_with_no_runs_keeps_their_records(project):
    project.manifest("averages: {swa: {from: 'runs/${exp}', matrix: {exp: {glob: 'runs/*'}}}}")
    save_run(project, [1, 2], "runs/a/step-{}.safetensors")
    project.run()
    before = content(project / "ckptbuild.lock")
    shutil.rmtree(project / "runs")
    project.run("status", "--check", "--lock-only")
    project.run()
    assert content(project / "ckptbuild.lock") == before


def test_files_are_added_to_a_folder(project, clone):
    web = content(project / "build/web")
    assert web["README.md"] == b"# A model" and web["stats"] == {"size.txt": content(project / "build/size")}
    project.manifest(MANIFEST.replace("{README.md: card.md, stats/size.txt: size}", "[card.md, configs, size]"))
    project.run()
    web = content(project / "build/web")
    assert web["configs"] == content(project / "configs") and {"card.md", "size"} <= web.keys() - {"stats"}


@pytest.mark.parametrize(
    ("keys", "code", "words"),
    [
        ("format: safetensors, files: card.md", 1, "is a file"),
        ("format: tfjs, files: lost.md", 1, "lost.md"),
        ("format: tfjs, files: [card.md, other/card.md]", 1, "two files called card.md"),
        ("format: tfjs, files: {../up.md: card.md}", 2, "no name inside a folder"),
    ],
)
def test_files_that_cannot_be_added(project, keys, code, words):
    project.manifest(f"exports: {{web: {{from: run/, {keys}}}}}")
    save_run(project, [1])
    project.write("card.md", "one")
    project.write("other/card.md", "two")
    assert words in project.run(code=code).err and not content(project / "build")


def clone_of(project, tmp_path, *ignored):
    ignore = shutil.ignore_patterns("build", ".ckptbuild", *(ignored or ["run"]))
    return Project(shutil.copytree(project.root, tmp_path / "clone", ignore=ignore))


def save_folders(project, steps):
    for step in steps:
        save_run(project, [step], "run/checkpoint-{}/model.safetensors")
        project.write(f"run/checkpoint-{step}/config.json", '{"model_type": "tiny"}')
        project.write(f"run/checkpoint-{step}/README.md", "stale")


def stale(project):
    found = project.targets("status", "--check", "--lock-only", code=None)
    return {name: target["reasons"] or target["error"] for name, target in found.items() if target["state"] != "fresh"}


CHOOSING = """
    sources: {run: run}
    averages:
      swa: {from: run, last: '${k}', matrix: {k: [2, 3]}, keep: false}
      lawa: {from: run, last: 2, sliding: true, keep: false}
      mean: {from: other/, last: 2}
      soup: {from: run, method: greedy, mode: min, evaluate: 'sh score.sh ${checkpoint}', files: {README.md: card.md}}
      all: {from: run, running: true, files: {README.md: card.md}}
      mix: {from: run, last: 2, base: ./base, method: task_arithmetic, files: card.md}
    evaluations:
      val: {from: [run, swa, lawa, mean], run: 'sh score.sh ${checkpoint}'}
    exports:
      ship: {from: val, best: {metric: score, mode: min}, format: safetensors, dtype: float16}
    commands:
      size: {run: 'wc -c < ${ship} > ${output}'}
      names: {run: 'echo ${run} > ${output}'}
"""


@pytest.fixture
def choosing(project, cache):
    project.manifest(CHOOSING)
    save_folders(project, [1, 2, 3])
    save_run(project, [1, 2], "other/step-{}.safetensors")
    shutil.copytree(project / "run/checkpoint-1", project / "base")
    project.write("score.sh", 'cat "$1" "$1"/model.safetensors 2>/dev/null | cksum | cut -d" " -f1')
    project.write("card.md", "# A model")
    project.run(*cache)
    return project


@pytest.mark.parametrize("ignored", [("run", "other", "base"), ("*.safetensors",)])
def test_a_clone_of_a_project_that_chooses(choosing, cache, tmp_path, ignored):
    clone = clone_of(choosing, tmp_path, *ignored)
    assert stale(choosing) == stale(clone) == {}
    clone.run("pull", *cache)
    for name in ("soup", "all"):
        assert content(clone / f"build/{name}/README.md") == b"# A model"
    before = outputs(clone)
    if "run" in ignored:
        assert set(clone.states().values()) == {"fresh"} and outputs(clone) == before
        assert content(clone / "ckptbuild.lock") == content(choosing / "ckptbuild.lock")
    clone.write("card.md", "# Edited")
    assert stale(clone).keys() == {"soup", "all", "mix"}
    clone.write("score.sh", "echo 1")
    assert stale(clone).keys() == {"soup", "all", "mix", "val", "ship", "size"}


def test_pull_follows_a_newer_lock(choosing, cache, tmp_path):
    clone = clone_of(choosing, tmp_path, "run", "other", "base")
    clone.run("pull", *cache)
    clone.run()
    save_folders(choosing, [4])
    choosing.write("card.md", "# Newer")
    choosing.run(*cache)
    for name in ("ckptbuild.lock", "card.md"):
        shutil.copy(choosing / name, clone.root)
    assert stale(clone) == {}
    clone.run("pull", *cache)
    assert set(clone.states().values()) == {"fresh"}
    assert content(clone / "ckptbuild.lock") == content(choosing / "ckptbuild.lock")
    assert content(clone / "build/all") == content(choosing / "build/all")
    assert content(clone / "build/all/README.md") == b"# Newer"


def test_lock_only_sees_an_evaluation_that_was_left_behind(choosing):
    save_run(choosing, [5], "other/step-{}.safetensors")
    choosing.run("mean")
    assert stale(choosing)["val"] == ["no score for mean"]


def test_lock_only_sees_an_edited_file_that_lies_in_a_checkpoint(project, tmp_path):
    project.manifest("averages: {mean: {from: run/, files: run/checkpoint-2/README.md}}")
    save_folders(project, [1, 2])
    project.run()
    clone = clone_of(project, tmp_path, "*.safetensors")
    clone.write("run/checkpoint-2/README.md", "edited")
    assert stale(clone) == {"mean": ["run/checkpoint-2/README.md changed"]}


def test_the_names_that_a_glob_in_files_matches_count(project):
    project.manifest("exports: {web: {from: run/, format: tfjs, files: 'extra/*'}}")
    save_run(project, [1])
    project.write("extra/a/notes.md", "notes")
    project.run()
    (project / "extra/a").rename(project / "extra/b")
    assert stale(project) == {"web": ["new input extra/b"]}
    project.run()
    assert content(project / "build/web/b") == {"notes.md": b"notes"} and not (project / "build/web/a").exists()


def test_an_output_that_was_built_without_the_cache_reaches_it(project, cache, tmp_path):
    project.manifest("averages: {mean: {from: run/}}\nexports: {web: {from: mean, format: tfjs}}")
    save_run(project, [1, 2])
    project.run()
    before = outputs(project)
    project.run("-n", *cache)
    assert not cache[1].exists()
    assert set(project.states(*cache).values()) == {"fresh"}
    clone = clone_of(project, tmp_path)
    clone.run("pull", *cache)
    assert outputs(clone) == outputs(project) == before
    shutil.rmtree(cache[1])
    project.run(*cache)
    assert not cache[1].exists(), "a later no-op leaves the cache alone"


@pytest.mark.parametrize(("names", "pulled"), [([], "ab"), (["swa"], "ab"), (["swa@b"], "b")])
def test_pull_finds_the_targets_of_absent_runs_in_the_lock(project, cache, tmp_path, names, pulled):
    project.manifest("""
        averages:
          swa: {from: 'run/${exp}', matrix: {exp: {glob: 'run/*'}}}
          brief: {from: 'run/${exp}', last: 1, matrix: {exp: {glob: 'run/*'}}, keep: false}
    """)
    save_run(project, [1, 2], "run/a/step-{}.safetensors")
    save_run(project, [3, 4], "run/b/step-{}.safetensors")
    project.run(*cache)
    clone = clone_of(project, tmp_path)
    clone.run("pull", *names, *cache)
    files = [f"swa@{exp}.safetensors" for exp in pulled]
    assert outputs(clone) == {file: content(project / "build" / file) for file in files}
