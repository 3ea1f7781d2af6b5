"""PyTorch files, judged by torch.load."""

import argparse
import subprocess
import sys

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file
from torch import nn


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def trained(seed):
    model = network(seed)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(seed + 1):
        model(torch.randn(16, 4)).square().mean().backward()
        optimizer.step()
    return model, optimizer


def prepare(project, objects, keys="", **saving):
    for step, one in enumerate(objects):
        torch.save(one, project.path(f"run/step-{step}.pt"), **saving)
    project.manifest(f"sources: {{run: run}}\naverages: {{a: {{from: run, {keys}}}}}")


def average(project, objects, keys="", *, weights_only=True, **saving):
    prepare(project, objects, keys, **saving)
    project.build()
    return torch.load(project / "build/a.pt", weights_only=weights_only)


def export(project, saved, keys="", *, fails=False):
    torch.save(saved, project / "in.pt")
    project.manifest(f"sources: {{run: in.pt}}\nexports: {{e: {{from: run, format: torch, {keys}}}}}")
    if fails:
        return project.failure()
    project.build()
    return torch.load(project / "build/e.pt", weights_only=True)


def mean(tensors):
    return (sum(tensor.double() for tensor in tensors) / len(tensors)).to(tensors[-1].dtype)


def assert_mean(result, states):
    assert list(result) == list(states[-1])
    for name, tensor in result.items():
        expected = mean([state[name] for state in states]) if tensor.is_floating_point() else states[-1][name]
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "saving", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}], ids=["zip", "old", "protocol 4"]
)
def test_a_training_checkpoint_is_a_drop_in(project, saving):
    saved = [
        {"epoch": seed, "model": m.state_dict(), "opt": o.state_dict(), "args": argparse.Namespace(lr=0.1, tag="é")}
        | {"rng": torch.get_rng_state(), "loss": torch.tensor(seed / 2)}
        for seed, (m, o) in enumerate(map(trained, range(3)))
    ]
    result = average(project, saved, weights_only=False, **saving)
    model, optimizer = trained(0)
    model.load_state_dict(result["model"], strict=True)
    optimizer.load_state_dict(result["opt"])
    assert_mean(result["model"], [one["model"] for one in saved])
    assert result["model"]._metadata == saved[-1]["model"]._metadata
    assert (result["epoch"], result["args"], result["loss"].item()) == (2, saved[-1]["args"], 1.0)
    assert torch.equal(result["rng"], saved[-1]["rng"])
    torch.testing.assert_close(result["opt"]["state"], saved[-1]["opt"]["state"], rtol=0, atol=0)


def test_the_optimizer_can_be_dropped_or_averaged(project):
    saved = [{"net": m.state_dict(), "solver": o.state_dict()} for m, o in map(trained, range(2))]
    assert list(average(project, saved, "optimizer: drop")) == ["net"]
    slots = average(project, saved, "optimizer: average")["solver"]["state"][0]
    assert torch.equal(slots["exp_avg"], mean([one["solver"]["state"][0]["exp_avg"] for one in saved]))
    assert slots["step"].item() == 2


def test_a_weight_may_be_called_optimizer(project):
    states = [{"optimizer.weight": torch.full((2,), value)} for value in (1.0, 3.0)]
    assert_mean(average(project, states, "optimizer: drop"), states)


def test_the_output_can_be_memory_mapped(project):
    states = [network(seed).state_dict() for seed in range(2)]
    average(project, states)
    assert_mean(torch.load(project / "build/a.pt", mmap=True), states)


def test_tied_weights_stay_tied(project):
    tensors = [torch.full((3, 2), value) for value in (1.0, 3.0)]
    result = average(project, [{"embed": t, "head": t.detach(), "flipped": t.t()} for t in tensors])
    assert all(tensor.eq(2).all() for tensor in result.values())
    assert len({tensor.data_ptr() for tensor in result.values()}) == 1


