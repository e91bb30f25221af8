"""What the ranks do: `train.py TASK DEVICE [ARGUMENT]`. Each task imports PyTorch itself, since two prepare first."""

import datetime
import json
import os
import signal
import subprocess
import sys
import threading
import time

HOLD_SECONDS = 300


def describe(device):
    import torch

    print(json.dumps({"version": torch.__version__, "cards": _cards(torch)}))


def hold(device):
    import torch

    kept = torch.ones(1, device=device)
    _hold(cards=list(_cards(torch)), value=kept.item())


def train(device):
    import torch

    from airflow_zernel import training

    _join(torch, device)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    losses = []
    for step in range(1, 21):
        losses.append(_step(torch, model, device))
        torch.distributed.all_reduce(losses[-1])
        training.report(step=step, loss=losses[-1].item())
    training.result(backend=torch.distributed.get_backend(), first_loss=losses[0].item())
    torch.distributed.destroy_process_group()


def fail_in_rank_1(device):
    import torch

    _join(torch, device)
    if torch.distributed.get_rank() == 1:
        raise KeyError("label")
    _add_up(torch, device)


def keep_rank_0_waiting(device):
    import torch

    _join(torch, device)
    torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    if torch.distributed.get_rank() == 1:
        load_batch()
    _add_up(torch, device)


def load_batch():
    threading.Event().wait(HOLD_SECONDS)


def compute(device, mebibytes):
    import torch

    held = torch.ones(int(mebibytes) * 2**20, dtype=torch.uint8, device=device)
    matrix, until = torch.ones(4096, 4096, device=device), time.monotonic() + HOLD_SECONDS
    while time.monotonic() < until:
        (matrix @ matrix + held[0]).sum().item()


def exhaust_memory(device):
    import torch

    size = 2 * torch.cuda.get_device_properties(0).total_memory if device == "cuda" else 2**60
    torch.empty(size, dtype=torch.uint8, device=device)


def use_bad_index(device):
    import torch

    print(torch.ones(4, device=device)[torch.tensor([99], device=device)].item())


def hang(device):
    # A slow start must not count as the stall. A thread could not print while a library loads.
    with subprocess.Popen(["sh", "-c", "while echo starting; do sleep 0.5; done"]) as chatter:
        try:
            import torch

            if device == "cuda":
                torch.ones(1, device=device).item()
                torch.cuda._sleep(10**11)  # a kernel that spins for that many cycles: about a minute
        finally:
            chatter.kill()
    wait_in_vain(torch, device)


def wait_in_vain(torch, device):
    if device == "cuda":
        torch.cuda.synchronize()
    else:
        threading.Event().wait(HOLD_SECONDS)


def resist(device, mebibytes):
    """Hold memory in the rank, and in a child of another session. Both ignore SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    import torch

    ready, tell_ready = os.pipe()
    if not (child := os.fork()):  # before CUDA starts, which does not survive a fork
        os.setsid()
    kept = torch.ones(int(mebibytes) * 2**20 if device == "cuda" else 1, dtype=torch.uint8, device=device)
    kept[0].item()
    if child:
        os.close(tell_ready)
        assert os.read(ready, 1), "the child has ended"
        _hold(pids=[os.getpid(), child])
    else:
        os.write(tell_ready, b"1")
        time.sleep(HOLD_SECONDS)


def save_and_resume(device):
    """The first start saves at step 10, and goes on to show what an undisturbed run ends with."""
    import torch

    from airflow_zernel import training

    random = torch.cuda if device == "cuda" else torch
    torch.manual_seed(0)
    model, saved = torch.nn.Linear(8, 1).to(device), {"step": 0}
    if path := training.resume_from():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        random.set_rng_state(saved["random"])
    for step in range(saved["step"] + 1, 21):
        _step(torch, model, device)
        if step == 10:
            os.makedirs(folder := os.environ["ZERNEL_CHECKPOINT_DIR"], exist_ok=True)
            state = {"step": step, "model": model.state_dict(), "random": random.get_rng_state()}
            torch.save(state, os.path.join(folder, "step_10.pt"))
    if path:
        loaded_on = saved["model"]["weight"].device.type
        training.result(first_step=saved["step"] + 1, loaded_on=loaded_on, weights=model.weight.tolist())
    else:
        _hold(weights=model.weight.tolist())


def _join(torch, device):
    """NCCL refuses two ranks on one card, unless it takes them to be on different hosts. It then uses sockets."""
    os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
    torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    assert _add_up(torch, device) == torch.distributed.get_world_size()


def _add_up(torch, device):
    torch.distributed.all_reduce(total := torch.ones(1, device=device))
    return total.item()


def _step(torch, model, device):
    """One step of gradient descent. `torch.optim` would take seconds to import."""
    inputs = torch.randn(64, 8, device=device)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.05 * parameter.grad
    return loss.detach()


def _cards(torch):
    """The names of the cards that PyTorch sees, by their UUIDs as nvidia-smi writes them."""
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
    return {f"GPU-{str(card.uuid).removeprefix('GPU-')}": card.name for card in cards}


def _hold(**facts):
    print(f"holding: {json.dumps(facts)}")
    time.sleep(HOLD_SECONDS)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
