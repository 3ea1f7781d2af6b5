"""What ckptbuild did not write, it does not destroy."""

import os
import shutil

import pytest
from faults import content, copy_of, litter, save

from ckptbuild.engine.ledger import Ledger, Provenance

TARGETS = {
    "file": "averages: {out: {from: run, last: 2, output: build/out}}",
    "folder": "exports: {out: {from: run, format: tfjs, output: build/out}}",
}


@pytest.fixture(params=[(kind, linux) for kind in TARGETS for linux in (True, False)], ids=str)
def run(request, project, monkeypatch):
    """A file or a folder to build at `build/out`, with and without the exchanging rename."""
    kind, linux = request.param
    if not linux:
        monkeypatch.setattr("ckptbuild.storage.system.LINUX", False)
    project.manifest("sources: {run: run}\n" + TARGETS[kind])
    save(project, 1, 2)
    yield project
    assert not litter(project.root)


def edit(project, text):
    project.write("build/out/notes" if (project / "build/out").is_dir() else "build/out", text)
    return content(project / "build/out")


def clean_output(project):
    clone = copy_of(project, project.root.with_name("clone"))
    shutil.rmtree(clone / "build", ignore_errors=True)
    clone.run()
    return content(clone / "build/out")


@pytest.mark.parametrize("stranger", ["build/out", "build/out/deep/notes"])
def test_a_stranger_needs_overwrite(run, stranger):
    expected = clean_output(run)
    run.write(stranger, "mine")
    for flags in ([], ["-B"]):
        assert "ckptbuild did not write it; move it away, or pass --overwrite" in run.failure(*flags)
    run.run("clean")
    assert content(run / stranger) == b"mine"
    run.run("--overwrite")
    assert content(run / "build") == {"out": expected}


@pytest.mark.parametrize("kind", ["file", "empty folder", "nothing"])
def test_a_link_is_a_stranger_and_is_never_followed(run, kind):
    if kind == "file":
        run.write("elsewhere", "mine")
    elif kind == "empty folder":
        (run / "elsewhere").mkdir()
    before = content(run / "elsewhere")
    run.path("build/out").symlink_to("../elsewhere")
    assert "--overwrite" in run.failure()
    run.run("--overwrite")
    assert not (run / "build/out").is_symlink() and content(run / "elsewhere") == before


def test_an_empty_folder_is_no_obstacle(run):
    (run / "build/out").mkdir(parents=True)
    assert run.states() == {"out": "built"}


def test_the_same_bytes_are_adopted(run):
    run.run()
    inode = os.stat(run / "build/out").st_ino
    shutil.rmtree(run / ".ckptbuild")
    (run / "ckptbuild.lock").unlink()
    run.run()
    assert os.stat(run / "build/out").st_ino == inode
    save(run, 3)
    run.run()
    assert content(run / "build") == {"out": clean_output(run)}


@pytest.mark.parametrize("flags", [[], ["-B", "--overwrite"]])
def test_each_edit_is_kept(run, flags):
    run.run()
    expected = content(run / "build")
    for suffix in ("bak", "bak2", "bak3"):
        expected[f"out.{suffix}"] = edit(run, suffix)
        assert run.build(*flags)["out"]["notices"] == [f"build/out was edited by hand; it is kept as out.{suffix}"]
        assert content(run / "build") == expected


def test_an_edit_that_keeps_size_and_time_is_seen(run, monkeypatch):
    monkeypatch.setattr("ckptbuild.storage.memo.SETTLING_NS", -(10**12))
    run.run()
    path = next(path for path in sorted((run / "build").rglob("*")) if path.is_file())
    status = os.stat(path)
    while os.stat(path).st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(b"?" * status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    edited = content(run / "build/out")
    assert run.build()["out"]["reasons"] == ["output was edited"]
    assert content(run / "build/out.bak") == edited


def test_clean_leaves_edits_and_backups(run):
    run.run()
    backup = edit(run, "first")
    run.run()
    edited = edit(run, "second")
    assert run.run("clean", "--json").json == {"removed": [], "kept": ["build/out"], "irreplaceable": []}
    run.run()
    run.run("clean")
    assert content(run / "build") == {"out.bak": backup, "out.bak2": edited}


def test_a_failed_rebuild_leaves_an_edit_where_it_is(run):
    run.run()
    edited = edit(run, "mine")
    shutil.rmtree(run / "run")
    run.failure()
    assert content(run / "build") == {"out": edited}


@pytest.mark.parametrize("other_lock", [True, False])
def test_a_branch_switch_makes_no_stranger(run, other_lock):
    run.run()
    lock, output = content(run / "ckptbuild.lock"), content(run / "build")
    save(run, 3)
    run.run()
    (run / "run/step-3.safetensors").unlink()
    output["out.bak"] = content(run / "build/out")
    (run / "ckptbuild.lock").unlink()
    if other_lock:
        (run / "ckptbuild.lock").write_bytes(lock)
    assert run.build()["out"]["reasons"] == ["output is from another build" if other_lock else "never built"]
    assert content(run / "build") == output and content(run / "ckptbuild.lock") == lock


def test_the_lock_alone_knows_an_output(run):
    run.run()
    shutil.rmtree(run / ".ckptbuild")
    save(run, 3)
    run.run()
    assert os.listdir(run / "build") == ["out"]


def test_a_branch_may_turn_a_file_into_a_folder_and_back(run):
    for kind in ("file", "folder", "file"):
        run.manifest("sources: {run: run}\n" + TARGETS[kind])
        run.run()
        assert content(run / "build") == {"out": clean_output(run)}


def test_a_file_that_appears_during_the_build_is_kept(project):
    project.manifest("commands: {out: {run: 'echo mine > build/out; echo built > ${output}'}}")
    assert "--overwrite" in project.failure()
    assert content(project / "build") == {"out": b"mine\n"}


def test_a_stranger_at_the_path_of_a_running_sum_is_kept(project):
    project.manifest("sources: {run: run}\naverages: {out: {from: run, running: true}}")
    save(project, 1, 2)
    project.write("build/out.safetensors.state", "mine")
    assert "move it away" in project.failure("--overwrite")
    assert content(project / "build") == {"out.safetensors.state": b"mine"}


def test_outputs_and_backups_in_a_run_folder_are_no_inputs(project):
    project.manifest("sources: {run: run}\naverages: {out: {from: run, output: run/step-9.safetensors}}")
    save(project, 1, 2)
    project.run()
    save(project, 9)
    project.run()
    project.manifest("sources: {run: run}\naverages: {out: {from: run}}")
    assert [row["step"] for row in project.build()["out"]["inputs"]] == [1, 2]
    assert (project / "run/step-9.safetensors.bak").exists()


def test_a_long_ledger_is_cut_to_its_newest_digests(tmp_path):
    def made(digest, **upstream):
        record = {"rule": "", "recipe": {}, "output": "", "digest": digest, "size": 0, "summary": "", "inputs": []}
        return Provenance(record, {}, upstream)

    path = tmp_path / "ledger"
    path.write_text("".join(f'\n["out", "{number}"]' for number in range(30_000)) + '\n["out", "torn')
    ledger = Ledger(str(path))
    Ledger(str(path)).add(("other", made("1", input=["out", "7"])))
    for _ in range(5):
        ledger.add(("out", made("again")))
    ledger.compact()
    left = {output: [digest for digest, _ in lines] for output, lines in Ledger(str(path)).lines.items()}
    assert left == {"out": ["7", "29997", "29998", "29999", "again"], "other": ["1"]}
