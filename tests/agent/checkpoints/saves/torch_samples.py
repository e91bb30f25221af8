"""Write the samples of PyTorch's formats into the current folder."""

import io

import numpy
import torch
import torch.distributed.checkpoint as dcp

shared = torch.ones(1000)
state = {"0": "1", "model": {str(n): torch.ones(3) for n in range(300)}, "tied": [shared, shared[1:]], "step": 7}
torch.save(state, "whole.pt")
torch.save(state, "protocol-4.pt", pickle_protocol=4)
torch.save({"step": 7}, "no-tensors.pt")
torch.save({"weight": torch.ones(3)}, "small.pt")
torch.save({"weight": torch.ones(3)}, "old-format.pkl", _use_new_zipfile_serialization=False)
torch.save({"array": numpy.ones(5_000_000), "param_groups": [], "weight": shared}, "large-pickle.pt", pickle_protocol=4)
torch.save({"step": 7}, inner := io.BytesIO())
torch.save({"inner": torch.tensor(list(inner.getvalue()), dtype=torch.uint8)}, "nested.pt")
numpy.savez("arrays.npz", first=numpy.ones(9), second=numpy.ones(9))

# Two shards, in which the first and the last item have the same size.
equal = {name: torch.ones(1000) for name in "abcdef"}
dcp.save(equal, storage_writer=dcp.FileSystemWriter("distributed", thread_count=2))
dcp.save({"model": equal, "optimizer_0": equal}, checkpoint_id="keys-of-lightning")
dcp.save({"common_state/shard_0_1": 1, **equal}, checkpoint_id="keys-of-megatron")


class Interrupting:
    def __init__(self, writer):
        self.writer = writer

    def write_record(self, name, *rest):
        if name == "data/300":
            raise SystemExit("as from a handler of SIGTERM")
        self.writer.write_record(name, *rest)


save = torch.serialization._save
torch.serialization._save = lambda state, writer, *rest: save(state, Interrupting(writer), *rest)
try:
    torch.save(state, "interrupted.pt")
except SystemExit:
    torch.serialization._save = save
torch.serialization.set_crc32_options(False)
torch.save(state, "no-checksums.pt")
