"""Run a manifest that a team has already: a JAXJob of two workers, with its script in a ConfigMap beside it.

It needs the Kubeflow training operator, and an image with JAX.
"""

from airflow.sdk import DAG

from airflow_zernel import ZernelManifestOperator

PARAMS = {"image": "registry.example.com/jax:1", "steps": 200}

with DAG("jax_manifest", schedule=None, params=PARAMS, tags=["zernel"]) as dag:
    ZernelManifestOperator(
        task_id="train",
        manifest="manifests/jaxjob.yaml",
        conn_id="kubernetes_default",
        run_timeout=3600,
        retries=1,
    )
