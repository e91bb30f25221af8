"""A DistributedDataParallel script that saves as it goes and can resume, on GPUs or without."""

import argparse
import os
from pathlib import Path

import model
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from airflow_zernel import training

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--save-every", type=int, default=500)
parser.add_argument("--out", type=Path, required=True)
options = parser.parse_args()

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
torch.manual_seed(0)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
rank, size = dist.get_rank(), dist.get_world_size()
network = DistributedDataParallel(model.build().to(device))
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)

done = 0
if checkpoint := training.resume_from():
    saved = torch.load(checkpoint, map_location=device)
    network.module.load_state_dict(saved["network"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]

for step in range(done + 1, options.steps + 1):
    optimizer.zero_grad()
    loss = model.loss(network, seed=step * size + rank)
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        training.report(step=step, loss=loss.item())
    if rank == 0 and (step % options.save_every == 0 or step == options.steps):
        options.out.mkdir(parents=True, exist_ok=True)
        file = options.out / f"step-{step}.pt"
        torch.save({"network": network.module.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, file)
        training.checkpoint(file)
        print(f"step {step} on {size} ranks: loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
