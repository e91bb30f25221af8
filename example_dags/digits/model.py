from pathlib import Path

import torch
from torch import nn


def build():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def load(file):
    rows = torch.tensor([[int(n) for n in line.split()] for line in Path(file).read_text().splitlines()])
    return rows[:, 1:] / 16, rows[:, 0]


@torch.no_grad()
def accuracy(network, pixels, labels):
    return (network(pixels).argmax(dim=1) == labels).float().mean().item()
