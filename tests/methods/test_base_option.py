"""`base`: an input of the record, and the source of the output's structure."""

import json

import numpy as np
import pytest
import tiny
import torch
from safetensors.numpy import load_file, save_file


@pytest.fixture
def tuned(project):
    for name, value in (("base", 1), ("a", 2), ("b", 4)):
        tiny.save(project, f"{name}/w.safetensors", value, made_by=name)
    project.manifest("averages: {mix: {from: [a/w.safetensors, b/w.safetensors], base: base/w.safetensors}}")
    return project


def test_the_base_is_an_input(tuned):
    assert [row.get("base") for row in tuned.build()["mix"]["inputs"]] == [True, None, None]
    assert tiny.value(tuned, "build/mix.safetensors") == 3
    assert b'"made_by":"base"' in (tuned / "build/mix.safetensors").read_bytes()
    assert tuned.states() == {"mix": "fresh"}
    tiny.save(tuned, "base/w.safetensors", 0)
    assert tuned.build()["mix"]["reasons"] == ["base/w.safetensors changed"]


@pytest.mark.parametrize("fate", ["kept", "gone", "changed"])
def test_an_output_whose_base_is_lost_is_not_cleaned_away(tuned, fate):
    tuned.build()
    if fate == "gone":
        (tuned / "base/w.safetensors").unlink()
    elif fate == "changed":
        tiny.save(tuned, "base/w.safetensors", 7)
    tuned.run("clean", code=None)
    assert (tuned / "build/mix.safetensors").exists() == (fate != "kept")


@pytest.mark.parametrize("changed", [False, True])
def test_a_later_window_replaces_an_output_only_on_the_same_base(project, changed):
    tiny.save(project, "base/w.safetensors", 0)
    tiny.save_run(project, [1, 2])
    project.manifest("averages: {mix: {from: run/, last: 2, base: base/w.safetensors}}")
    project.build()
    tiny.save_run(project, [3])
    (project / "run/step-1.safetensors").unlink()
    tiny.save(project, "base/w.safetensors", 9 * changed)
    project.build()
    assert tiny.value(project, "build/mix.safetensors") == 2.5
    assert len(list((project / "build").iterdir())) == 1 + changed


def test_the_base_gives_the_format(tuned):
    torch.save({"w": torch.zeros(2, 3, dtype=torch.float16), "mask": torch.ones(2)}, tuned / "base/w.pt")
    tuned.manifest("averages: {mix: {from: [a/w.safetensors, b/w.safetensors], base: base/w.pt}}")
    assert "taken from the base: mask" in tuned.build()["mix"]["notices"][0]
    result = torch.load(tuned / "build/mix.pt")
    assert result["w"].dtype == torch.float16 and (result["w"] == 3).all() and (result["mask"] == 1).all()
    tuned.run("clean")
    assert not (tuned / "build/mix.pt").exists()


def test_an_export_takes_the_side_files_of_its_base(tuned):
    save_file({"w": np.zeros((2, 3), "f4")}, tuned.path("model/model.safetensors"))
    tuned.write("model/config.json", '{"model_type": "tiny"}')
    tuned.manifest("exports: {out: {from: a/w.safetensors, base: model/, format: safetensors, output: build/out}}")
    tuned.build()
    assert json.loads((tuned / "build/out/config.json").read_text())["model_type"] == "tiny"
    assert (load_file(tuned / "build/out/model.safetensors")["w"] == 2).all()


def test_a_base_is_one_checkpoint(tuned):
    tiny.save_run(tuned, [1, 2])
    tuned.manifest("averages: {mix: {from: a/w.safetensors, base: run/}}")
    assert "'base' takes one checkpoint" in tuned.failure()
