"""Train on two hosts of a pool of three. The third is a spare, which takes over if one of them fails.

`gpu_pool` is an ordinary `ssh` connection, which `airflow-zernel doctor gpu_pool -o hosts=gpu1,gpu2,gpu3` checks.
The job waits until two hosts have free GPUs, so any number of DAGs can share the pool.
"""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_zernel import ZernelTrainOperator, targets

TARGET = targets.ssh("gpu_pool", hosts="gpu1,gpu2,gpu3", python="~/venvs/torch/bin/python")
GPUS_PER_NODE = 8
MODELS = "/mnt/models"  # a folder that the hosts share

with DAG("ssh_pool", schedule=None, params={"steps": 5000}, tags=["zernel"]):
    ZernelTrainOperator(
        task_id="train",
        code="waves",
        script="train.py",
        args=["--steps", "{{ params.steps }}", "--out", "{checkpoint_dir}"],
        checkpoint_dir=MODELS + "/{{ run_id | replace(':', '') }}",
        nodes=2,
        gpus_per_node=GPUS_PER_NODE,
        queue_timeout=timedelta(hours=6),
        stall_timeout=timedelta(minutes=10),
        target=TARGET,
    )
