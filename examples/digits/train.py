"""Trains by SGD at a constant learning rate, saves after each epoch, and keeps only the last three checkpoints."""

import time
from pathlib import Path

import numpy as np
from model import forward, load_split
from safetensors.numpy import save_file

EPOCHS, BATCH, RATE, KEPT, SEED = 20, 10, 0.3, 3, 0
PAUSE = 2  # seconds. An epoch of this model takes far less time than an evaluation, and one of a large model far more


def gradients(weights, images, labels):
    hidden, predicted = forward(weights, images)
    outer = (np.exp(predicted) - np.eye(10, dtype="f")[labels]) / len(labels)
    inner = outer @ weights["output.weight"].T * (hidden > 0)
    return {
        "hidden.weight": images.T @ inner,
        "hidden.bias": inner.sum(0),
        "output.weight": hidden.T @ outer,
        "output.bias": outer.sum(0),
    }


if __name__ == "__main__":
    random, (images, labels) = np.random.default_rng(SEED), load_split("train")
    weights = {}
    for layer, width in (("hidden", 64), ("output", 10)):
        weights[f"{layer}.weight"] = random.standard_normal((64, width), "f") / 8
        weights[f"{layer}.bias"] = np.zeros(width, "f")
    Path("runs").mkdir()
    saved, step = [], 0
    for _ in range(EPOCHS):
        for rows in random.permutation(len(labels)).reshape(-1, BATCH):
            for name, gradient in gradients(weights, images[rows], labels[rows]).items():
                weights[name] -= RATE * gradient
            step += 1
        saved.append(Path(f"runs/step-{step}.safetensors"))
        save_file(weights, saved[-1])
        print("saved", saved[-1])
        if len(saved) > KEPT:
            saved.pop(0).unlink()
        time.sleep(PAUSE)
