"""A perceptron with one hidden layer, for images of 8 x 8 pixels."""

import numpy as np


def load_split(name):
    with np.load("digits.npz") as data:
        return data[f"{name}_images"], data[f"{name}_labels"]


def forward(weights, images):
    """The hidden activations, and the log-probability of each digit."""
    hidden = np.maximum(images @ weights["hidden.weight"] + weights["hidden.bias"], 0)
    logits = hidden @ weights["output.weight"] + weights["output.bias"]
    return hidden, logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
