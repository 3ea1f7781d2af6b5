"""What is rebuilt and why, and that the result always equals a clean build."""

import json
import os
import pty
import random
import shutil

import pytest
import tiny
from conftest import Project

from ckptbuild.storage import memo

MANIFEST = """
sources: {run: run}
averages:
  last2: {from: run, last: 2}
  early: {from: run, steps: {max: 2}}
exports:
  small: {from: last2, format: torch, dtype: float16}
"""
FRESH = {"last2": "fresh", "early": "fresh", "small": "fresh"}


@pytest.fixture
def built(project):
    tiny.save_run(project, [1, 2, 3, 4])
    project.manifest(MANIFEST)
    project.build()
    return project


def files(root, skipped=()):
    paths = (path for path in root.rglob("*") if path.is_file() and not set(skipped) & set(path.parts))
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def test_a_new_checkpoint_rebuilds_what_it_reaches(built):
    assert built.run().out == "3 fresh\n"
    tiny.save_run(built, [5])
    targets = built.build()
    assert {name: target["reasons"] for name, target in targets.items()} == {
        "last2": ["new input step-5.safetensors"],
        "early": [],
        "small": ["last2 changed"],
    }
    assert targets["last2"]["inputs"] == [
        {"path": f"run/step-{step}.safetensors", "step": step, "weight": 0.5} for step in (4, 5)
    ]


def test_touching_commenting_and_moving_rebuild_nothing(built, tmp_path):
    for path in built.root.rglob("*"):
        os.utime(path)
    built.manifest("# a comment\n" + MANIFEST.replace("{from: run, last: 2}", "{last: 2, from: run}"))
    assert built.states() == FRESH
    lock = (built / "ckptbuild.lock").read_bytes()
    moved = Project(shutil.copytree(built.root, tmp_path / "moved", ignore=shutil.ignore_patterns(".ckptbuild")))
    assert moved.states() == FRESH
    assert (moved / "ckptbuild.lock").read_bytes() == lock


def test_a_change_is_seen_though_size_and_mtime_stay(built, monkeypatch):
    monkeypatch.setattr(memo, "SETTLING_NS", 0)
    built.build()
    path = built / "run/step-1.safetensors"
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x40")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert built.states() == FRESH | {"early": "built"}


def test_a_rebuild_with_the_same_bytes_stops_there(built):
    tiny.save(built, "run/step-3.safetensors", 2)
    tiny.save(built, "run/step-4.safetensors", 5)
    assert built.states() == FRESH | {"last2": "built"}


def test_status_and_a_dry_run_change_nothing(built):
    assert built.run("status", "--check").code == 0
    built.manifest(MANIFEST.replace("last: 2", "last: 3"))
    before = files(built.root)
    for command in (["status"], ["-n"]):
        reasons = {name: target["reasons"][:1] for name, target in built.targets(*command).items()}
        assert reasons == {"last2": ["'last' changed from 2 to 3"], "early": [], "small": ["last2 is stale"]}
    built.run("status", "--check", code=3)
    assert files(built.root) == before


def test_named_targets_bring_only_what_they_need(built):
    assert built.states("-B", "small") == {"last2": "built", "small": "built"}
    assert "did you mean 'small'?" in built.run("smal", code=2).err


def test_a_failure_stops_the_build_unless_told_to_keep_going(built):
    before = files(built / "build")
    tiny.save(built, "run/step-4.safetensors", float("nan"))
    tiny.save(built, "run/step-1.safetensors", 0)
    assert built.states("-j", "1", code=1) == {"last2": "failed", "early": "skipped", "small": "skipped"}
    assert files(built / "build") == before
    outcome = built.run("-k", "-j", "1", code=1)
    assert outcome.err.startswith("last2: run/step-4.safetensors: 'w' holds a NaN")
    assert outcome.out.endswith("1 built, 1 failed, 1 skipped\n")


def test_a_lock_from_a_later_release_or_a_bad_merge_is_left_alone(built):
    lock = built / "ckptbuild.lock"
    for text, message in (('{"version": 2}', "upgrade ckptbuild"), ("<<<<<<< HEAD\n", "take either side")):
        lock.write_text(text)
        assert message in built.run(code=2).err
        assert lock.read_text() == text


