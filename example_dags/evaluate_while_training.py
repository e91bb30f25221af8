"""Evaluate checkpoints while training goes on, and stop the job if one of them is bad.

The first task only submits. Each round then waits for a checkpoint that is newer than the last round's, and is
skipped if the job has finished without one. The teardown frees the nodes however the run ends. A job that no task
waits for is not restarted after a fault.
"""

from airflow.sdk import DAG, TaskGroup, task

from airflow_zernel import ZernelCancelOperator, ZernelJobSensor, ZernelTrainOperator, targets

TARGET = targets.ssh("gpu_pool", hosts="gpu1,gpu2,gpu3", python="~/venvs/torch/bin/python")
MODELS = "/mnt/models"  # a folder that the hosts share
ROUNDS = 3


@task
def judge(evaluation, params):
    if evaluation["loss"] is None or evaluation["loss"] > params["worst_loss"]:  # a NaN arrives as None
        raise ValueError(f"At step {evaluation['step']}, the held-out loss is {evaluation['loss']}.")


with DAG("evaluate_while_training", schedule=None, params={"steps": 200_000, "worst_loss": 0.1}, tags=["zernel"]):
    start = ZernelTrainOperator(
        task_id="start",
        code="waves",
        script="train.py",
        args=["--steps", "{{ params.steps }}", "--out", "{checkpoint_dir}"],
        checkpoint_dir=MODELS + "/{{ run_id | replace(':', '') }}",
        wait_for_completion=False,
        target=TARGET,
    )
    job, last, known = start.output["job"], start, None

    for number in range(1, ROUNDS + 1):
        with TaskGroup(f"round_{number}") as this_round:
            saved = ZernelJobSensor(
                task_id="saved", job=job, until="checkpoint", after=known, deferrable=True, target=TARGET
            )
            known = saved.output["checkpoint"]
            evaluate = ZernelTrainOperator(
                task_id="evaluate", code="waves", script="evaluate.py", args=[known], launcher="direct", target=TARGET
            )
            judge(evaluate.output["result"])
        last = last >> this_round

    finished = ZernelJobSensor(
        task_id="finished",
        job="{{ ti.xcom_pull('start', key='job') }}",  # a task that follows a setup directly must be all_success
        trigger_rule="none_failed",
        deferrable=True,
        target=TARGET,
    )
    stop = ZernelCancelOperator(task_id="stop", job=job, target=TARGET)
    last >> finished >> stop.as_teardown(setups=start)
