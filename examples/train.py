"""Train a tiny network with NumPy, and save one more checkpoint in examples/run/.

    python examples/train.py              continue from the newest checkpoint
    python examples/train.py --score FILE print a checkpoint's loss on held-out data

The learning rate is high and constant, so the weights keep wandering, and an average of them does better.
"""

import argparse
import json
from pathlib import Path

import numpy as np

RUN = Path(__file__).parent / "run"
STEPS, RATE, BATCH, HIDDEN = 2000, 0.08, 8, 16


def batch(random, size):
    x = random.uniform(-2, 2, (size, 2))
    return x, np.sin(x[:, :1]) * x[:, 1:] + random.normal(0, 0.3, (size, 1))


def forward(weights, x):
    hidden = np.tanh(x @ weights["hidden.weight"].T + weights["hidden.bias"])
    return hidden, hidden @ weights["head.weight"].T + weights["head.bias"]


def loss(weights):
    x, y = batch(np.random.default_rng(0), 20_000)
    return float(np.mean((forward(weights, x)[1] - y) ** 2))


def train(weights, random):
    for _ in range(STEPS):
        x, y = batch(random, BATCH)
        hidden, predicted = forward(weights, x)
        error = (predicted - y) / BATCH
        back = error @ weights["head.weight"] * (1 - hidden**2)
        for layer, delta, inputs in (("head", error, hidden), ("hidden", back, x)):
            weights[f"{layer}.weight"] -= RATE * delta.T @ inputs
            weights[f"{layer}.bias"] -= RATE * delta.sum(0)


def save(path, weights, metadata):
    """A safetensors file: the length of a JSON header, the header, and the tensors' bytes."""
    header, data = {"__metadata__": metadata}, b""
    for name, array in weights.items():
        raw = array.astype("<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def load(path):
    raw = Path(path).read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    header.pop("__metadata__", None)
    spans = {name: raw[start:][slice(*entry["data_offsets"])] for name, entry in header.items()}
    return {name: np.frombuffer(spans[name], "<f4").reshape(header[name]["shape"]).astype(float) for name in header}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--score", metavar="FILE")
    if path := parser.parse_args().score:
        print(f"{loss(load(path)):.4f}")
        return
    RUN.mkdir(exist_ok=True)
    done = max((int(file.stem.removeprefix("step-")) for file in RUN.glob("step-*.safetensors")), default=0)
    random = np.random.default_rng(done + 1)
    shapes = {"hidden.weight": (HIDDEN, 2), "hidden.bias": (HIDDEN,), "head.weight": (1, HIDDEN), "head.bias": (1,)}
    weights = (
        load(RUN / f"step-{done}.safetensors") if done else {n: random.normal(0, 0.5, s) for n, s in shapes.items()}
    )
    train(weights, random)
    path = RUN / f"step-{done + STEPS}.safetensors"
    save(path, weights, {"loss": f"{loss(weights):.4f}"})
    print(f"saved {path.name}, with a held-out loss of {loss(weights):.4f}")


if __name__ == "__main__":
    main()
