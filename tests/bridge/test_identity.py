"""A task keeps its deployment id, also while Airflow answers "not found" because a secrets backend is down."""

from types import SimpleNamespace

import pytest
from airflow.sdk.execution_time import comms

from airflow_zernel.bridge import identity
from airflow_zernel.core.errors import BadSpec, Unreachable

NAME = identity.DEPLOYMENT_VARIABLE


class Store(dict):
    """A stand-in for the task state store of Airflow 3.3."""

    def set(self, key, value, retention):
        self[key] = value


@pytest.fixture(autouse=True)
def _no_configured_id(runner, monkeypatch):
    monkeypatch.delenv("AIRFLOW__ZERNEL__DEPLOYMENT_ID")
    monkeypatch.setattr(identity, "SETTLING_SECONDS", 0)


def id_of(*, is_retry=False, is_resumed=False, team=None, **context):
    ti = SimpleNamespace(dag_id="d", task_id="t", run_id="r", map_index=-1)
    context |= {"ti": ti, "dag_run": SimpleNamespace(team_name=team)}
    return identity.own_task(context, is_retry=is_retry, is_resumed=is_resumed).deployment


@pytest.mark.parametrize("later", [{"is_retry": True}, {"is_resumed": True}], ids=["retry", "resumed"])
def test_a_later_run_keeps_its_id_or_makes_none(runner, later):
    runner.variables[NAME], store = "production", Store()
    assert id_of(task_state_store=store) == id_of(**later) == "production"

    runner.variables.clear()

    assert id_of(**later, task_state_store=store) == "production"
    with pytest.raises(Unreachable, match="may have a job under that id"):
        id_of(**later)
    assert runner.variables == {}


def test_a_retry_makes_the_id_if_no_earlier_try_had_one(runner):
    assert id_of(is_retry=True, task_state_store=Store()) == runner.variables[NAME]


def test_a_cleared_task_takes_the_id_that_airflow_has_now(runner):
    runner.variables[NAME], store = "staging", Store({NAME: "production"})
    assert id_of(task_state_store=store) == store[NAME] == "staging"


def test_an_id_that_cannot_be_read_back_is_written_only_once(runner, monkeypatch):
    send, written = runner.send, []
    monkeypatch.setattr(runner, "send", lambda m: written.append(m) if isinstance(m, comms.PutVariable) else send(m))
    with pytest.raises(BadSpec, match=r"cannot read it back. Set \[zernel\] deployment_id"):
        id_of()
    assert len(written) == 1


def test_a_team_makes_no_id_even_if_its_worker_is_not_told_of_teams(runner, monkeypatch):
    with pytest.raises(BadSpec, match="multi_team"):
        id_of(team="vision")
    assert runner.variables == {}
    monkeypatch.setenv("AIRFLOW__ZERNEL__DEPLOYMENT_ID", "production")
    assert id_of(team="vision") == "production"
