"""Train as a PyTorchJob that waits its turn in a Kueue queue.

While it waits, the task holds no worker, and its Training tab gives Kueue's reason. If a job of higher priority
preempts it, it goes back into the queue and then resumes from its last checkpoint, at the cost of no retry.
"""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_zernel import ZernelTrainOperator, targets

CLUSTER: dict = {"conn_id": "gpu_cluster", "namespace": "ml", "cpu": 16, "memory": "64Gi"}
IMAGE = "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime"
GPUS_PER_NODE = 4
MODELS = "pvc:models"

with DAG("queued_pytorchjob", schedule=None, params={"steps": 5000}, tags=["zernel"]):
    ZernelTrainOperator(
        task_id="train",
        code="waves",
        script="train.py",
        args=["--steps", "{{ params.steps }}", "--out", "{checkpoint_dir}"],
        checkpoint_dir="/models/{{ dag.dag_id }}/{{ run_id | replace(':', '') }}",
        image=IMAGE,
        nodes=2,
        gpus_per_node=GPUS_PER_NODE,
        queue_timeout=timedelta(hours=12),
        run_timeout=timedelta(hours=4),  # time in the queue does not count
        target=targets.kubernetes(**CLUSTER, kind="PyTorchJob", kueue_queue="research", volumes={"/models": MODELS}),
    )
