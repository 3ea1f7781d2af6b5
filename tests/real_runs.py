"""Tiny runs of the real trainers, with the truth about them.

Each function trains into a folder and returns a list with a dict for each checkpoint, in the order of saving:

    path     from that folder
    step     batches trained on so far
    epoch    epochs finished so far, with any fraction, or None where the run has no epochs
    score    the validation loss of these very weights, or None if it was not measured
    weights  the values of one tensor of each model, flat, by name

The linear models learn y = 2x and are validated on y = x, so their best checkpoint lies in the middle of the run.
"""

import importlib.metadata
import json
import multiprocessing
import os
import sys
import tempfile
import types
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

X = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]] * 2, np.float32)
Y = X.sum(axis=1, keepdims=True)


def _saved(folder, path, step, epoch, score, weights, **more):
    values = {name: np.ravel(w.tolist() if hasattr(w, "tolist") else w).tolist() for name, w in weights.items()}
    path = Path(os.path.relpath(path, folder)).as_posix()
    score = None if score is None else float(score)
    return {"path": path, "step": int(step), "epoch": epoch, "score": score, "weights": values, **more}


def _linear(seed=0):
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 1)
    torch.nn.init.normal_(model.weight, std=0.1)
    return model


def _loss(model, slope):
    import torch

    return torch.nn.functional.mse_loss(model(torch.tensor(X)), torch.tensor(slope * Y))


def _train_epoch(model, optimizer):
    """Takes two steps, and returns the validation loss."""
    for _ in range(2):
        optimizer.zero_grad()
        _loss(model, 2).backward()
        optimizer.step()
    return _loss(model, 1).item()


def huggingface(folder, tensorboard=False, adapter=None, resume=None, **arguments):
    """It evaluates and saves every 10 steps, but logs every 20. `adapter` is the name of a LoRA adapter."""
    import peft
    import trainer_runs
    import transformers

    model, truth, scores = trainer_runs.tiny_model(), [], {}
    name = stored = "transformer.h.0.attn.c_attn.weight"
    if adapter:
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config, adapter_name=adapter)
        stored = "base_model.model.transformer.h.0.attn.c_attn.lora_B.weight"
        name = stored.replace("lora_B", f"lora_B.{adapter}")

    class Record(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            scores[state.global_step] = metrics["eval_loss"]

        def on_save(self, args, state, control, **_):
            step, weights = state.global_step, {stored: model.get_parameter(name)}
            truth.append(_saved(folder, Path(folder, f"checkpoint-{step}"), step, state.epoch, scores[step], weights))

    every = {"eval_strategy": "steps", "eval_steps": 10, "save_steps": 10, "logging_steps": 20, "max_steps": 40}
    every["report_to"] = "tensorboard" if tensorboard else "none"
    trainer_runs.train(model, folder, [Record], resume and str(Path(folder, resume)), **every | arguments)
    return truth


def huggingface_resumed(folder):
    """It goes back to step 10 with other settings, and stops at 30. The old `checkpoint-40` stays, `abandoned`."""
    first = huggingface(folder)
    second = huggingface(folder, resume=first[0]["path"], max_steps=30, max_grad_norm=0.05)
    return [first[0], first[3] | {"abandoned": True}, *second]


def _accelerator(folder, **options):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # which a process shares
    configuration = accelerate.utils.ProjectConfiguration(str(folder), **options)
    return accelerate.Accelerator(cpu=True, project_config=configuration)


def accelerate(folder, automatic=True):
    """Without automatic naming: `step_N`, and `best` for each new best, with a registered object."""
    import torch

    accelerator, model, truth, best = _accelerator(folder, automatic_checkpoint_naming=automatic), _linear(), [], []
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    if not automatic:
        accelerator.register_for_checkpointing(torch.optim.lr_scheduler.StepLR(optimizer.optimizer, 100))
    for epoch in range(1, 6):
        score = _train_epoch(model, optimizer)
        facts = 2 * epoch, epoch, score, {"weight": model.weight}
        path = accelerator.save_state(None if automatic else f"{folder}/step_{2 * epoch}")
        truth.append(_saved(folder, path, *facts))
        if not automatic and score == min(saved["score"] for saved in truth):
            best = [_saved(folder, accelerator.save_state(f"{folder}/best"), *facts)]
    return truth + best


def diffusers(folder):
    """As its training examples save. The final pipeline, whose path is '.', holds the EMA's weights."""
    import torch
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
    from diffusers.training_utils import EMAModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    sizes = {"sample_size": 4, "in_channels": 1, "out_channels": 1, "layers_per_block": 1, "norm_num_groups": 2}
    unet = UNet2DModel(add_attention=False, **sizes, **blocks)
    ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
    name, truth, scheduler = "conv_in.bias", [], DDPMScheduler(10)
    index = list(dict(unet.named_parameters())).index(name)

    def save(models, weights, output):
        ema.save_pretrained(f"{output}/unet_ema")
        models[0].save_pretrained(f"{output}/unet")
        weights.pop()

    accelerator = _accelerator(folder)
    accelerator.register_save_state_pre_hook(save)
    unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), 0.01))
    for step in range(1, 7):
        noise, time = torch.randn(2, 1, 4, 4), torch.tensor([3, 7])
        optimizer.zero_grad()
        predicted = unet(scheduler.add_noise(torch.ones_like(noise), noise, time), time).sample
        accelerator.backward((predicted - noise).square().mean())
        optimizer.step()
        ema.step(unet.parameters())
        if step % 2 == 0:
            weights = {f"unet/{name}": unet.get_parameter(name), f"unet_ema/{name}": ema.shadow_params[index]}
            path = accelerator.save_state(f"{folder}/checkpoint-{step}")
            truth.append(_saved(folder, path, step, None, None, weights))
    ema.copy_to(unet.parameters())
    DDPMPipeline(unet, scheduler).save_pretrained(folder)
    return [*truth, _saved(folder, folder, 6, None, None, {f"unet/{name}": unet.get_parameter(name)})]


