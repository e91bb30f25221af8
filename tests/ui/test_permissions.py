"""Who may read the Training tab's data, under the real FAB auth manager."""

import secrets
from types import SimpleNamespace

import httpx
import pytest

from tests.support.airflow.deployments import on_airflow

pytestmark = on_airflow("split")

NEEDED = ("DAG Runs", "Task Instances", "XComs")
DAG = """
    from airflow.sdk import DAG
    from airflow_zernel import ZernelTrainOperator, targets

    with DAG(DAG_ID, access_control={access!r}):
        ZernelTrainOperator(task_id="train", command="true", target=targets.local())
"""


def new_user(airflow, resources):
    """Return a user who may read these resources, with a role of the same name, and their client."""
    name, password = f"user_{secrets.token_hex(4)}", secrets.token_hex(8)
    rights = [{"action": {"name": "can_read"}, "resource": {"name": resource}} for resource in resources]
    airflow.http.post("/auth/fab/v1/roles", json={"name": name, "actions": rights}).raise_for_status()
    user = {"username": name, "first_name": name, "last_name": name, "email": f"{name}@example.invalid"}
    airflow.http.post(
        "/auth/fab/v1/users", json={**user, "password": password, "roles": [{"name": name}]}
    ).raise_for_status()
    return SimpleNamespace(role=name, http=airflow.log_in(name, password))


def ask_every_route(client, dag_id, /, **query):
    """Return each route's answer, by the last word of its path."""
    from airflow_zernel.ui.routes import api

    urls = [f"/zernel{route.path}".format(dag_id=dag_id) for route in api.routes]
    query = {"run_id": "same_in_both", "task_id": "train", **query}
    return {url.rpartition("/")[2]: client.get(url, params=query) for url in urls}


def statuses(answers):
    return {answer.status_code for answer in answers.values()}


def test_a_user_who_may_see_one_dag_gets_its_data_and_no_others(airflow):
    user = new_user(airflow, NEEDED)
    own, other = (airflow.write_dag(DAG.format(access=access)) for access in ({user.role: {"can_read"}}, None))
    runs = [dag.trigger(run_id="same_in_both") for dag in (own, other)]
    own_job, other_job = (run.wait().task("train").xcom("job") for run in runs)

    answers = ask_every_route(user.http, own.dag_id)
    assert statuses(answers) == {200}
    assert answers["view"].json()["view"]["job"] == own_job
    assert [(run["run_id"], run["state"]) for run in answers["runs"].json()] == [("same_in_both", "succeeded")]

    assert statuses(ask_every_route(user.http, other.dag_id)) == {403}
    assert statuses(ask_every_route(user.http, "no_such_dag")) == {403}
    assert other_job in ask_every_route(airflow.http, other.dag_id)["view"].text

    # The page's own address has the DAG's id in its query. On these routes only the path counts.
    for in_path, in_query, status in [(other, own, 403), (own, other, 200)]:
        answers = ask_every_route(user.http, in_path.dag_id, dag_id=in_query.dag_id)
        assert statuses(answers) == {status}
        assert not any(other_job in answer.text for answer in answers.values())

    # To Airflow's permission check, this id means "any DAG".
    answers = ask_every_route(user.http, "~")
    assert (answers["view"].status_code, answers["runs"].json()) == (404, [])


@pytest.mark.parametrize("lacking", NEEDED)
def test_the_right_to_see_every_dag_is_not_enough(airflow, lacking):
    user = new_user(airflow, {"DAGs", *NEEDED} - {lacking})
    assert statuses(ask_every_route(user.http, "any")) == {403}


def test_a_request_with_no_login_gets_the_empty_page_and_no_data(airflow):
    with httpx.Client(base_url=airflow.url, trust_env=False, timeout=60) as anonymous:
        assert statuses(ask_every_route(anonymous, "any")) == {401}
        assert anonymous.get("/zernel/").status_code == 200
