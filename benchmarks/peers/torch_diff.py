"""The distance between two safetensors files, tensor by tensor."""

import sys

from safetensors.torch import load_file

first, second = map(load_file, sys.argv[1:])
for name, tensor in second.items():
    gap = first[name] - tensor
    print(name, gap.norm().item(), tensor.norm().item(), gap.abs().max().item())