def lightning(folder, logger="csv", optimizers=1, seed=0, epochs=5, rate=0.05, resume=None, saving=None, **options):
    """One `lightning_logs/version_N`, with 4 batches to an epoch. Each checkpoint also gives its `version`.

    `saving` goes to ModelCheckpoint, and `options` to the Trainer.
    """
    import torch
    from lightning.pytorch import LightningModule, Trainer, callbacks, loggers

    class Model(LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.save_hyperparameters("seed")
            self.layer, self.automatic_optimization = _linear(seed), optimizers == 1

        def configure_optimizers(self):
            groups = [self.parameters()] if optimizers == 1 else [[self.layer.weight], [self.layer.bias]]
            return [torch.optim.SGD(group, 1) for group in groups]

        def on_train_start(self):  # after a resume has restored the old rate
            for optimizer in self.trainer.optimizers:
                optimizer.param_groups[0]["lr"] = rate

        def training_step(self, batch):
            self.log("train_loss", loss := _loss(self.layer, 2))
            if self.automatic_optimization:
                return loss
            self.zero_grad()
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()

        def validation_step(self, batch):
            self.log("val_loss", loss := _loss(self.layer, 1), batch_size=1)
            scores[self.global_step // optimizers] = loss.item()

    truth, scores = [], {}

    class ModelCheckpoint(callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            super()._save_checkpoint(trainer, path)
            step, weights = trainer.global_step // optimizers, {"layer.weight": trainer.lightning_module.layer.weight}
            truth.append(_saved(folder, path, step, step / 4, None, weights, version=trainer.logger.version))

    ModelCheckpoint.__qualname__ = "ModelCheckpoint"  # its key in a checkpoint
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger={"csv": loggers.CSVLogger, "tensorboard": loggers.TensorBoardLogger}[logger](folder),
        callbacks=[ModelCheckpoint(**{"monitor": "val_loss", "save_top_k": -1} | (saving or {}))],
        log_every_n_steps=2,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    batches = partial(torch.utils.data.DataLoader, batch_size=2)
    trainer.fit(Model(seed), batches(X), batches(X[:2]), ckpt_path=resume and Path(folder, resume))
    return [saved | {"score": scores.get(saved["step"])} for saved in truth]  # a save may come before its validation


def lightning_resumed(folder, **options):
    """version_1 goes on from the second of version_0's four checkpoints. The two after that are `abandoned`."""
    first = lightning(folder, epochs=4, **options)
    second = lightning(folder, rate=0.03, resume=first[1]["path"], **options)
    return [saved | {"abandoned": saved in first[2:]} for saved in first + second]


def lightning_fixed_folder(folder, **saving):
    """The same, with one `dirpath`. The later save of a name gets `-v1`."""
    return lightning_resumed(folder, saving={"dirpath": Path(folder, "checkpoints"), **saving})


def lightning_seeds(folder, **options):
    """Three separate runs in one `lightning_logs`."""
    return [saved for seed in range(3) for saved in lightning(folder, seed=seed, epochs=3, **options)]


def keras(folder, name="resnet50_{epoch:02d}.keras", logger="csv", validation_freq=2):
    """Six epochs of 2 batches. It is validated on partly wrong labels, so that the loss turns."""
    import keras

    keras.utils.set_random_seed(0)
    layer = keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros", name="dense")
    model, truth = keras.Sequential([keras.Input((2,)), layer]), []
    model.compile(keras.optimizers.SGD(0.7), "binary_crossentropy", metrics=["accuracy", "AUC"])

    def record(epoch, logs):
        path, step = Path(folder, name.format(epoch=epoch + 1, **logs)), model.optimizer.iterations.numpy()
        truth.append(_saved(folder, path, step, epoch + 1, logs.get("val_loss"), {"kernel": layer.kernel.numpy()}))

    Path(folder).mkdir(parents=True, exist_ok=True)
    callbacks = [
        keras.callbacks.ModelCheckpoint(f"{folder}/{name}", save_weights_only=name.endswith(".weights.h5")),
        keras.callbacks.CSVLogger(f"{folder}/log.csv")
        if logger == "csv"
        else keras.callbacks.TensorBoard(f"{folder}/logs"),
        keras.callbacks.LambdaCallback(on_epoch_end=record),
    ]
    labels = (Y > 0).astype(np.float32)
    validation = {"validation_data": (X, np.vstack([1 - labels[:2], labels[2:]])), "validation_freq": validation_freq}
    model.fit(X, labels, batch_size=4, epochs=6, callbacks=callbacks, verbose=0, **validation)
    return truth


def tf_manager(folder, numbered=False, stepless=False):
    """It saves every 2 steps, and logs `val_loss` by step. `numbered` passes the step as `checkpoint_number`.

    `stepless` leaves the step out of the checkpoint.
    """
    import tensorflow as tf

    model, step, truth = tf.Module(), tf.Variable(0, dtype=tf.int64), []
    model.kernel = tf.Variable(tf.zeros((2, 1)))
    saved = tf.train.Checkpoint(model=model, **{} if stepless else {"step": step})
    manager = tf.train.CheckpointManager(saved, str(folder), max_to_keep=None)
    writer = tf.summary.create_file_writer(f"{folder}/logs")
    for done in range(1, 11):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((X @ model.kernel - 2 * Y) ** 2)
        model.kernel.assign_sub(0.1 * tape.gradient(loss, model.kernel))
        step.assign(done)
        if done % 2 == 0:
            score = tf.reduce_mean((X @ model.kernel - Y) ** 2)
            with writer.as_default():
                tf.summary.scalar("val_loss", score, done)
            path = manager.save(step if numbered else None)
            truth.append(_saved(folder, path, done, None, score, {"model/kernel": model.kernel.numpy()}))
    writer.close()
    return truth


def orbax(folder):
    import jax
    import orbax.checkpoint as ocp

    def loss(params, slope):
        return ((X @ params["kernel"] - slope * Y) ** 2).mean()

    params, truth = {"kernel": jax.numpy.zeros((2, 1))}, []
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["val_loss"], best_mode="min")
    with ocp.CheckpointManager(Path(folder).absolute(), options=options) as manager:
        for step in range(1, 11):
            params = jax.tree.map(lambda value, slope: value - 0.1 * slope, params, jax.grad(loss)(params, 2))
            if step % 2 == 0:
                score, state = float(loss(params, 1)), {"params": params, "step": step}
                manager.save(step, args=ocp.args.StandardSave(state), metrics={"val_loss": score})
                weights = {"params.kernel": params["kernel"]}
                truth.append(_saved(folder, Path(folder, str(step)), step, None, score, weights))
    return truth


def _in_own_process(function, folder):
    """For libraries that patch PyTorch or the import system when they are imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, Path(folder).absolute()).result()


def ultralytics(folder):
    """The run is `train/`. The weights are the EMA's, the score is `val/box_loss`, and `fitness` is given too."""
    return _in_own_process(_ultralytics, folder)


def _ultralytics(folder):
    with tempfile.TemporaryDirectory() as scratch, mock.patch("socket.getaddrinfo", side_effect=AssertionError):
        return _train_detector(_offline_yolo(Path(scratch)), folder, Path(scratch))


def _offline_yolo(scratch):
    os.environ.update(YOLO_CONFIG_DIR=str(scratch), YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
    (scratch / "Ultralytics").mkdir()
    (scratch / "Ultralytics/Arial.ttf").touch()  # or it is downloaded
    # torchvision's wheels do not load with every build of PyTorch. Only its NMS is used, and ultralytics has its own.
    sys.modules["torchvision"] = torchvision = types.ModuleType("torchvision")
    version = importlib.metadata.version
    with mock.patch("importlib.metadata.version", lambda name: "0.28.0" if name == "torchvision" else version(name)):
        from ultralytics import YOLO, settings
        from ultralytics.utils.nms import TorchNMS
    torchvision.ops = types.SimpleNamespace(nms=TorchNMS.nms)
    settings.update({name: False for name, value in settings.items() if value is True})  # syncing and all loggers
    return YOLO


def _train_detector(yolo, folder, scratch):
    from PIL import Image

    for kind in ("images", "labels"):
        (scratch / kind).mkdir()
    for index in range(4):
        pixels = np.random.default_rng(index).integers(0, 64, (64, 64, 3), np.uint8)
        pixels[16:48, 16:48] = 255
        Image.fromarray(pixels).save(scratch / f"images/{index}.png")
        (scratch / f"labels/{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    data = {"path": str(scratch), "train": "images", "val": "images", "names": ["box"]}
    layers = {"nc": 1, "backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 3, "head": [[[2], 1, "Detect", ["nc"]]]}
    (scratch / "data.yaml").write_text(json.dumps(data))
    (scratch / "tiny.yaml").write_text(json.dumps(layers))
    model, truth, name = yolo(scratch / "tiny.yaml", task="detect"), {}, "model.0.bn.bias"

    def record(trainer):
        epoch, weights = trainer.epoch + 1, {name: trainer.ema.ema.state_dict()[name].half()}
        best = ["best"] if trainer.fitness == trainer.best_fitness else []
        for stem in (f"epoch{trainer.epoch}", "last", *best):
            facts = 2 * epoch, epoch, trainer.metrics["val/box_loss"], weights
            truth.pop(stem, None)
            truth[stem] = _saved(folder, trainer.wdir / f"{stem}.pt", *facts, fitness=float(trainer.fitness))

    def prepare(trainer):  # or batch norm's statistics lag so far that nothing is detected
        for module in trainer.model.modules():
            module.momentum = 0.9

    model.add_callback("on_train_start", prepare)
    model.add_callback("on_model_save", record)
    sizes = {"epochs": 4, "imgsz": 64, "batch": 2, "nbs": 2, "workers": 0, "warmup_epochs": 0, "save_period": 1}
    plain = {"device": "cpu", "pretrained": False, "amp": False, "plots": False, "mosaic": 0, "optimizer": "AdamW"}
    model.train(data=scratch / "data.yaml", project=folder, name="train", lr0=0.05, **sizes, **plain)
    return list(truth.values())


def speechbrain(folder):
    """As its recipes save: into `save/`, after each validation, with `train_log.txt` beside it."""
    return _in_own_process(_speechbrain, folder)


def _speechbrain(folder):
    # torchaudio's wheels do not load with every build of PyTorch, and no audio is read.
    sys.modules["torchaudio"] = torchaudio = types.ModuleType("torchaudio")
    torchaudio.__version__ = "2.11.0"
    import torch
    from speechbrain import Brain, Stage
    from speechbrain.utils.checkpoints import Checkpointer
    from speechbrain.utils.epoch_loop import EpochCounter
    from speechbrain.utils.train_logger import FileTrainLogger

    model, counter, truth = _linear(), EpochCounter(5), []
    checkpointer = Checkpointer(folder / "save", {"model": model, "counter": counter})
    logger = FileTrainLogger(folder / "train_log.txt")

    class Recipe(Brain):
        def compute_forward(self, batch, stage):
            return _loss(model, 2 if stage == Stage.TRAIN else 1)

        def compute_objectives(self, loss, batch, stage):
            return loss

        def on_stage_end(self, stage, loss, epoch):
            if stage == Stage.VALID:
                logger.log_stats({"epoch": epoch}, valid_stats={"loss": loss})
                path = checkpointer.save_checkpoint({"loss": loss}).path
                truth.append(_saved(folder, path, self.optimizer_step, epoch, loss, {"weight": model.weight}))

    optimizer = partial(torch.optim.SGD, lr=0.1)
    recipe = Recipe({"model": model}, optimizer, run_opts={"device": "cpu"}, checkpointer=checkpointer)
    recipe.fit(counter, list(torch.zeros(2, 1)), list(torch.zeros(1, 1)), progressbar=False)
    return truth


RUNS = {
    "huggingface": huggingface,
    "huggingface_tensorboard": partial(huggingface, tensorboard=True),
    "huggingface_adapter": partial(huggingface, adapter="style"),
    "huggingface_resumed": huggingface_resumed,
    "accelerate": accelerate,
    "accelerate_best": partial(accelerate, automatic=False),
    "diffusers": diffusers,
    "lightning_csv": lightning,
    "lightning_tensorboard": partial(lightning, logger="tensorboard"),
    "lightning_two_optimizers": partial(lightning, optimizers=2),
    "lightning_mid_epoch": partial(lightning, val_check_interval=2),
    "lightning_every_n_steps": partial(lightning, saving={"every_n_train_steps": 2}),
    "lightning_scores_in_names": partial(
        lightning, saving={"monitor": None, "every_n_train_steps": 4, "filename": "{step}-{val_loss:.4f}"}
    ),
    "lightning_resumed": lightning_resumed,
    "lightning_resumed_unmonitored": partial(lightning_resumed, saving={"monitor": None}),
    "lightning_fixed_folder": lightning_fixed_folder,
    "lightning_fixed_folder_unmonitored": partial(lightning_fixed_folder, monitor=None),
    "lightning_seeds": lightning_seeds,
    "keras_csv": keras,
    "keras_tensorboard": partial(keras, logger="tensorboard"),
    "tf_manager": tf_manager,
    "tf_manager_numbered": partial(tf_manager, numbered=True),
    "orbax": orbax,
    "ultralytics": ultralytics,
    "speechbrain": speechbrain,
}
