"""A split Airflow with KubernetesExecutor: each task runs in a pod of the test bed, and its log outlives it in S3."""

import json
import sys
from types import MappingProxyType

from tests.support import workspace
from tests.support.airflow.split import SplitAirflow

MACHINE = "10.77.0.1"  # As the bed's pods reach it.
# What a pod is not told: it has no database, and asks the API server for secrets.
WITHHELD = ("AIRFLOW__DATABASE__", "AIRFLOW__SECRETS__", "AIRFLOW__API", "AIRFLOW__CORE__SIMPLE_AUTH")


class KubernetesAirflow(SplitAirflow):
    """The bed's image has no Airflow, so its pods mount this environment's."""

    address = MACHINE
    commands = MappingProxyType({part: words for part, words in SplitAirflow.commands.items() if part != "worker"})

    def __init__(self, prefix, cluster, namespace):
        super().__init__(prefix, remote_logging=True)
        self._cluster, self._namespace = cluster, namespace
        self._template = workspace.folder(f"{prefix}executor") / "pod.yaml"

    def start_services(self):
        self._template.write_text(json.dumps(self._worker_pod()))
        super().start_services()

    def _start_executor(self):
        options = {
            "config_file": self._cluster.kubeconfig,
            "delete_worker_pods_on_failure": False,
            "in_cluster": False,
            "namespace": self._namespace,
            "pod_template_file": self._template,
        }
        return {"core": {"executor": "KubernetesExecutor"}, "kubernetes_executor": options}

    def _worker_pod(self):
        variables = {
            name: value
            for name, value in self.env.items()
            if name.startswith(("AIRFLOW_", "AWS_EC2_")) and not name.startswith(WITHHELD)
        }
        variables |= {"AIRFLOW__CORE__EXECUTOR": "LocalExecutor", "PATH": f"{self._programs}:/usr/bin"}
        folders = {sys.base_prefix, sys.prefix, workspace.CHECKOUT, self.dags_folder, self._cluster.kubeconfig.parent}
        volumes = {f"folder-{n}": folder for n, folder in enumerate(sorted(map(str, folders)))}
        container = {
            "name": "base",
            "image": self._cluster.image,
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "volumeMounts": [{"name": name, "mountPath": path, "readOnly": True} for name, path in volumes.items()],
        }
        spec = {
            "containers": [container],
            "restartPolicy": "Never",
            "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in volumes.items()],
        }
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "worker"}, "spec": spec}
