"""An Airflow with `[core] multi_team`. One test has all its cases, since the deployment is slow to start."""

import pytest
from airflow.sdk.api.datamodels._generated import DagRun

from airflow_zernel.bridge.identity import DEPLOYMENT_VARIABLE
from tests.lifecycle.jobs import GatedJob
from tests.lifecycle.test_managed import clean_up, orphan
from tests.support.sites import Ssh

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(1200),
    pytest.mark.skipif("team_name" not in DagRun.model_fields, reason="needs the teams of Airflow 3.3"),
]


@pytest.fixture
def airflow(own_airflow):
    """All DAGs belong to the team `vision`. A bundle's settings can name only a team that exists, so SQL does it."""
    airflow = own_airflow({"core": {"multi_team": True}}, split=True)
    airflow.sql("INSERT INTO team (name) VALUES ('vision'), ('speech')")
    airflow.sql("INSERT INTO dag_bundle (name, active) VALUES ('of-speech', true)")
    owners = "('dags-folder', 'vision'), ('of-speech', 'speech')"
    airflow.sql(f"INSERT INTO dag_bundle_team (dag_bundle_name, team_name) VALUES {owners}")
    return airflow


def test_a_team_is_refused_by_name_until_there_is_an_id_and_then_works(airflow, hosts):
    def new_job():
        return GatedJob(airflow, Ssh(hosts))

    refused = new_job().trigger()
    diagnosis = refused.task.wait("failed").xcom("diagnosis")
    assert (diagnosis["cause"], "[core] multi_team" in diagnosis["message"]) == ("bad_spec", True)
    assert airflow.sql("SELECT key FROM variable") == refused.site.live() == []

    airflow.add_variable(DEPLOYMENT_VARIABLE, "production")
    own = {"conn_id": airflow.add_connection("of_vision", team_name="vision", **hosts.connection())}

    without_a_triggerer = new_job().trigger(target=own).wait_until_training()
    assert without_a_triggerer.finish() == 1
    assert "this task waits on its worker" in without_a_triggerer.task.log()

    of_vision = [*airflow.commands["second-triggerer"], "--team-name", "vision"]
    airflow.commands = {**airflow.commands, "second-triggerer": of_vision}
    wait_until_up = airflow.second_triggerer.launch()
    wait_until_up()
    deferred, taken_over = new_job().trigger(deferrable=True), new_job().trigger(target=own, deferrable=True)
    deferred.wait_until_training().task.wait("deferred")
    assert deferred.finish() == 1
    assert "[rank 1] started by try 1" in deferred.task.log_page()
    taken_over.task.wait_for_log("This worker takes over", timeout=300)
    assert taken_over.finish() == 1

    ours = new_job()
    theirs = GatedJob(airflow, ours.site)
    slots = [orphan(ours), orphan(theirs)]
    airflow.sql("UPDATE dag SET bundle_name = 'of-speech' WHERE dag_id = :id", id=theirs.dag.dag_id)
    cleanup = clean_up(ours).wait("success")
    assert [row["job"] for row in cleanup.xcom()] == slots[:1]
    assert f"Job {slots[1]} is another team's" in cleanup.log()
    ours.site.open_gate()
