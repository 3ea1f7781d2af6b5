"""Estimates a model's BatchNorm statistics in one pass over the data: update_bn.py WEIGHTS DATA OUTPUT."""

import sys

import torch
from model import create_model

weights, data, output = sys.argv[1:]
torch.manual_seed(0)  # for any dropout or augmentation, so that the same inputs give the same statistics
model = create_model()
model.load_state_dict(torch.load(weights))
torch.optim.swa_utils.update_bn(torch.load(data).split(32), model)
with open(output, "wb") as file:  # given a path, PyTorch would write its name into the archive
    torch.save(model.state_dict(), file)
