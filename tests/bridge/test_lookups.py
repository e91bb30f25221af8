"""A connection or a Variable that cannot be fetched is never taken for one that does not exist."""

import pytest
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import comms

from airflow_zernel.bridge.connections import default_cluster, lookups, secrets
from airflow_zernel.core.errors import BadSpec, Unreachable, known_to_exist
from tests.agent.test_nodes import WAIT
from tests.support.sites import JOB, on

LOOKUPS = pytest.mark.parametrize("reference", ["var:absent", "conn:absent/password"])


class Vault:
    """A stand-in for a secrets backend that is down."""

    def get_variable(self, **arguments):
        raise ConnectionError("https://vault.invalid/?token=s3cr3t")

    get_connection = get_variable


@LOOKUPS
def test_what_nobody_has_is_a_mistake_in_a_new_job_and_an_outage_in_a_running_one(runner, reference):
    with pytest.raises(BadSpec, match=r"there is no (Variable|connection) 'absent'"):
        secrets.resolve({"TOKEN": reference})
    with pytest.raises(Unreachable, match="A secrets backend may be down"), known_to_exist():
        secrets.resolve({"TOKEN": reference})


@LOOKUPS
def test_a_backend_that_is_down_is_named_without_its_error_s_text(runner, monkeypatch, reference):
    monkeypatch.setattr(lookups, "ensure_secrets_backend_loaded", lambda: [Vault()])
    with pytest.raises(Unreachable, match=r"'absent': Vault fails with ConnectionError\.$"):
        secrets.resolve({"TOKEN": reference})


@LOOKUPS
def test_an_api_server_that_is_down_is_named(runner, monkeypatch, reference):
    monkeypatch.setattr(runner, "send", lambda message: comms.ErrorResponse(error=ErrorType.API_SERVER_ERROR))
    with pytest.raises(Unreachable, match="API server did not return the"):
        secrets.resolve({"TOKEN": reference})


def test_with_no_default_connection_the_machine_s_own_cluster_is_meant(runner):
    assert default_cluster.connection().extra_dejson == {}
    assert runner.variables == {}


@on(JOB)
@pytest.mark.parametrize("found", ["nothing", "the empty one of Airflow's database"])
def test_a_retry_waits_for_the_default_connection_rather_than_use_another_cluster(runner, site, cluster, found):
    runner.add_connection("kubernetes_default", **cluster.connection())
    arguments = site.arguments(conn_id="kubernetes_default")
    first = runner.start(WAIT, args=[site.gate], launcher="direct", retries=1, **arguments)
    first.wait_for_log("] waiting").drain().wait()

    del runner.connections["kubernetes_default"]
    if found != "nothing":
        runner.add_connection("kubernetes_default", "kubernetes")
    retry = first.retry().wait_for_log("Waiting: Airflow does not return the connection 'kubernetes_default'")
    runner.add_connection("kubernetes_default", **cluster.connection())
    retry.wait_for_log("Adopted job")
    site.open_gate()

    assert retry.value["restarts"] == 0
