"""Splits scikit-learn's 1,797 handwritten digits into digits.npz.

They are from "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak, in the UCI Machine Learning
Repository.
"""

import numpy as np
from sklearn.datasets import load_digits

images, labels = load_digits(return_X_y=True)
splits = np.split(np.random.default_rng(0).permutation(len(labels)), [1000, 1400])
arrays = {}
for name, rows in zip(("train", "validation", "test"), splits, strict=True):
    arrays |= {f"{name}_images": np.float32(images[rows] / 16), f"{name}_labels": labels[rows]}
np.savez("digits.npz", **arrays)
