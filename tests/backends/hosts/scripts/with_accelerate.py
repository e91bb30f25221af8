import os

import torch
from accelerate import Accelerator

accelerator = Accelerator()
torch.manual_seed(accelerator.process_index)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for _ in range(3):
    accelerator.backward(model(torch.randn(8, 4)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
weights = sum(parameter.sum().item() for parameter in model.parameters())
print("trained", accelerator.num_processes, weights, os.environ.get("CUDA_VISIBLE_DEVICES", ""))
accelerator.end_training()
