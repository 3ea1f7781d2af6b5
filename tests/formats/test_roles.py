"""Which tensors of a PyTorch file are weights, and which of those are the model. Judged by PyTorch."""

import lightning
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))


def shadow(seed):
    return [parameter.detach().clone() for parameter in network(seed + 10).parameters()]


def averaged(project, make, *flags):
    saved = [make(seed) for seed in range(2)]
    for step, one in enumerate(saved):
        torch.save(one, project.path(f"run/step-{step}.pt"))
    project.run("average", "run", "-o", "mean.pt", *flags)
    return torch.load(project / "mean.pt"), saved


def exported(project, saved, *flags, code=0):
    torch.save(saved, project / "in.pt")
    outcome = project.run("export", "in.pt", "-o", "out.pt", *flags, code=code)
    return outcome.out + outcome.err


def assert_is(project, model):
    torch.testing.assert_close(torch.load(project / "out.pt"), dict(model.state_dict()), rtol=0, atol=0)


def mean(first, second):
    return ((first.double() + second.double()) / 2).float()


LISTS = {
    "torch_ema": (
        lambda seed: {"decay": 0.9, "num_updates": seed, "shadow_params": shadow(seed), "collected_params": None},
        lambda ema: ema["shadow_params"],
    ),
    "a tuple under another name": (lambda seed: tuple(shadow(seed)), list),
    "only the trained layers": (lambda seed: {"slow": shadow(seed)[-2:]}, lambda ema: ema["slow"]),
    "one list for each rate": (lambda seed: [shadow(seed), shadow(seed + 5)], lambda ema: ema[0] + ema[1]),
    "of another module": (lambda seed: {"shadow_params": [torch.randn(7)]}, lambda ema: ema["shadow_params"]),
    "a lone parameter": (lambda seed: nn.Parameter(torch.tensor(seed + 0.5)), lambda one: [one]),
    "a lone tensor that is trained": (lambda seed: torch.randn(5, requires_grad=True), lambda one: [one]),
}


@pytest.mark.parametrize(("make", "tensors"), LISTS.values(), ids=LISTS)
def test_weights_beside_the_state_dict_are_averaged_and_not_exported(project, make, tensors):
    result, saved = averaged(project, lambda seed: {"model": network(seed).state_dict(), "ema": make(seed), "n": seed})
    expected = map(mean, *(tensors(one["ema"]) for one in saved), strict=True)
    torch.testing.assert_close(tensors(result["ema"]), list(expected), rtol=0, atol=0)
    assert "left out: ema" in exported(project, saved[1])
    assert_is(project, network(1))


def test_key_decides_about_a_list_too(project):
    def make(seed):
        return {"model": network(seed).state_dict(), "ema": {"shadow_params": shadow(seed)}}

    result, saved = averaged(project, make, "--key", "model")
    torch.testing.assert_close(result["ema"], saved[1]["ema"], rtol=0, atol=0)
    exported(project, saved[1], "--key", "ema.shadow_params")
    torch.testing.assert_close(list(torch.load(project / "out.pt").values()), shadow(1), rtol=0, atol=0)


def test_histories_losses_and_samples_are_no_weights(project):
    def make(seed):
        model = network(seed)
        return {
            "model": model.state_dict(),
            "loss": model(torch.randn(2, 4)).sum(),
            "accuracy_by_class": [torch.rand(3) for _ in range(seed + 1)],
            "samples": [torch.rand(5, 5)],
            "rng": [torch.get_rng_state()],
        }

    result, saved = averaged(project, make)
    torch.testing.assert_close({**result, "model": 0}, {**saved[1], "model": 0}, rtol=0, atol=0)


class Classifier(lightning.LightningModule):
    def __init__(self, net, criterion, prior):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.criterion = net, criterion

    def training_step(self, batch):
        return self.criterion(self.net(batch), torch.arange(3))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_modules_among_lightnings_hyper_parameters_are_not_the_model(project):
    model = Classifier(network(0), nn.CrossEntropyLoss(torch.ones(3)), nn.Linear(2, 2))
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", barebones=True, default_root_dir=project.root)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(3, 4), batch_size=3))
    trainer.save_checkpoint(project / "last.ckpt")
    project.run("export", "last.ckpt", "-o", "out.pt")
    assert_is(project, model)


@pytest.mark.parametrize(
    "others",
    [
        {"criterion": nn.CrossEntropyLoss(torch.ones(3)).state_dict()},
        {"statistics": {"mean": torch.zeros(4), "std": torch.ones(4)}},
        {"val_metrics": {"confusion": torch.ones(3, 3)}, "args": {"loss_fn": nn.Linear(2, 2)}},
    ],
)
def test_small_bystanders_need_no_key(project, others):
    assert f"left out: {next(iter(others))}" in exported(project, {"model": network(0).state_dict(), **others})
    assert_is(project, network(0))


@pytest.mark.parametrize(
    "parts",
    [
        {"model": network(0), "ema": network(1)},
        {"generator": network(0), "discriminator": nn.Linear(3, 1)},
        {"model": network(0), "head": nn.Linear(3, 1)},
        {"model": network(0), "norm": nn.LayerNorm(3)},
        {"encoder": network(0), "norm": nn.LayerNorm(3)},
        {"model": network(0), "loss": nn.Linear(3, 30)},
    ],
    ids=lambda parts: " and ".join(parts),
)
def test_two_real_candidates_need_a_key(project, parts):
    saved = {name: part.state_dict() for name, part in parts.items()}
    assert "several state dicts" in exported(project, saved, code=1)
