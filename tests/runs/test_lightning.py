"""Runs of Lightning, named by their folder alone and judged by `load_from_checkpoint`."""

import csv
import os
import shutil
import subprocess
import sys

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from omegaconf import DictConfig, OmegaConf
from safetensors.torch import load_file
from torch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

# For each epoch, of 4 steps. The best are neither the newest nor neighbours.
LOSSES = [0.875, 0.25, 0.75, 0.125, 0.5, 0.625]
ACCURACIES = [0.75, 0.125, 0.875, 0.25, 0.5, 0.375]


class Model(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()
        width = config.model.width
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width))

    def training_step(self, batch):
        return (self.layers(batch) - 1).square().mean()

    def validation_step(self, batch):
        epoch = self.current_epoch
        self.log_dict({"val/loss": LOSSES[epoch], "val_acc": ACCURACIES[epoch]}, batch_size=len(batch))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["classes"] = np.array(["cat", "dog"])
        checkpoint["priors"] = np.array([0.25, self.current_epoch])

    def on_load_checkpoint(self, checkpoint):
        self.classes, self.priors = checkpoint["classes"], checkpoint["priors"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.config.rate)


def fit(folder, epochs=6, resume=None, **saving):
    torch.manual_seed(0)
    batches = DataLoader(torch.randn(16, 3), batch_size=4)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    callbacks, logger = [ModelCheckpoint(**saving)], CSVLogger(folder.parent, folder.name)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, logger=logger, **quiet)
    model = Model(OmegaConf.create({"model": {"width": 4}, "rate": 0.05, "name": "width ${model.width}"}))
    trainer.fit(model, batches, batches, ckpt_path=resume, weights_only=False)
    return trainer


def load(path):
    return Model.load_from_checkpoint(path, weights_only=False)


def average(project, *arguments):
    return project.targets("average", "run", *arguments, "-o", "out.ckpt")["average"]


def steps_of(target):
    return [one["step"] for one in target["inputs"]]


def assert_is_mean(project, target):
    states = [load(project / one["path"]).state_dict() for one in target["inputs"]]
    expected = {
        name: (sum(state[name].double() for state in states) / len(states)).float()
        if last.is_floating_point()
        else last
        for name, last in states[-1].items()
    }
    torch.testing.assert_close(dict(load(project / target["output"]).state_dict()), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning") / "run"
    fit(folder, monitor="val/loss", save_top_k=-1, save_last=True)
    return folder


@pytest.fixture
def run(project, trained):
    """A copy, so the paths that its checkpoints hold are no longer theirs."""
    return shutil.copytree(trained, project / "run")


def test_the_average_loads_with_its_hyperparameters(project, run):
    target = average(project, "--last", 3)
    assert steps_of(target) == [16, 20, 24]
    assert_is_mean(project, target)
    model = load(project / "out.ckpt")
    assert isinstance(model.hparams.config, DictConfig) and model.hparams.config.name == "width 4"
    assert (model.classes.tolist(), model.priors.tolist()) == (["cat", "dog"], [0.25, 5])


def test_training_resumes_from_the_average(project, run):
    average(project, "--steps", "max=16")
    trainer = fit(project / "resumed", resume=project / "out.ckpt")
    assert trainer.global_step == 24
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {24}


def test_an_average_without_its_optimizer_loads(project, run):
    assert_is_mean(project, average(project, "--optimizer", "drop"))
    assert not torch.load(project / "out.ckpt", weights_only=False).get("optimizer_states")


def test_reading_needs_neither_lightning_nor_omegaconf(project, run):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'lightning', 'omegaconf']));"
        "import ckptbuild; ckptbuild.average('run', 'out.ckpt')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=project.root, check=True)
    assert load(project / "out.ckpt").hparams.config.rate == 0.05


@pytest.mark.parametrize("save_last", [True, "link"])
def test_last_ckpt_counts_once(project, save_last):
    fit(project / "run", 3, save_top_k=-1, save_last=save_last)
    assert os.path.islink(project / "run/version_0/checkpoints/last.ckpt") == (save_last == "link")
    target = average(project)
    assert [os.path.basename(one["path"]) for one in target["inputs"]] == [
        f"epoch={epoch}-step={4 * epoch + 4}.ckpt" for epoch in range(3)
    ]
    assert_is_mean(project, target)
    states = [one["state"] for one in project.run("inspect", "run", "--json").json["checkpoints"]]
    assert states == ["ready", "ready", "ready", "repeat"]


def test_last_ckpt_as_a_copy_of_the_best_counts_once(project):
    trainer = fit(project / "run", monitor="val/loss", save_top_k=2)
    shutil.copy(trainer.checkpoint_callback.best_model_path, project / "run/version_0/checkpoints/last.ckpt")
    assert steps_of(average(project)) == [8, 16]


def test_a_last_ckpt_of_its_own_is_the_newest(project):
    fit(project / "run", monitor="val/loss", save_top_k=2).save_checkpoint(
        project / "run/version_0/checkpoints/last.ckpt"
    )
    target = average(project, "--last", 2)
    assert steps_of(target) == [16, 24]
    assert_is_mean(project, target)


def test_best_by_the_stored_scores(project, run):
    target = average(project, "--best", "count=2,metric=val/loss,mode=min")
    assert [(one["step"], one["score"]) for one in target["inputs"]] == [(8, 0.25), (16, 0.125)]
    assert_is_mean(project, target)


def test_best_by_the_csv_whose_steps_are_one_behind(project, run):
    with open(run / "version_0/metrics.csv") as file:
        assert [row["step"] for row in csv.DictReader(file)][:2] == ["3", "7"]
    best = ["--best", "count=2,metric=val_acc,mode=max", "--metrics", "run/version_0/metrics.csv"]
    assert [(one["step"], one["score"]) for one in average(project, *best)["inputs"]] == [(4, 0.75), (12, 0.875)]


def test_the_best_of_those_that_remain_comes_with_a_notice(project):
    fit(project / "run", monitor="val/loss", save_top_k=3)
    target = average(project, "--best", "count=1,metric=val_acc,mode=max", "--metrics", "run/version_0/metrics.csv")
    assert steps_of(target) == [20]
    assert "gone" in target["notices"][0]


@pytest.mark.parametrize("filename", ["{epoch}-{val/loss:.3f}", "{val/loss:.3f}-{step}", "{val/loss:.3f}"])
def test_a_slash_in_the_metrics_name_makes_folders(project, filename):
    fit(project / "run", monitor="val/loss", save_top_k=-1, save_last=True, filename=filename)
    assert any(path.is_dir() for path in (project / "run/version_0/checkpoints").iterdir())
    project.run("init")
    targets = project.build()
    assert steps_of(targets["last5"]) == [8, 12, 16, 20, 24]
    assert [(one["step"], one["score"]) for one in targets["best3"]["inputs"]] == [(8, 0.25), (16, 0.125), (20, 0.5)]
    assert_is_mean(project, targets["best3"])


@pytest.mark.parametrize("named", [["run"], ["run/version_0/checkpoints"], []])
def test_init_finds_the_csv_of_a_run_that_monitors_nothing(project, named):
    fit(project / "run", save_top_k=-1)
    project.run("init", *named)
    targets = project.build()
    assert steps_of(targets["best3"]) == [8, 16, 20]
    model = load(project / targets["last5"]["output"])
    torch.testing.assert_close(load_file(project / "build/weights.safetensors"), dict(model.state_dict()))
