"""The TIES merge that a careful PyTorch user writes: mapped files, one tensor at a time, float32.

torch_ties.py OUTPUT DEVICE DENSITY WEIGHT,WEIGHT,... BASE INPUT...
"""

import sys

import torch
from safetensors.torch import load_file, save_file

output, device, density, listed, *paths = sys.argv[1:]
weights = torch.tensor([float(weight) for weight in listed.split(",")], device=device)[:, None]
base, *tuned = (load_file(f"{path}/model.safetensors") for path in paths)
for name, tensor in base.items():
    start = tensor.to(device).float().ravel()
    gaps = torch.stack([state[name].to(device).ravel() for state in tuned]).float().sub_(start)
    sizes = gaps.abs()
    least = sizes.topk(max(1, int(float(density) * len(start))), sorted=False).values.amin(1, keepdim=True)
    terms = gaps.mul_(sizes >= least).mul_(weights)
    agree = torch.where(terms.sum(0) < 0, terms < 0, terms > 0)
    divisor = (weights * agree).sum(0)
    update = terms.mul_(agree).sum(0).div_(divisor.masked_fill_(divisor == 0, 1))
    base[name] = update.add_(start).to(tensor.dtype).view(tensor.shape).cpu()
save_file(base, output)
