"""The loop that a careful PyTorch user writes: mapped files, one float32 sum, in-place adds.

torch_loop.py OUTPUT DEVICE WEIGHT,WEIGHT,... INPUT...
"""

import sys

import torch


def load(path):
    if path.endswith(".safetensors"):
        from safetensors.torch import load_file

        return load_file(path)
    state = torch.load(path, mmap=True, weights_only=True)
    return state.get("model", state)


def average(paths, weights, output, device="cpu"):
    total = {}
    for path, weight in zip(paths, weights, strict=True):
        state = load(path)
        for name, tensor in state.items():
            if name in total:
                total[name].add_(tensor.to(device), alpha=weight)
            else:
                total[name] = tensor.to(device, torch.float32, copy=True)
                if weight != 1:
                    total[name].mul_(weight)
    result = {name: tensor.div_(sum(weights)).to(state[name].dtype).cpu() for name, tensor in total.items()}
    if output.endswith(".safetensors"):
        from safetensors.torch import save_file

        save_file(result, output)
    else:
        torch.save(result, output)


if __name__ == "__main__":
    output, device, listed, *paths = sys.argv[1:]
    average(paths, [float(weight) for weight in listed.split(",")], output, device)
