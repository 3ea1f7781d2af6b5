"""The folders that public training scripts write, rebuilt with weights that tell the time at which they were saved."""

import os
from statistics import fmean
from typing import NamedTuple

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file


def net(time, name="w"):
    return {name: torch.full((2, 3), float(time))}


def adam():
    state = {"step": torch.tensor(1.0), "exp_avg": torch.zeros(2, 3), "exp_avg_sq": torch.zeros(2, 3)}
    return {"state": {0: state}, "param_groups": [{"lr": 0.1, "params": [0]}]}


def each(name, content, times=(8, 9, 10)):
    return {name.format(time): content(time) for time in times}


class Link(NamedTuple):
    to: str


class Layout(NamedTuple):
    files: dict
    times: tuple = (8, 9, 10)  # of the checkpoints of the model 'w'
    refused: bool = False  # until one of the suggested sources is used


def other(time):
    return net(-time, "d")


def resumable(key="model", **clocks):
    """Each clock is stored as the time plus its offset."""
    return lambda t: {key: net(t), "optimizer": adam(), **{clock: t + offset for clock, offset in clocks.items()}}


def mmengine(t):
    return {"meta": {"epoch": t, "iter": 50 * t, "seed": 1}, "state_dict": net(t), "optimizer": adam()}


def coqui(t):
    return {"model": net(t), "optimizer": [adam()], "step": t, "epoch": 0, "model_loss": 1 / t}


def nemo(t):
    return {"state_dict": net(t), "epoch": t, "global_step": 50 * t, "pytorch-lightning_version": "2.2.0"}


