from airflow_zernel.core.arguments import TrainArguments
from airflow_zernel.core.identity import Attempt, Task
from airflow_zernel.core.record import Record

TASK = Task(deployment="test", dag_id="dag", task_id="train", run_id="run")


def draft(owner=None, **spec):
    return Record(
        task=TASK,
        owner=owner or Attempt(id="1", try_number=1, max_tries=0),
        spec=TrainArguments.from_arguments({"command": ["true"], **spec}).to_spec(),
        target={"type": "local"},
        created_at=0,
        phase_since=0,
    )
