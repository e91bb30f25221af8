"""The split deployments are as split as the other tests take them to be, shown with Airflow's own operators."""

import secrets

import pytest

from tests.support.airflow.deployments import on_airflow
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

LOOKING = """
    from airflow.sdk import DAG, BaseOperator
    from looking import LookingTrigger, look

    class Look(BaseOperator):
        def execute(self, context):
            print("the worker speaks")
            self.defer(trigger=LookingTrigger({gate!r}, __file__, {secret!r}), method_name="compare")

        def compare(self, context, event):
            return dict(triggerer=event, worker=look(__file__, {secret!r}))

    with DAG(DAG_ID):
        Look(task_id="look")
"""


def start_looking(airflow, gate):
    secret = airflow.secrets.add_variable(f"word_{secrets.token_hex(4)}", "kept")
    task = airflow.write_dag(LOOKING.format(gate=str(gate), secret=secret)).trigger().task("look")
    return task.wait_for_log("the trigger speaks")


@on_airflow("split", "split-s3")
def test_the_parts_share_no_disk_and_the_log_page_has_only_what_airflow_can_fetch(airflow, tmp_path):
    task = start_looking(airflow, tmp_path / "gate")
    wait_until(lambda: "the trigger speaks" in task.log_page(), "the triggerer to serve its log", interval=2)
    (tmp_path / "gate").touch()

    seen = task.wait("success").xcom()
    assert seen["worker"] == {"dag_file": True, "logs": ["attempt=1.log"], "secret": "kept"}
    assert (seen["triggerer"]["dag_file"], seen["triggerer"]["secret"]) == (False, "kept")
    assert "attempt=1.log" not in seen["triggerer"]["logs"]
    assert [task.log().count(f"the {part} speaks") for part in ("worker", "trigger")] == [1, 1]
    assert "the worker speaks" in task.log_page()
    if airflow.store:
        wait_until(lambda: "the trigger speaks" in task.log_page(), "the trigger's log in the store", interval=2)
        assert "s3://logs/" in task.log_page()
    else:
        assert "the trigger speaks" not in task.log_page()


@pytest.mark.exclusive
@on_airflow("split")
def test_the_secrets_backend_can_be_off_for_one_part(airflow, tmp_path):
    task = start_looking(airflow, tmp_path / "gate")
    airflow.secrets.off("triggerer")
    (tmp_path / "gate").touch()

    assert {part: seen["secret"] for part, seen in task.wait().xcom().items()} == {"worker": "kept", "triggerer": None}


@pytest.mark.exclusive
@on_airflow("split")
def test_the_api_server_comes_back_and_a_triggerer_takes_other_variables(airflow):
    airflow.api_server.stop()
    assert not airflow.api_server.processes()
    airflow.api_server.start()
    assert airflow.api("GET", "/version")["version"]

    airflow.triggerer.stop()
    airflow.triggerer.start(env={"ONLY_HERE": "1"})
    assert airflow.triggerer.processes()[0].environ()["ONLY_HERE"] == "1"


def test_a_deployment_of_ones_own_has_its_settings(own_airflow):
    airflow = own_airflow({"core": {"multi_team": True}})
    assert airflow.http.get("/ui/config").json()["multi_team"] is True
