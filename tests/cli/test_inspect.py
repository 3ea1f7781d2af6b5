"""`inspect`, `diff`, `init` and the Python interface, on files that PyTorch and NumPy wrote."""

import doctest
import math
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import ckptbuild

ROOT = Path(__file__).parents[2]


def save(path, seed=0, **extra):
    """A checkpoint as a plain training loop writes it. Returns the model's state."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.randn(8, 3)).pow(3).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
    torch.save(state | extra, path)
    return model.state_dict()


def save_run(project, folder, losses=(0.5, 0.25, 0.75, 0.125, 0.875, 0.375)):
    for step, loss in enumerate(losses, 1):
        save(project.path(f"{folder}/step-{step}.pt"), step, val_loss=loss)


def steps_of(target):
    return [one["step"] for one in target["inputs"]]


def differences(project, first, second, *options):
    for name, state in (("a.pt", first), ("b.pt", second)):
        torch.save(state, project / name)
    result = project.run("diff", "a.pt", "b.pt", *options, "--json").json
    return result, {tensor["name"]: tensor for tensor in result["tensors"]}


def test_inspect_gives_a_checkpoints_facts_and_tensors(project):
    save(project / "model.pt", global_step=120, epoch=3, val_loss=0.25)
    found = project.run("inspect", "model.pt", "--json").json
    assert (found["format"], found["step"], found["epoch"], found["metrics"]["val_loss"]) == ("torch", 120, 3, 0.25)
    tensors = {tensor.pop("name"): tensor for tensor in found["tensors"]}
    assert tensors["model.0.weight"] == {"role": "weight", "dtype": "float32", "shape": [4, 3], "size": 48}
    assert (tensors["optimizer.state.0.momentum_buffer"]["role"], tensors["rng"]["role"]) == ("optimizer", "other")
    lines = [" ".join(line.split()) for line in project.run("inspect", "model.pt").out.splitlines()]
    assert {"step 120", "weight 7 tensors, 33 values, 136 B", "model.0.weight weight float32 [4, 3] 48 B"} <= set(lines)


@pytest.mark.parametrize(("name", "step"), [("resnet50.pt", None), ("step-7.pt", 7), ("0040.pt", 40)])
def test_a_lone_files_number_is_a_step_only_if_it_says_so(project, name, step):
    save(project / name)
    assert project.run("inspect", name, "--json").json["step"] == step


def test_a_weight_of_one_number_is_no_metric(project):
    save_file({"temperature": torch.tensor(2.0), "val_loss": torch.tensor(0.5)}, project / "a.safetensors")
    assert project.run("inspect", "a.safetensors", "--json").json["metrics"] == {"val_loss": 0.5}


def test_inspect_lists_a_run_with_what_cannot_be_used(project):
    save_run(project, "run", [0.5, 0.25, 0.75, 0.125])
    shutil.copy(project / "run/step-2.pt", project / "run/best.pt")
    for step in (1, 4):
        os.truncate(project / f"run/step-{step}.pt", 1000)
    found = project.run("inspect", "run", "--json").json["checkpoints"]
    assert {one["path"]: (one["state"], one["metrics"].get("val_loss")) for one in found} == {
        "run/step-1.pt": ("damaged", None),
        "run/step-2.pt": ("ready", 0.25),
        "run/step-3.pt": ("ready", 0.75),
        "run/step-4.pt": ("unfinished", None),
        "run/best.pt": ("repeat", 0.25),
    }
    assert "2 checkpoints (torch), 1 damaged" in project.run("inspect", "run").out


@pytest.mark.parametrize("command", [["inspect", "run"], ["init", "run"], ["diff", "run", "run"]])
def test_a_run_with_nothing_sound_is_an_error_that_names_the_file(project, command):
    save_run(project, "run", [0.5])
    os.truncate(project / "run/step-1.pt", 1000)
    assert project.run(*command, code=1).err.startswith("run/step-1.pt: truncated")
    assert os.listdir(project.root) == ["run"]


def test_looking_writes_nothing_and_passes_over_outputs(project):
    save_run(project, "run")
    project.run("inspect", "run")
    project.run("diff", "run/step-1.pt", "run")
    assert os.listdir(project.root) == ["run"]
    project.run("average", "run", "-o", "run/step-99.pt")
    assert [one["step"] for one in project.run("inspect", "run", "--json").json["checkpoints"]] == [1, 2, 3, 4, 5, 6]
    assert project.run("inspect", "run/step-99.pt", "--json").json["kind"] == "checkpoint"


def test_a_tensors_name_cannot_steer_the_terminal(project):
    save_file({"\x1b[2Jw": torch.ones(2)}, project / "a.safetensors")
    for command in (["inspect", "a.safetensors"], ["diff", "a.safetensors", "a.safetensors", "-v"]):
        assert r"\x1b[2Jw" in project.run(*command).out


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_diff_measures_as_pytorch_does(project, dtype):
    torch.manual_seed(0)
    first, second = ({"big": torch.randn(700, 900, dtype=dtype).T, "small": torch.randn(3, dtype=dtype)} for _ in "ab")
    result, tensors = differences(project, first, second)
    wide = torch.promote_types(dtype, torch.float64)
    for name, tensor in tensors.items():
        gap = (first[name].to(wide) - second[name].to(wide)).abs()
        expected = [gap.norm(), gap.norm() / second[name].to(wide).norm(), gap.max(), gap.count_nonzero()]
        measured = [tensor[field] for field in ("l2", "relative", "largest", "differing")]
        assert measured == pytest.approx([figure.item() for figure in expected], rel=1e-10)
    assert result["l2"] == pytest.approx(math.hypot(tensors["big"]["l2"], tensors["small"]["l2"]))


def test_diff_tells_each_kind_of_difference(project):
    ones = torch.ones
    first = {"same": ones(2), "cast": ones(2), "moved": ones(2), "grown": ones(2), "old": ones(1), "none": ones(0)}
    second = {"same": ones(2), "cast": ones(2).half(), "moved": -ones(2), "grown": ones(3), "new": ones(1)}
    result, tensors = differences(project, first, second | {"none": ones(0)})
    assert {name: tensor["state"] for name, tensor in tensors.items()} == {
        **{"same": "equal", "cast": "equal", "none": "equal", "moved": "different"},
        **{"grown": "reshaped", "old": "only_first", "new": "only_second"},
    }
    assert not result["identical"]
    text = project.run("diff", "a.pt", "b.pt").out
    assert "float32 -> float16" in text and "[2] -> [3]" in text and "same" not in text


def test_diff_is_right_at_the_ends_of_each_type(project):
    special = torch.tensor([math.nan, -math.inf, 1.0])
    tiny, huge = (torch.tensor([3 * size, 4 * size], dtype=torch.float64) for size in (1e-200, 1e200))
    first = {"mask": special, "nan": special, "count": torch.tensor([2**62]), "tiny": tiny, "huge": huge}
    second = first | {"nan": torch.ones(3), "count": torch.tensor([2**62 + 1]), "tiny": 2 * tiny, "huge": 2 * huge}
    _, tensors = differences(project, first, second)
    assert {name: (tensor["differing"], tensor["l2"]) for name, tensor in tensors.items()} == {
        **{"mask": (0, 0), "nan": (2, None), "count": (1, 1)},
        **{"tiny": (2, pytest.approx(5e-200, abs=0, rel=1e-12)), "huge": (2, pytest.approx(5e200))},
    }


def test_diff_matches_names_as_an_average_does(project):
    state = save(project / "wrapped.pt")
    save_file({f"module.{name}": tensor for name, tensor in state.items()}, project / "flat.safetensors")
    result = project.run("diff", "wrapped.pt", "flat.safetensors", "--json").json
    assert result["identical"] and len(result["tensors"]) == len(state)


def test_diff_takes_a_key_among_several_state_dicts(project):
    ema, model = {"fc.weight": torch.ones(2)}, {"fc.weight": torch.zeros(2)}
    assert "--key" in differences(project, {"model": model, "ema": ema}, ema)[0]["notices"][0]
    assert differences(project, {"model": model, "ema": ema}, ema, "--key", "ema")[0]["identical"]


def test_init_writes_a_manifest_that_builds(project):
    save_run(project, "runs/a")
    project.run("init")
    targets = project.build()
    assert (steps_of(targets["last5"]), steps_of(targets["best3"])) == ([2, 3, 4, 5, 6], [2, 4, 6])
    average = torch.load(project / "build/last5.pt")["model"]
    torch.testing.assert_close(load_file(project / "build/weights.safetensors"), dict(average), rtol=0, atol=0)


def test_init_suits_a_run_that_has_just_begun(project):
    save_run(project, "run", [0.5])
    project.run("init", "run")
    assert steps_of(project.build()["last5"]) == [1]
    save_run(project, "run")
    assert steps_of(project.build()["last5"]) == [2, 3, 4, 5, 6]


def test_init_finds_a_metrics_file_and_which_way_is_better(project):
    for epoch in range(1, 5):
        save(project.path(f"run/epoch_{epoch}.pt"), epoch)
    project.write("run/log.csv", "epoch,train_loss,val_acc\n1,4,0.9\n2,3,0.1\n3,2,0.8\n4,1,0.7\n")
    project.run("init", "run")
    assert steps_of(project.build()["best3"]) == [1, 3, 4]


def test_init_chooses_among_state_dicts_for_the_export(project):
    save(project.path("run/step-1.pt"), critic={"fc.weight": torch.ones(2)})
    project.run("init", "run")
    project.build()
    assert "0.weight" in load_file(project / "build/weights.safetensors")
    assert "model, critic" in (project / "ckptbuild.yaml").read_text()


@pytest.mark.parametrize("name", [".", "1e-3", "null", "a: b #c", "${x}", "[lr]*", "~", "größe", "a\nb", "it's, {x}"])
def test_init_spells_any_folders_name(project, name):
    save_run(project, name, [0.5, 0.25])
    project.run("init", f"./{name}")
    assert steps_of(project.build()["last5"]) == [1, 2]
    assert set(project.states().values()) == {"fresh"}


def test_init_writes_paths_relative_to_the_manifest(project):
    save_run(project, "run", [0.5, 0.25])
    project.path("configs/mine.yaml")
    assert "ckptbuild -f configs/mine.yaml" in project.run("init", "run", "-f", "configs/mine.yaml").out
    assert steps_of(project.build("-f", "configs/mine.yaml")["last5"]) == [1, 2]


def test_init_neither_guesses_a_run_nor_replaces_a_manifest(project):
    assert "no checkpoint" in project.run("init", code=2).err
    for name in "ab":
        save_run(project, name, [0.5])
    assert "checkpoints in a, b" in project.run("init", code=2).err
    project.manifest("# mine")
    assert "exists already" in project.run("init", "a", code=2).err
    assert (project / "ckptbuild.yaml").read_text() == "# mine"


def test_init_warns_of_checkpoints_that_do_not_match(project):
    for step in (1, 2):
        torch.save({"fc.weight": torch.ones(step)}, project.path(f"run/step-{step}.pt"))
    assert "a build may fail: run/step-1.pt: 'fc.weight' is [1]" in project.run("init", "run").err
    assert yaml.safe_load((project / "ckptbuild.yaml").read_text())["sources"] == {"run": "run"}


def test_open_checkpoint_reads_what_pytorch_wrote(tmp_path):
    torch.manual_seed(0)
    base = torch.randn(600, 700)
    kinds = (torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.int8, torch.int64, torch.bool)
    state = {str(kind): (9 * base[0]).to(kind) for kind in kinds}
    state |= {"whole": base, "view": base.T[5:, ::3], "scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}
    torch.save({"model": state, "step": 4}, tmp_path / "a.pt")
    opened = ckptbuild.open_checkpoint(tmp_path / "a.pt", key="model")
    assert (list(opened), opened.step, opened.tensors["torch.bfloat16"].dtype) == (list(state), 4, "bfloat16")
    for name, tensor in state.items():
        expected = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        np.testing.assert_array_equal(opened[name], expected.numpy(), strict=True)
    assert "model.view" in ckptbuild.open_checkpoint(tmp_path / "a.pt") and opened.get("model.view") is None


def test_open_checkpoint_takes_the_newest_finished_one_of_a_run(project):
    save_run(project, "run")
    os.truncate(project / "run/step-6.pt", 1000)
    opened = ckptbuild.open_checkpoint(project / "run")
    assert (opened.step, opened.metrics["val_loss"]) == (5, 0.875)
    with pytest.raises(ckptbuild.Error, match="did you mean 'model'"):
        ckptbuild.open_checkpoint(project / "run", key="modle")


def test_open_checkpoint_never_returns_damaged_or_newer_values(tmp_path):
    path, weight = tmp_path / "a.pt", torch.arange(100.0)
    torch.save({"w": weight}, path)
    opened = ckptbuild.open_checkpoint(path)
    torch.save({"w": torch.zeros(200)}, path)
    with pytest.raises(ckptbuild.Error, match="changed"):
        opened["w"]
    torch.save({"w": weight[:10]}, path)
    path.write_bytes(path.read_bytes().replace(weight[90:].numpy().tobytes(), bytes(40)))
    with pytest.raises(ckptbuild.Error, match="checksum"):
        ckptbuild.open_checkpoint(path)["w"]


def test_the_average_of_a_python_2_file_loads_with_weights_only(project):
    torch.save({"weight": torch.ones(2)}, project / "new.pt")
    with zipfile.ZipFile(project / "new.pt") as new, zipfile.ZipFile(project / "old.pt", "w") as old:
        assert b"X\x06\0\0\0weight" in new.read("new/data.pkl")
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"X\x06\0\0\0weight", b"U\x06weight"))
    project.run("average", "old.pt", "-o", "out.pt")
    assert torch.load(project / "out.pt", weights_only=True)["weight"].tolist() == [1, 1]


def test_the_examples_of_the_python_page_run(project, monkeypatch):
    shutil.copy(ROOT / "ckptbuild.yaml", project.root)
    for name in (f"examples/run/step-{step}.safetensors" for step in range(2000, 12001, 2000)):
        shutil.copy(ROOT / name, project.path(name))
    monkeypatch.chdir(project.root)
    result = doctest.testfile(str(ROOT / "docs/python.md"), module_relative=False, verbose=False, encoding="utf-8")
    assert result.attempted > 10 and not result.failed