def test_views_are_averaged_by_their_values(project):
    def state(seed):
        torch.manual_seed(seed)
        flat = torch.randn(700_000)
        views = {"slice": flat[5:300_005], "strided": flat[1::7], "turned": flat[:24].view(2, 3, 4).permute(2, 0, 1)}
        return views | {"expanded": flat[:3].expand(4, 3), "empty": flat[:0], "scalar": flat[9]}

    states = [state(1), {name: view.contiguous().clone() for name, view in state(2).items()}, state(3)]
    assert_mean(average(project, states), states)


def test_complex_weights_are_averaged(project):
    states = [{"w": torch.tensor([value])} for value in (1 + 2j, 3 - 4j)]
    assert average(project, states)["w"].item() == 2 - 1j


def test_wrapped_and_flat_files_and_wrapper_prefixes_match(project):
    states = [network(seed).state_dict() for seed in range(3)]
    parallel = {f"module._orig_mod.{name}": tensor for name, tensor in states[0].items()}
    assert_mean(average(project, [parallel, states[1], {"state_dict": states[2]}])["state_dict"], states)


def test_each_state_dict_is_averaged_unless_key_names_one(project):
    saved = [{"g": network(seed).state_dict(), "d": {"net": network(seed + 5).state_dict()}} for seed in range(2)]
    assert_mean(average(project, saved)["d"]["net"], [one["d"]["net"] for one in saved])
    result = average(project, saved, "key: g")
    assert_mean(result["g"], [one["g"] for one in saved])
    assert_mean(result["d"]["net"], [saved[-1]["d"]["net"]])
    prepare(project, saved, "key: d.nett")
    assert "did you mean 'd.net'?" in project.failure()


def test_copy_takes_the_newest(project):
    states = [trained(seed)[0].state_dict() for seed in range(2)]
    result = average(project, states, "copy: [running_]")
    assert torch.equal(result["1.running_mean"], states[-1]["1.running_mean"])
    assert torch.equal(result["0.weight"], mean([state["0.weight"] for state in states]))


def test_foreign_objects_are_carried_without_importing_any_framework(project):
    extras = {"cfg": OmegaConf.create({"lr": 0.1, "sizes": [1, 2]}), "array": np.arange(6.0), "set": {1, 2}}
    states = [network(seed).state_dict() for seed in range(2)]
    prepare(project, [{"model": state, **extras} for state in states])
    script = "import ckptbuild, sys; ckptbuild.build(); print(*{'torch', 'omegaconf', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=project.root, text=True) == "\n"
    result = torch.load(project / "build/a.pt", weights_only=False)
    assert (result["cfg"], result["array"].tolist(), result["set"]) == (extras["cfg"], [0, 1, 2, 3, 4, 5], {1, 2})
    assert_mean(result["model"], states)


