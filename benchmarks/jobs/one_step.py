"""Take one step of data-parallel training, and note when the script began and when the step was done."""

import sys
import time
from pathlib import Path

began = time.time()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

dist.init_process_group("gloo")
model = torch.nn.Linear(8, 1)
model(torch.ones(8)).backward()
dist.all_reduce(model.weight.grad)
if dist.get_rank() == 0:
    Path(__file__).with_name(f"{sys.argv[1]}.step").write_text(f"{began} {time.time()}")
dist.barrier()
dist.destroy_process_group()
