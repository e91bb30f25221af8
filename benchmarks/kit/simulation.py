"""A handle on the simulated node, for loads that this machine cannot really run."""

import ssl
import sys

import httpx

from airflow_zernel import targets
from benchmarks.kit import kubelet
from tests.support import kube_api, workspace
from tests.support.commands import run_command
from tests.support.daemons import Daemon
from tests.support.waiting import wait_until


class SimulatedNode:
    def __init__(self, cluster):
        self._cluster, self._port = cluster, workspace.free_port()
        self._certificate = certificate = workspace.folder("kubelet") / "kubelet.pem"
        request = f"req -x509 -newkey ed25519 -nodes -subj /CN=kubelet -addext subjectAltName=IP:{kubelet.ADDRESS}"
        run_command("openssl", *request.split(), "-keyout", certificate, "-out", certificate)
        daemon = Daemon("simulated-kubelet")
        daemon.start(sys.executable, "-m", kubelet.__name__, kube_api.socket_path(), str(self._port), certificate)
        daemon.wait_for(lambda: "watching" in daemon.log(), "the simulated kubelet")

    def arguments(self, conn_id, namespace):
        """Those of an operator whose pods land here."""
        template = {"spec": {"nodeName": kubelet.NAME}}
        target = targets.kubernetes(conn_id, namespace=namespace, kind="Job", pod_template=template)
        return {"command": ["simulated"], "image": self._cluster.image, "target": target}

    def wait_for_jobs(self, namespace, pods):
        """Return their names, once this many pods are running."""

        def jobs():
            found = self._cluster.list("Job", namespace)
            return sum(job["status"].get("ready", 0) for job in found) == pods and found

        return [job["metadata"]["name"] for job in wait_until(jobs, f"{pods} simulated pods", 300, 3)]

    def finish(self, namespace, lines):
        """Have each pod print this many lines, and succeed."""
        url, tls = f"https://{kubelet.ADDRESS}:{self._port}", ssl.create_default_context(cafile=self._certificate)
        httpx.post(f"{url}/finish/{namespace}?lines={lines}", verify=tls, trust_env=False).raise_for_status()
