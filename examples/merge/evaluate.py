"""python evaluate.py CHECKPOINT SPLIT prints, as JSON, the mean loss of the two new tasks and the accuracy of each."""

import json
import sys

import numpy as np
from model import examples, layers, softmax
from safetensors.numpy import load_file

weights, scores = load_file(sys.argv[1]), {"loss": 0.0}
for task in ("mirrored", "inverted"):
    pixels, labels = examples(task, sys.argv[2])
    chances = softmax(layers(weights, pixels)[1].astype(float))
    scores["loss"] -= np.log(chances[np.arange(len(labels)), labels]).mean() / 2
    scores[task] = np.mean(chances.argmax(1) == labels)
print(json.dumps(scores))
