from airflow_zernel.core.identity import Attempt, Task
from airflow_zernel.core.record import Record
from airflow_zernel.core.spec import Spec

TASK = Task(deployment="test", dag_id="dag", task_id="train", run_id="run")


def draft(owner=None, **spec):
    return Record(
        task=TASK,
        owner=owner or Attempt(id="1", try_number=1, max_tries=0),
        spec=Spec.from_arguments({"command": ["true"], **spec}),
        target={"type": "local"},
        created_at=0,
        phase_since=0,
    )
