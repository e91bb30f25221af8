import sys

import torch
from accelerate import Accelerator
from pausing import after_step

folder, *resume = sys.argv[1:]
torch.manual_seed(0)
accelerator, model, data = Accelerator(cpu=True), torch.nn.Linear(4, 1), torch.randn(12, 2, 4)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.1))
first = 0
if resume:
    accelerator.load_state(resume[0], map_location="cpu")
    first = int(resume[0].rpartition("_")[2])
print("began at step", first)
for step in range(first + 1, 13):
    accelerator.backward(model(data[step - 1, accelerator.process_index]).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        accelerator.save_state(f"{folder}/step_{step}")
    after_step(step)
print("trained", sum(each.sum().item() for each in model.parameters()))