def test_a_terminal_gets_a_progress_bar(built):
    ours, theirs = pty.openpty()
    child = built.spawn("-B", stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"})
    assert child.communicate()[0].endswith("3 built\n")
    assert "━" in os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours), os.close(theirs)
    assert built.spawn("-B").communicate()[1] == ""


class Model:
    """Random edits to a project, and an independent account of what each target was last built from."""

    def __init__(self, project, seed):
        self.project, self.random = project, random.Random(seed)
        self.values = {step: step for step in (1, 2, 3)}
        self.keys = {"last": 2, "decay": 0.5, "dtype": "float16"}
        self.recorded = {}
        tiny.save_run(project, self.values)
        self.edit_manifest()

    def some_step(self):
        return self.random.choice(list(self.values))

    def save(self, step):
        self.values[step] = self.random.randrange(3)
        tiny.save(self.project, f"run/step-{step}.safetensors", self.values[step])

    def add(self):
        self.save(max(self.values) + self.random.randrange(-2, 3) or 1)

    def replace(self):
        self.save(self.some_step())

    def touch(self):
        os.utime(self.project / f"run/step-{self.some_step()}.safetensors")

    def delete(self):
        if len(self.values) > 3:
            del self.values[step := self.some_step()]
            (self.project / f"run/step-{step}.safetensors").unlink()

    def edit_manifest(self):
        choices = {"last": [1, 2, 3], "decay": [0.5, 0.9], "dtype": ["float16", "bfloat16"]}
        key = self.random.choice(list(choices))
        self.keys[key] = self.random.choice(choices[key])
        averages = {
            "mean": {"from": "run", "last": self.keys["last"]},
            "ema": {"from": "run", "method": "ema", "decay": self.keys["decay"]},
        }
        exports = {
            "small": {"from": "mean", "format": "torch", "dtype": self.keys["dtype"]},
            "web": {"from": "ema", "format": "tfjs", "shard_size": 10},
        }
        text = json.dumps({"sources": {"run": "run"}, "averages": averages, "exports": exports})
        self.project.manifest(f"# {self.random.random()}\n{text}")

    def some_output(self):
        outputs = [name for name in sorted(files(self.project / "build")) if ".bak" not in name]
        if outputs:
            self.recorded.pop((name := self.random.choice(outputs)).split("/")[0].split(".")[0], None)
            yield self.project / "build" / name

    def delete_output(self):
        for path in self.some_output():
            path.unlink()

    def edit_output(self):
        for path in self.some_output():
            path.write_bytes(path.read_bytes() + b"!")

    def forget(self):
        shutil.rmtree(self.project / ".ckptbuild", ignore_errors=True)

    def due(self, clean):
        """The targets that must be built, given the files of a clean build."""
        values = [self.values[step] for step in sorted(self.values)]
        before, self.recorded = (
            self.recorded,
            {
                "mean": values[-self.keys["last"] :],
                "ema": (values, self.keys["decay"]),
                "small": (clean["mean.safetensors"], self.keys["dtype"]),
                "web": clean["ema.safetensors"],
            },
        )
        return {name for name, basis in self.recorded.items() if before.get(name) != basis}


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_edits_ends_as_a_clean_build_with_no_needless_work(project, tmp_path, seed, monkeypatch):
    if seed % 2:  # as if each edit were long ago, so that the memo is trusted
        monkeypatch.setattr(memo, "SETTLING_NS", 0)
    model = Model(project, seed)
    edits = [model.add, model.replace, model.touch, model.delete, model.edit_manifest]
    edits += [model.delete_output, model.edit_output, model.forget]
    for turn in range(20):
        clean = Project(tmp_path / str(turn))
        shutil.copytree(project / "run", clean / "run")
        shutil.copy(project / "ckptbuild.yaml", clean.root)
        clean.build()
        expected = files(clean / "build")
        assert {name for name, state in project.states().items() if state == "built"} == model.due(expected)
        assert {name: data for name, data in files(project / "build").items() if ".bak" not in name} == expected
        assert (project / "ckptbuild.lock").read_text() == (clean / "ckptbuild.lock").read_text()
        for edit in model.random.choices(edits, k=model.random.randrange(1, 4)):
            edit()


def test_a_path_in_place_of_a_source_is_one_reason(built):
    built.manifest(MANIFEST.replace("from: run, last", "from: ./run, last"))
    assert built.targets("status")["last2"]["reasons"] == ["""'from' changed from "run" to "./run\""""]
