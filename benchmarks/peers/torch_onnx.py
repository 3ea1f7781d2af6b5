"""A convolutional network, and its export to ONNX with no check of the result.

torch_onnx.py OUTPUT INPUT
"""

import sys

import torch


def build():
    """The module that fits the run's checkpoints, and an example input."""
    shapes = [weight.shape for weight in torch.load("run/step-0001.pt", mmap=True, weights_only=True).values()]
    layers = [torch.nn.Conv2d(inputs, outputs, 3, padding=1, bias=False) for outputs, inputs, *_ in shapes]
    return torch.nn.Sequential(*layers), (torch.ones(1, 3, 8, 8),)


if __name__ == "__main__":
    output, path = sys.argv[1:]
    module, example = build()
    module.load_state_dict(torch.load(path, mmap=True, weights_only=True))
    torch.onnx.export(module.eval(), example, output, dynamo=True, external_data=False)
