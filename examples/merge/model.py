"""A perceptron with one hidden layer, and its tasks: to read digits of 8 x 8 pixels that are shown in some way."""

import numpy as np

TASKS = {
    "upright": lambda images: images,
    "mirrored": lambda images: images[:, :, ::-1],
    "inverted": lambda images: 1 - images,
}


def examples(task, split):
    with np.load("digits.npz") as data:
        return TASKS[task](data[f"{split}_images"]).reshape(-1, 64), data[f"{split}_labels"]


def layers(weights, pixels):
    """The hidden activations, and the logits."""
    hidden = (pixels @ weights["w1"] + weights["b1"]).clip(min=0)
    return hidden, hidden @ weights["w2"] + weights["b2"]


def softmax(logits):
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)