def vits(model):
    """Its names have the step. What it stores as the iteration is the epoch."""
    return lambda t: {"model": model(t), "iteration": t // 2, "optimizer": adam(), "learning_rate": 2e-4}


def kohya(t):
    return net(t), {"ss_epoch": str(t), "ss_steps": str(50 * t)}


def nnunet(t):
    return {"network_weights": net(t), "optimizer_state": adam(), "current_epoch": t, "_best_ema": 0.8}


detectron, timm, clip = resumable(iteration=0), resumable("state_dict", epoch=0), resumable("state_dict", epoch=0)
LAYOUTS = {
    "nanoGPT": Layout({"ckpt.pt": resumable(iter_num=0)(10) | {"best_val_loss": torch.tensor(1.5)}}, (10,)),
    "Megatron-LM": Layout(
        each("iter_{:07}/mp_rank_00/model_optim_rng.pt", detectron) | {"latest_checkpointed_iteration.txt": "10"}
    ),
    "mmengine": Layout(
        each("epoch_{}.pth", mmengine)
        | {
            "best_coco_bbox_mAP_epoch_5.pth": mmengine(5),
            "last_checkpoint": "epoch_10.pth",
            "20240517_101500/a.log": "",
        },
        (5, 8, 9, 10),
    ),
    "detectron2": Layout(
        each("model_{:07}.pth", detectron, (8, 9)) | {"model_final.pth": detectron(10), "last_checkpoint": "x"}
    ),
    "timm": Layout(
        each("checkpoint-{}.pth.tar", timm, (7, 9))
        | {"last.pth.tar": timm(10), "model_best.pth.tar": timm(9), "args.yaml": "lr: 1"},
        (7, 9, 10),
    ),
    "OpenCLIP": Layout(each("checkpoints/epoch_{}.pt", clip) | {"checkpoints/epoch_latest.pt": clip(10)}),
    "NeMo": Layout(
        {f"checkpoints/asr--val_wer={1 / t:.4f}-epoch={t}.ckpt": nemo(t) for t in (8, 9)}
        | {"checkpoints/asr--val_wer=0.3000-epoch=10-last.ckpt": nemo(10)}
    ),
    "ESPnet": Layout(
        each("{}epoch.pth", net)
        | {"latest.pth": Link("10epoch.pth"), "valid.acc.best.pth": Link("9epoch.pth")}
        | {"valid.acc.ave_3best.pth": net(9.1), "valid.acc.ave.pth": Link("valid.acc.ave_3best.pth")}
        | {"checkpoint.pth": {"model": net(10), "reporter": {"epoch": 10}, "optimizers": [adam()]}}
    ),
    "Coqui TTS": Layout(
        each("checkpoint_{}.pth", coqui, (8, 10)) | {"best_model_9.pth": coqui(9), "best_model.pth": coqui(9)}
    ),
    "VITS": Layout(each("G_{}.pth", vits(net)) | each("D_{}.pth", vits(other)), refused=True),
    "pix2pix": Layout(
        each("{}_net_G.pth", net)
        | each("{}_net_D.pth", other)
        | {"latest_net_G.pth": net(10), "latest_net_D.pth": other(10)},
        refused=True,
    ),
    "BasicSR": Layout(
        each("models/net_g_{}.pth", lambda t: {"params": net(t)})
        | {"models/net_g_latest.pth": {"params": net(10)}}
        | each("training_states/{}.state", lambda t: {"epoch": 0, "iter": t, "optimizers": [adam()], "schedulers": []})
    ),
    "guided-diffusion": Layout(
        each("model{:06}.pt", net)
        | each("ema_0.9999_{:06}.pt", lambda t: net(t - 0.5))
        | each("opt{:06}.pt", lambda _: adam()),
        refused=True,
    ),
    "kohya sd-scripts": Layout(each("style_v2-{:06}.safetensors", kohya, (8, 9)) | {"style_v2.safetensors": kohya(10)}),
    "litgpt": Layout(
        each("step-{:08}/lit_model.pth", lambda t: resumable(step_count=0)(t) | {"iter_num": 4 * t}, (8, 9))
        | {"final/lit_model.pth": resumable(step_count=0)(10) | {"iter_num": 40}, "final/model_config.yaml": "a: 1"}
    ),
    "mlx-lm": Layout(
        each("{:07}_adapters.safetensors", net) | {"adapters.safetensors": net(10), "adapter_config.json": "{}"}
    ),
    "Ignite": Layout({f"best_model_{t}_accuracy={1 / t:.4f}.pt": net(t) for t in (8, 9, 10)}),
    "rsl_rl": Layout(each("2024-05-17_10-15-00/model_{}.pt", resumable("model_state_dict", iter=0))),
    "nnU-Net": Layout({"fold_0/checkpoint_best.pth": nnunet(9), "fold_0/checkpoint_final.pth": nnunet(10)}, (9, 10)),
    "DETR": Layout(
        each("checkpoint{:04}.pth", resumable(epoch=0), (8, 9)) | {"checkpoint.pth": resumable(epoch=0)(10)}
    ),
    "DINO": Layout(
        each("checkpoint{:04}.pth", resumable("student", epoch=1), (8, 9))
        | {"checkpoint.pth": resumable("student", epoch=1)(10)}
    ),
}


def write(project, files):
    for name, content in files.items():
        path = project.path(f"run/{name}")
        if isinstance(content, Link):
            os.symlink(content.to, path)
        elif isinstance(content, str):
            path.write_text(content)
        elif name.endswith(".safetensors"):
            tensors, metadata = content if isinstance(content, tuple) else (content, None)
            save_file(tensors, path, metadata)
        else:
            torch.save(content, path)


def weight(project, output):
    """The value of the model 'w' in an output, or None if it holds another."""
    files = [project / output] if (project / output).is_file() else (project / output).glob("*.safetensors")
    (file,) = files
    content = load_file(file) if file.suffix == ".safetensors" else torch.load(file)
    models = [content, *(value for value in content.values() if isinstance(value, dict))]
    return next((model["w"][0, 0].item() for model in models if "w" in model), None)


@pytest.mark.parametrize("job", ["last", "mean", "export"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_public_layout(project, name, job):
    files, times, refused = LAYOUTS[name]
    write(project, files)
    section, keys, answer = {
        "last": ("averages", {"last": 2, "at_least": 1}, fmean(times[-2:])),
        "mean": ("averages", {}, fmean(times)),
        "export": ("exports", {"format": "safetensors"}, times[-1]),
    }[job]

    def declare(source, target):
        project.manifest(yaml.safe_dump({"sources": {"run": source}, section: {target: {"from": "run", **keys}}}))

    sources, weights = ["run"], []
    if refused:
        declare("run", "out")
        sources = [yaml.safe_load(line)["run"] for line in project.failure().splitlines()[1:]]
    for index, source in enumerate(sources):
        declare(source, f"out{index}")
        project.build()
        (output,) = (project / "build").glob(f"out{index}*")
        weights.append(weight(project, output))
    assert pytest.approx(answer) in weights


@pytest.mark.parametrize("name", LAYOUTS)
def test_inspect_reads_it_and_init_writes_a_manifest_that_builds(project, name):
    write(project, LAYOUTS[name].files)
    project.run("inspect", "run")
    project.run("init", "run")
    project.build()
