"""A small network that learns a sine wave. It stands for your model: it needs no data, and trains in seconds."""

import torch
from torch import nn


def build():
    return nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


def loss(network, seed, size=128):
    x = torch.rand(size, 1, generator=torch.Generator().manual_seed(seed)) * 6 - 3
    x = x.to(next(network.parameters()).device)
    return nn.functional.mse_loss(network(x), torch.sin(2 * x))
