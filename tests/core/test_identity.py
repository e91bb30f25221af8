import re

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_zernel.core.identity import Task
from tests.support.records import TASK


@settings(derandomize=True, deadline=None)
@given(dag_id=st.text(min_size=1), task_id=st.text(min_size=1))
def test_any_task_has_a_valid_name(dag_id, task_id):
    slot = Task(deployment="d", dag_id=dag_id, task_id=task_id, run_id="r").slot
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,47}", f"{slot}-99999")


def test_every_part_of_a_tasks_identity_changes_its_slot():
    changes = {"deployment": "staging", "dag_id": "DAG", "task_id": "train_", "run_id": "other", "map_index": 0}
    assert len({TASK.slot, *(TASK.replace(**{name: value}).slot for name, value in changes.items())}) == 6
