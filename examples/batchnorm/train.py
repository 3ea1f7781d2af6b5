"""Trains a small classifier with a high learning rate, and saves its data and each epoch's weights."""

from pathlib import Path

import torch
from model import create_model

if __name__ == "__main__":
    torch.manual_seed(0)
    for folder in ("data", "runs"):
        Path(folder).mkdir(exist_ok=True)
    data, model = torch.randn(256, 2), create_model()
    torch.save(data, "data/points.pt")
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    for epoch in range(1, 7):
        for points in data.split(32):
            loss = torch.nn.functional.cross_entropy(model(points), (points.norm(dim=1) > 1.2).long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.save(model.state_dict(), f"runs/epoch_{epoch}.pt")
