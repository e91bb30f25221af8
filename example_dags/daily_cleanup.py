"""Each day, stop and remove what finished tasks have left behind, with one task for each target.

It does what `airflow-zernel gc --yes` does, so it suits a managed Airflow, which has no shell. It is safe beside
training: a job is touched only if its own task has ended.
"""

from datetime import datetime, timedelta

from airflow.sdk import DAG

from airflow_zernel import ZernelCleanupOperator, targets

POOL = targets.ssh("gpu_pool", hosts="gpu1,gpu2,gpu3", python="~/venvs/torch/bin/python")
CLUSTER = targets.kubernetes("gpu_cluster", namespace="training")

with DAG("daily_cleanup", schedule="@daily", start_date=datetime(2026, 1, 1), catchup=False, tags=["zernel"]):
    for name, target in {"pool": POOL, "cluster": CLUSTER}.items():
        ZernelCleanupOperator(task_id=name, target=target, retries=1, execution_timeout=timedelta(hours=1))
