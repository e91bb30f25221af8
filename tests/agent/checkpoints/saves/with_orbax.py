"""Orbax's way to save. See killing.py."""

import numpy as np
import orbax.checkpoint as ocp


class Orbax:
    ranks = 1

    def train(self, folder, arm):
        options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False)
        with ocp.CheckpointManager(folder, options=options) as manager:
            for step in (1, 2):
                manager.save(step, args=ocp.args.StandardSave({"weights": np.full(4, step)}))
                if step == 1:
                    arm()

    def load(self, path):
        folder, _, step = path.rpartition("/")
        with ocp.CheckpointManager(folder) as manager:
            return manager.restore(int(step), args=ocp.args.StandardRestore())["weights"].tolist()
