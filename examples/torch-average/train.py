"""Trains a small PyTorch classifier, and saves it after each epoch with its optimizer and its arguments."""

from argparse import Namespace
from pathlib import Path

import torch
from torch import nn


def create_model():
    return nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))


if __name__ == "__main__":
    torch.manual_seed(0)
    args = Namespace(model="mlp", data="rings", epochs=12, lr=0.1)
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    Path("runs").mkdir(exist_ok=True)
    for epoch in range(1, args.epochs + 1):
        for points in torch.randn(8, 32, 2):
            loss = nn.functional.cross_entropy(model(points), (points.norm(dim=1) > 1.2).long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        states = {"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}
        path = f"runs/{args.model}_{args.data}_{epoch}.pt"
        torch.save({"epoch": epoch, **states, "loss": loss.item(), "args": args}, path)
        print("saved", path)