class Custom(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.body = network(seed)
        self.register_buffer("kept", torch.randn(2))
        self.register_buffer("transient", torch.randn(2), persistent=False)


def test_a_pickled_module_needs_no_class(project):
    modules = [Custom(seed) for seed in range(2)]
    prepare(project, [{"model": module} for module in modules])
    project.write(
        "ckptbuild.yaml", (project / "ckptbuild.yaml").read_text() + "\nexports: {e: {from: a, format: torch}}"
    )
    assert project.spawn().wait() == 0  # a process that cannot import this file
    states = [module.state_dict() for module in modules]
    assert_mean(torch.load(project / "build/a.pt", weights_only=False)["model"].state_dict(), states)
    assert_mean(torch.load(project / "build/e.pt"), states)


@pytest.mark.parametrize(
    ("older", "message"),
    [
        ({"a": torch.ones(3), "b": torch.ones(2)}, "run/step-0.pt: 'a' is [3], but [2] in run/step-1.pt"),
        ({"a": torch.ones(2)}, "run/step-0.pt: it has no 'b', which is in run/step-1.pt"),
        ({"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}, "run/step-1.pt: it has no 'c'"),
        ({"a": torch.ones(2), "b": torch.ones(2, dtype=torch.int32)}, "run/step-0.pt: 'b' is int32"),
    ],
)
def test_inputs_that_do_not_match_leave_the_previous_output(project, older, message):
    average(project, [{"a": torch.ones(2), "b": torch.ones(2)}] * 2)
    before = (project / "build/a.pt").read_bytes()
    torch.save(older, project / "run/step-0.pt")
    assert message in project.failure()
    assert (project / "build/a.pt").read_bytes() == before
    assert [path.name for path in (project / "build").iterdir()] == ["a.pt"]


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_lfs_pointers_are_refused_by_name(project):
    torch.jit._script.script(network(0)).save(str(project / "script.pt"))  # PyTorch has removed the public name
    project.write("lfs.pt", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n")
    assert "TorchScript" in project.run("export", "script.pt", "-o", "x.pt", code=1).err
    assert "git lfs pull" in project.run("export", "lfs.pt", "-o", "x.pt", code=1).err


def test_another_suffix_converts_the_average(project):
    states = [network(seed).state_dict() for seed in range(2)]
    prepare(project, [{"model": state, "epoch": 1} for state in states], "output: out.safetensors")
    project.build()
    result = load_file(project / "out.safetensors")
    assert_mean({name: result[name] for name in states[0]}, states)


def test_inputs_may_be_in_different_formats(project):
    states = [network(seed).state_dict() for seed in range(2)]
    save_file(states[0], project / "first.bin")
    torch.save(states[1], project / "second.safetensors")
    project.run("average", "first.bin", "second.safetensors", "-o", "out.pt")
    assert_mean(torch.load(project / "out.pt"), states)


def test_an_export_is_the_weights_alone_and_unwrapped(project):
    model, optimizer = trained(1)
    saved = {"model": nn.DataParallel(model).state_dict(), "optimizer": optimizer.state_dict(), "args": range(3)}
    assert_mean(export(project, saved), [model.state_dict()])
    assert list(export(project, saved, "unwrap: false")) == list(saved["model"])


def test_an_export_filters_renames_and_casts(project):
    state = network(0).state_dict()
    result = export(
        project, state, r"include: ['^[01]\.'], exclude: [bias, running], rename: {'^0': in}, dtype: float16"
    )
    assert {name: tensor.dtype for name, tensor in result.items()} == {
        "in.weight": torch.float16,
        "1.weight": torch.float16,
        "1.num_batches_tracked": torch.int64,
    }
    assert torch.equal(result["in.weight"], state["0.weight"].half())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "several state dicts, 'ema', 'model'; choose with 'key'"),
        ("key: ema, include: [nothing]", "leave none of its weights"),
        (r"key: ema, rename: {'^\d': x}", "would both be called 'x.weight'"),
    ],
)
def test_an_export_that_cannot_be_right_is_refused(project, keys, message):
    assert message in export(
        project, {"ema": network(0).state_dict(), "model": network(1).state_dict()}, keys, fails=True
    )


def test_every_dtype_passes_through_both_formats(project):
    types = [torch.float64, torch.bfloat16, torch.int8, torch.uint8, torch.int16, torch.bool, torch.complex64]
    state = {str(dtype): torch.arange(5).to(dtype) for dtype in (*types, torch.uint16, torch.float8_e5m2)}
    torch.save(state, project / "in.pt")
    project.run("export", "in.pt", "-o", "mid.safetensors")
    project.run("export", "mid.safetensors", "-o", "out.pt")
    for result in (load_file(project / "mid.safetensors"), torch.load(project / "out.pt")):
        assert {n: (t.dtype, t.tolist()) for n, t in result.items()} == {
            n: (t.dtype, t.tolist()) for n, t in state.items()
        }


def test_the_parts_of_a_sparse_weight_are_never_averaged_alone(project):
    def pruned(column):
        model = nn.Linear(3, 3)
        model.register_buffer("mask", torch.eye(3).roll(column, 1).to_sparse())
        return model.state_dict()

    result = average(project, [pruned(1), pruned(1)])
    assert torch.equal(result["mask"].to_dense(), pruned(1)["mask"].to_dense())
    prepare(project, [pruned(1), pruned(2)])
    assert "is quantised or sparse" in project.failure()
    assert "which has no flat form" in export(project, pruned(1), fails=True)


def test_an_averaged_models_export_loads_into_the_plain_model(project):
    wrapped = torch.optim.swa_utils.AveragedModel(network(0))
    network(1).load_state_dict(export(project, wrapped.state_dict()), strict=True)
