"""Where `airflow-zernel` looks for a manifest's job when no flag says."""

import pytest
from airflow.sdk import DAG

from airflow_zernel import ZernelManifestOperator
from airflow_zernel.cli.dags import target_of
from airflow_zernel.core.errors import BadSpec

POD = """
apiVersion: v1
kind: Pod
metadata: {name: fit, namespace: "{{ params.team }}"}
spec: {restartPolicy: Never, containers: [{name: main, image: ranker}]}
"""


@pytest.mark.parametrize(("given", "expected"), [(None, "ml"), ("other", "other")])
def test_in_the_namespace_that_the_job_goes_to(given, expected):
    with DAG("fit", params={"team": "ml"}):
        task = ZernelManifestOperator(task_id="fit", manifest=POD, namespace=given)
    assert target_of(task)["namespace"] == expected


def test_it_says_so_when_it_cannot_know():
    with DAG("fit"):
        task = ZernelManifestOperator.partial(task_id="fit").expand(manifest=[POD])
    with pytest.raises(BadSpec, match="may name another namespace"):
        target_of(task)
