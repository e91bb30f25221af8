"""Take one step of data-parallel training, and note the time."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(8, 1)
model(torch.ones(8)).backward()
dist.all_reduce(model.weight.grad)
if dist.get_rank() == 0:
    Path(__file__).with_name(f"{sys.argv[1]}.step").write_text(str(time.time()))
dist.barrier()
dist.destroy_process_group()
