"""Train, printing 1,000 lines a second, and note the steps a second.

Two copies, sides 0 and 1, take short turns on one core. A machine's speed drifts by far more than they differ, and so
it drifts for both alike.
"""

import os
import sys
import time
from pathlib import Path

import torch

TURN = 0.1

name, side, seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
batch = torch.randn(128, 128)


def note(what, side):
    return Path(__file__).with_name(f"{name}.{what}-{side}")


def meet(when):
    """Wait for the other side. Both return the same time: that of the later arrival."""
    note(when, side).touch()
    while not note(when, 1 - side).exists():
        time.sleep(0.05)
    return max(note(when, each).stat().st_mtime for each in (0, 1))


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
first, speeds = meet("warm") + 0.5, []
for turn in range(side, 2 * round(seconds / TURN), 2):
    time.sleep(max(first + turn * TURN - time.time(), 0))
    speeds.append(train(TURN))
note("speed", side).write_text(str(sum(speeds) / len(speeds)))
meet("done")  # or one's exit would slow the other's last turn
