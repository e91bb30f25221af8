"""Ways to save that need only PyTorch. See killing.py."""

import torch
import torch._dynamo  # or each fork would import it
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def fill(model, step):
    for weight in model.parameters():
        torch.nn.init.constant_(weight, step)
    return model


def values(tensors):
    local = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return [value for each in local for value in each.unique().tolist()]


class TorchSave:
    ranks = 1

    def train(self, folder, arm):
        for step in (1, 2):
            model = fill(torch.nn.Linear(64, 64), step)
            torch.save({"model": model.state_dict(), "step": step}, folder / f"step-{step}.pt")
            if step == 1:
                arm()

    def load(self, path):
        state = torch.load(path)
        return [state["step"], *values(state["model"].values())]


class Distributed:
    """FSDP2, on two ranks."""

    ranks = 2

    def model(self):
        dist.init_process_group("gloo")
        return fully_shard(torch.nn.Linear(64, 64), mesh=init_device_mesh("cpu", (2,)))

    def save(self, state, folder):
        dcp.save(state, checkpoint_id=folder / f"step-{state['step']}")

    def train(self, folder, arm):
        model = self.model()
        for step in (1, 2):
            self.save({"model": fill(model, step).state_dict(), "step": step}, folder)
            if step == 1:
                arm()

    def load(self, path):
        state = {"model": self.model().state_dict(), "step": 0}
        dcp.load(state, checkpoint_id=path)
        return [state["step"], *values(state["model"].values())]


class DistributedAsync(Distributed):
    def save(self, state, folder):
        dcp.async_save(state, checkpoint_id=folder / f"step-{state['step']}").result()


class DistributedInPlace(Distributed):
    overwrites = True

    def save(self, state, folder):
        dcp.save(state, checkpoint_id=folder / "last")
