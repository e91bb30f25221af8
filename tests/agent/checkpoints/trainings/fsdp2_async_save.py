import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pausing import after_step
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

folder, *resume = sys.argv[1:]
dist.init_process_group("gloo")
for_saves = dist.new_group()
torch.manual_seed(0)
model, data = torch.nn.Linear(4, 4), torch.randn(12, 2, 4)
fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)


def state(step):
    return dict(zip(("model", "optimizer", "step"), (*get_state_dict(model, optimizer), step), strict=True))


first, saving = 0, None
if resume:
    dcp.load(loaded := state(0), checkpoint_id=resume[0])
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    first = loaded["step"]
print("began at step", first)
for step in range(first + 1, 13):
    model(data[step - 1, dist.get_rank()]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        if saving:
            saving.result()
        saving = dcp.async_save(state(step), checkpoint_id=f"{folder}/step-{step}", process_group=for_saves)
    if step == 10 and saving:  # so that the pause finds step 8 saved
        saving.result()
    after_step(step)
saving.result()
print("trained", sum(each.full_tensor().sum().item() for each in model.parameters()))
dist.destroy_process_group()
