"""python evaluate.py CHECKPOINT SPLIT prints the loss and the accuracy, as one line of JSON."""

import json
import sys

from model import forward, load_split
from safetensors.numpy import load_file

images, labels = load_split(sys.argv[2])
_, predicted = forward(load_file(sys.argv[1]), images)
loss, accuracy = -predicted[range(len(labels)), labels].mean(), (predicted.argmax(1) == labels).mean()
print(json.dumps({"loss": float(loss), "accuracy": float(accuracy)}))
