"""Keeps the developer's own Airflow, cluster and SSH agent out of the tests' reach."""

import os

from tests.support import workspace

FOREIGN = ("AIRFLOW_", "KUBERNETES_", "SSH_AUTH_SOCK")


def isolate():
    for name in [name for name in os.environ if name.startswith(FOREIGN)]:
        del os.environ[name]
    # Unset, it would mean ~/.kube/config.
    os.environ["KUBECONFIG"] = str(workspace.root() / "no-kubeconfig")
    os.environ["AIRFLOW_HOME"] = str(workspace.folder(f"airflow-in-process-{os.getpid()}"))
    os.environ["AIRFLOW__CORE__LOAD_EXAMPLES"] = "False"
