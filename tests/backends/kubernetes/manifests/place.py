"""A test's namespace, and small manifests to run in it."""

from airflow_zernel import ZernelManifestOperator
from tests.support import kube_api
from tests.support.waiting import wait_until

# A shell that is a container's first process ignores SIGTERM unless it has a trap.
FOREVER = "trap 'exit 143' TERM; echo waiting; sleep 600 & wait"
GATED = "echo waiting; until [ -e /tmp/gate ]; do sleep 0.1; done"


def document(api_version, kind, name="mine", **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


class Place:
    def __init__(self, cluster, name, runner):
        self.cluster, self.name, self.runner = cluster, name, runner

    def start(self, manifest, **arguments):
        where = {"conn_id": self.cluster.conn_id, "namespace": self.name}
        return self.runner.start(operator=ZernelManifestOperator, manifest=manifest, **{**where, **arguments})

    def run(self, manifest, **arguments):
        return self.start(manifest, **arguments).wait()

    def template(self, script, container="main", restart="Never", **fields):
        main = {"name": container, "image": self.cluster.image, "command": ["sh", "-c", script], **fields}
        return {"spec": {"restartPolicy": restart, "terminationGracePeriodSeconds": 5, "containers": [main]}}

    def job(self, script, spec=None, **template):
        return document(
            "batch/v1", "Job", spec={"backoffLimit": 0, "template": self.template(script, **template), **(spec or {})}
        )

    def pod(self, script, **template):
        return document("v1", "Pod", **self.template(script, **template))

    def kubeflow(self, kind, prefix, container, **scripts):
        """A role's value is its script, or a number of replicas and their script."""
        roles = {role: given if isinstance(given, tuple) else (1, given) for role, given in scripts.items()}
        specs = {
            role: {"replicas": replicas, "restartPolicy": "Never", "template": self.template(script, container)}
            for role, (replicas, script) in roles.items()
        }
        return document("kubeflow.org/v1", kind, spec={f"{prefix}ReplicaSpecs": specs})

    def list(self, kind, api_version=None):
        return self.cluster.request("GET", kube_api.path(kind, self.name, api_version=api_version))["items"]

    def names(self, kind):
        return sorted(each["metadata"]["name"] for each in self.list(kind))

    def the(self, kind, api_version=None):
        (found,) = wait_until(lambda: self.list(kind, api_version), f"a {kind}")
        return found

    def live_pods(self):
        return [pod["metadata"]["name"] for pod in self.list("Pod") if pod["status"]["phase"] in ("Pending", "Running")]

    def set_status(self, manifest, status):
        """Do what the controller would, of a kind that has none here."""
        kind, version = manifest["kind"], manifest["apiVersion"]
        path = kube_api.path(kind, self.name, self.the(kind, version)["metadata"]["name"], version)
        self.cluster.request("PATCH", f"{path}/status", {"status": status})

    def open_gate(self):
        for pod in self.live_pods():
            self.cluster.kubectl("exec", "-n", self.name, pod, "--", "sh", "-c", ": >/tmp/gate", check=False)

    def wait_until_gone(self, *kinds):
        wait_until(lambda: not any(map(self.list, kinds)), lambda: f"{list(map(self.names, kinds))} to go", timeout=120)
