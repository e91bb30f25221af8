"""The script of `airflow-zernel doctor`'s test job. It runs on the nodes: Python 3.8+."""

from __future__ import annotations

import importlib
import platform
import sys


def probe(collectives: str) -> None:
    print(f"Python {platform.python_version()} at {sys.executable}, on {platform.node()}")
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        sys.exit(
            f"{sys.executable} cannot import PyTorch ({error}). Install it there, name another Python with "
            "-o python=PATH, or activate an environment with --setup."
        )
    print(f"PyTorch {torch.__version__}, which sees {torch.cuda.device_count()} GPU(s)")
    if collectives == "nccl" and not torch.cuda.is_available():
        sys.exit("PyTorch cannot use a GPU. Install a build for CUDA that the driver supports: see `nvidia-smi`.")

    torch.distributed.init_process_group(collectives)
    size = torch.distributed.get_world_size()
    total = torch.tensor([torch.distributed.get_rank()], device="cuda" if collectives == "nccl" else "cpu")
    torch.distributed.all_reduce(total)
    if total.item() != sum(range(size)):
        sys.exit(f"The ranks of {size} nodes added up to {total.item()}. Check the network's and the GPUs' health.")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    probe(sys.argv[1])
