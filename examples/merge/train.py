"""Trains a model on upright digits, and fine-tunes it once on mirrored digits and once on inverted ones.

The 1,797 images ship with scikit-learn. They are from "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak, in the UCI Machine Learning Repository.
"""

from pathlib import Path

import numpy as np
from model import examples, layers, softmax
from safetensors.numpy import save_file
from sklearn.datasets import load_digits

WIDTH, BATCH, RATE, EPOCHS = 256, 20, 0.1, 20
random = np.random.default_rng(0)


def save_splits():
    digits, arrays = load_digits(), {}
    order = random.permutation(len(digits.target))
    for split, rows in {"train": order[:1000], "validation": order[1000:1400], "test": order[1400:]}.items():
        arrays[f"{split}_images"] = digits.images[rows].astype("f") / 16
        arrays[f"{split}_labels"] = digits.target[rows]
    np.savez("digits.npz", **arrays)


def train(weights, task):
    """Saves and returns the weights after SGD on a task."""
    pixels, labels = examples(task, "train")
    for _ in range(EPOCHS):
        for rows in random.permutation(len(labels)).reshape(-1, BATCH):
            hidden, logits = layers(weights, pixels[rows])
            error = softmax(logits)
            error[np.arange(BATCH), labels[rows]] -= 1
            back = np.where(hidden > 0, error @ weights["w2"].T, 0)
            slopes = {"w1": pixels[rows].T @ back, "b1": back.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}
            weights = {name: weights[name] - RATE / BATCH * slope for name, slope in slopes.items()}
    save_file(weights, f"runs/{task}.safetensors")
    return weights


if __name__ == "__main__":
    save_splits()
    Path("runs").mkdir(exist_ok=True)
    start = {"w1": random.normal(0, 1 / 8, (64, WIDTH)), "w2": random.normal(0, WIDTH**-0.5, (WIDTH, 10))}
    start |= {"b1": np.zeros(WIDTH), "b2": np.zeros(10)}
    base = train({name: values.astype("f") for name, values in start.items()}, "upright")
    train(base, "mirrored")
    train(base, "inverted")
