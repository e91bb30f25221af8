"""An ordinary DistributedDataParallel script. The calls to `training` are optional."""

import argparse
from pathlib import Path

import model
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from airflow_zernel import training

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--out", type=Path, required=True)
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
network = DistributedDataParallel(model.build())
optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
seen, held_out = TensorDataset(*model.load("seen.txt")), model.load("held_out.txt")
sampler = DistributedSampler(seen)

for epoch in range(1, options.epochs + 1):
    sampler.set_epoch(epoch)
    for pixels, labels in DataLoader(seen, batch_size=64, sampler=sampler):
        optimizer.zero_grad()
        loss = cross_entropy(network(pixels), labels)
        loss.backward()
        optimizer.step()
    accuracy = model.accuracy(network.module, *held_out)
    print(f"epoch {epoch} on {dist.get_world_size()} ranks: loss {loss.item():.3f}, accuracy {accuracy:.1%}")
    training.report(step=epoch, loss=loss.item(), accuracy=accuracy)

if dist.get_rank() == 0:
    options.out.mkdir(parents=True, exist_ok=True)
    torch.save(network.module.state_dict(), options.out / "model.pt")
    training.checkpoint(options.out / "model.pt")
dist.barrier()
dist.destroy_process_group()
