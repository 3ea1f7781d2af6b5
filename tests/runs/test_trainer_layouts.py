"""Runs laid out as trainers that are not installed here lay them out."""

import argparse
import os
import shutil

import tiny
import torch
from torch import nn


def layer(value):
    module = nn.Linear(2, 2, bias=False)
    nn.init.constant_(module.weight, value)
    return module


def state(value):
    return layer(value).state_dict()


def adam():
    return {"state": {0: {"step": torch.tensor(1.0), "exp_avg": torch.ones(2, 2)}}, "param_groups": [{"params": [0]}]}


def build(project, keys):
    project.manifest(f"sources: {{run: run}}\naverages: {{a: {{from: run, {keys}}}}}")
    target = project.build()["a"]
    return target, torch.load(project / target["output"], weights_only=False)


def test_fairseq(project):
    saves = [("checkpoint1", 100, 3.0), ("checkpoint_2_150", 150, 1.0), ("checkpoint2", 200, 2.0)]
    for name, updates, loss in saves:
        saved = {
            "args": argparse.Namespace(arch="transformer"),
            "model": state(updates) | {"embed_positions._float_tensor": torch.tensor([float("nan") if loss else 0])},
            "optimizer_history": [{"num_updates": 1}, {"num_updates": updates}],
            "extra_state": {"val_loss": loss, "best": 1.0, "train_iterator": {"epoch": 2}},
            "last_optimizer_state": adam(),
        }
        torch.save(saved, project.path(f"run/{name}.pt"))
    shutil.copy(project / "run/checkpoint2.pt", project / "run/checkpoint_last.pt")
    shutil.copy(project / "run/checkpoint_2_150.pt", project / "run/checkpoint_best.pt")
    assert tiny.steps(build(project, "method: linear")[0]) == [100, 150, 200]
    target, result = build(project, "best: {count: 2, metric: val_loss, mode: min}")
    assert tiny.names(target) == ["checkpoint_2_150.pt", "checkpoint2.pt"]
    assert result["model"]["weight"].eq(175).all()


def test_timm(project):
    for epoch, accuracy in ((8, 70.0), (9, 75.0), (10, 72.0)):
        saved = {"epoch": epoch, "state_dict": state(epoch), "state_dict_ema": state(-epoch), "optimizer": adam()}
        torch.save(saved | {"metric": accuracy}, project.path(f"run/checkpoint-{epoch}.pth.tar"))
    os.link(project / "run/checkpoint-10.pth.tar", project / "run/last.pth.tar")
    os.link(project / "run/checkpoint-9.pth.tar", project / "run/model_best.pth.tar")
    target, result = build(project, "best: {count: 2, metric: metric, mode: max}")
    assert tiny.steps(target) == [9, 10]
    assert [result[key]["weight"][0, 0].item() for key in ("state_dict", "state_dict_ema")] == [9.5, -9.5]


def test_ultralytics(project):
    for epoch, score in ((0, 0.1), (10, 0.5), (20, 0.4)):
        saved = {"epoch": epoch, "model": None, "ema": layer(epoch).half(), "updates": 7 * epoch, "optimizer": adam()}
        saved["train_metrics"] = {"metrics/mAP50(B)": score, "fitness": score}
        torch.save(saved, project.path(f"run/weights/epoch{epoch}.pt"))
    shutil.copy(project / "run/weights/epoch20.pt", project / "run/weights/last.pt")
    target, result = build(project, "best: {count: 2, metric: metrics/mAP50(B), mode: max}")
    assert tiny.names(target) == ["epoch10.pt", "epoch20.pt"]
    assert torch.equal(result["ema"].weight, torch.full((2, 2), 15.0).half())


def test_opennmt(project):
    for step in (500, 1000):
        saved = {
            "model": state(step),
            "generator": state(-step),
            "vocab": {"src": ["a"]},
            "optim": {"optimizer": adam()},
        }
        torch.save(saved, project.path(f"run/en-de_step_{step}.pt"))
    target, result = build(project, "last: 2, optimizer: drop")
    assert tiny.steps(target) == [500, 1000]
    assert [result[key]["weight"][0, 0].item() for key in ("model", "generator")] == [750, -750]


def test_espnet(project):
    for epoch in (9, 10, 11):
        torch.save(state(epoch), project.path(f"run/{epoch}epoch.pth"))
    torch.save({"model": state(11), "optimizers": [adam()]}, project / "run/checkpoint.pth")
    (project / "run/latest.pth").symlink_to("11epoch.pth")
    (project / "run/valid.acc.best.pth").symlink_to("10epoch.pth")
    assert tiny.steps(build(project, "last: 3")[0]) == [9, 10, 11]
    assert tiny.steps(build(project, "")[0]) == [9, 10, 11]
