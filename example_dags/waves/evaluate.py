import sys

import model
import torch

from airflow_zernel import training

saved = torch.load(sys.argv[1], map_location="cpu")
network = model.build()
network.load_state_dict(saved["network"])
training.result(step=saved["step"], loss=model.loss(network, seed=0, size=4096).item())
