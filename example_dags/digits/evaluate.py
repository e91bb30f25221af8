import sys

import model
import torch

from airflow_zernel import training

network = model.build()
network.load_state_dict(torch.load(sys.argv[1]))
training.result(accuracy=model.accuracy(network, *model.load("held_out.txt")))
