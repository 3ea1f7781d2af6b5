"""What makes a no-op quick, with many targets or many files, hides no change."""

import pytest
import tiny

from ckptbuild.storage import memo

SWEEP = """
sources: {run: run}
averages:
  a: {from: run, last: '${n}', method: ema, decay: '${decay}', matrix: {n: [1, 2], decay: [1, 0.5]}}
commands:
  c: {run: 'bash copy.sh ${n} > ${output}', needs: data.txt, matrix: {n: [1, 2]}}
"""


@pytest.fixture(autouse=True)
def settled(monkeypatch):
    monkeypatch.setattr(memo, "SETTLING_NS", -(10**9))


def built(project):
    return {name for name, state in project.states().items() if state == "built"}


def test_targets_that_share_their_inputs_each_see_a_change(project):
    tiny.save_run(project, [1, 2, 3])
    project.write("data.txt", "old")
    project.write("copy.sh", "cat data.txt")
    project.manifest(SWEEP)
    project.build()
    assert not built(project)
    tiny.save(project, "run/step-2.safetensors", 5, note="again")
    assert built(project) == {"a@2,1", "a@2,0.5"}
    assert tiny.value(project, "build/a@2,1.safetensors") == 4
    for name, text in (("data.txt", "newer"), ("copy.sh", "cat data.txt data.txt")):
        project.write(name, text)
        assert built(project) == {"c@1", "c@2"}
    assert (project / "build/c@2").read_text() == "newernewer"


def test_each_target_has_the_notices_of_a_shared_selection(project):
    tiny.save_run(project, [1, 2, 3])
    tiny.save(project, "run/other.safetensors", 9)
    project.manifest(SWEEP.partition("commands")[0])
    for _ in range(3):
        assert all("other.safetensors" in str(target["notices"]) for target in project.build().values())


def test_a_target_after_fresh_ones_sees_what_a_command_has_just_saved(project):
    tiny.save_run(project, [1])
    tiny.save(project, "next", 2)
    manifest = """
        sources: {run: run}
        averages: {before: {from: run, last: 1}, after: {from: run, last: 1, needs: train}}
        commands: {train: {run: 'COMMAND; touch ${output}'}}
    """
    project.manifest(manifest.replace("COMMAND", "true"))
    project.build()
    project.build()
    project.manifest(manifest.replace("COMMAND", "cp next run/step-2.safetensors"))
    project.build()
    assert tiny.value(project, "build/after.safetensors") == 2


@pytest.fixture
def crowded(project):
    tiny.save_run(project, [1, 2])
    for number in range(200):
        project.write(f"run/sample_{number}.png", "")
    project.write("run/step-3.pt", "")
    project.manifest("sources: {run: run}\naverages: {a: {from: run, last: 1}}")
    project.build()
    return project


def test_bystanders_are_not_opened_again_and_take_little_room(crowded, monkeypatch):
    assert (crowded / ".ckptbuild/ckptbuild.memo").stat().st_size < 200 * 100
    opened, open_file = [], memo.Entry.open
    monkeypatch.setattr(memo.Entry, "open", lambda entry: opened.append(entry.name) or open_file(entry))
    crowded.write("run/sample_200.png", "")
    assert not built(crowded)
    assert set(opened) == {"sample_200.png"}


def test_a_bystander_that_is_filled_in_place_becomes_a_checkpoint(crowded):
    tiny.save(crowded, "weights", 3)
    (crowded / "run/step-3.pt").write_bytes((crowded / "weights").read_bytes())
    assert tiny.names(crowded.build()["a"]) == ["step-3.pt"]


def test_a_bystander_becomes_a_damaged_checkpoint_once_it_has_peers(crowded):
    tiny.save(crowded, "run/step-4.pt", 4)
    crowded.manifest("sources: {run: run}\naverages: {a: {from: run, last: 2}}")
    for _ in range(2):
        assert "step-3.pt" in crowded.failure()
