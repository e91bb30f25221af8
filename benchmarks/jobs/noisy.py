"""Train on one core for some seconds, printing 1,000 lines a second, and note the steps a second."""

import sys
import time
from pathlib import Path

import torch

name, seconds = sys.argv[1], float(sys.argv[2])
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
batch = torch.randn(128, 128)


def train(seconds):
    began, steps, lines = time.monotonic(), 0, 0
    while (spent := time.monotonic() - began) < seconds:
        loss = model(batch).square().mean()
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for weights in model.parameters():
                weights -= 1e-6 * weights.grad
        steps += 1
        while lines < 1000 * spent:
            lines += 1
            print(f"step {steps} loss {loss.item():.6f} ".ljust(80, "."), flush=True)
    return steps / spent


train(1)
Path(__file__).with_name(f"{name}.speed").write_text(str(train(seconds)))
