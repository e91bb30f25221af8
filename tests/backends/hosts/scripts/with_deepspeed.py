import argparse
import os

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.parse_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on CPUs it would compile this for minutes
deepspeed.init_distributed()
torch.manual_seed(torch.distributed.get_rank())
model = torch.nn.Linear(4, 1)
config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 1}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
for _ in range(3):
    engine.backward(engine(torch.randn(8, 4)).square().mean())
    engine.step()
weights = sum(parameter.sum().item() for parameter in model.parameters())
print("trained", engine.world_size, weights, os.environ.get("CUDA_VISIBLE_DEVICES", ""))
