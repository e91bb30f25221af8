"""The two places where the soak runs: their faults, and a bare launch with no provider."""

import secrets
import shlex
import shutil
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from airflow_zernel import targets
from tests.support import bed
from tests.support.nodes import Nodes
from tests.support.waiting import wait_until

SCRIPT = Path(__file__).with_name("train.py")
LOST_AFTER, STOP_GRACE = 5, 1
# `aim(folder, node)` gets ready, and returns what strikes. A strike may return a repair, for when training goes on.
# A silence leaves a node that cannot be asked, so the provider waits, on purpose, until it cannot write any more.
Fault = namedtuple("Fault", "kind name aim")
Step = namedtuple("Step", "born number at")


class Folder:
    """One run of the script, on the disk that every node has as /mnt."""

    def __init__(self):
        name = secrets.token_hex(4)
        self.here, self.there = bed.state() / "shared" / name, f"/mnt/{name}"
        self.here.mkdir()
        self.here.chmod(0o777)
        shutil.copy(SCRIPT, self.here)

    def steps(self):
        text = (self.here / "steps").read_text() if (self.here / "steps").exists() else ""
        return [Step(*map(float, line.split())) for line in text.rpartition("\n")[0].splitlines()]

    def weights(self):
        return [(self.here / f"weights-{rank}").read_text() for rank in (0, 1)]

    def rank(self, number):
        """The process, as the machine that holds the test bed sees it."""
        running = (each for each in psutil.process_iter(["cmdline"]) if self.there in (each.info["cmdline"] or ()))
        return next(each for each in running if each.environ().get("RANK") == str(number))

    def agent(self, node):
        return next(each for each in self.rank(node).parents() if each.cmdline()[2:3] == ["run"])


def bare_command(folder, node, address, steps):
    """With no launcher, like the job: torchrun's own start would add to both sides, and flatter the comparison."""
    meeting = ["WORLD_SIZE=2", f"RANK={node}", f"MASTER_ADDR={address}", "MASTER_PORT=29777"]
    return ["env", *meeting, str(bed.TRAIN_PYTHON), f"{folder.there}/train.py", folder.there, f"--steps={steps}"]


class Arena:
    def faults(self):
        return [
            Fault("Crash", "a node's processes killed", lambda folder, node: folder.agent(node).kill),
            Fault("Crash", "a GPU error's text", lambda folder, node: (folder.here / f"ecc-{node}").touch),
            Fault("Crash", "killed in the middle of a save", self._aim_at_a_save),
        ]

    def _aim_at_a_save(self, folder, node):
        (folder.here / "save-slowly").touch()
        wait_until((folder.here / "half-saved").exists, "a half-written checkpoint", 120, 0.02)
        (folder.here / "half-saved").unlink()
        return folder.agent(0).kill


class HostArena(Arena):
    name = "Hosts"

    def __init__(self, hosts):
        self._hosts = hosts
        options = {"hosts": hosts.names, "python": hosts.python, "lost_after": LOST_AFTER}
        self.arguments = {"target": targets.ssh(hosts.conn_id, **options)}

    def faults(self):
        return [
            *super().faults(),
            Fault("Eviction", "SIGTERM, as at a shutdown", lambda folder, node: folder.agent(node).terminate),
            Fault("Silence", "power cut", lambda folder, node: partial(self._cut_power, self._host(folder, node))),
            Fault("Silence", "partition", lambda folder, node: partial(self._isolate, self._host(folder, node))),
        ]

    def launch_bare(self, folder, steps):
        hosts, address = self._hosts.names[:2], self._hosts.address(self._hosts.names[0])

        def run(node):
            command = shlex.join(bare_command(folder, node, address, steps))
            self._hosts.run(hosts[node], f"GLOO_SOCKET_IFNAME={self._hosts.interface} {command}", timeout=600)

        with ThreadPoolExecutor() as pool:
            list(pool.map(run, (0, 1)))

    def _host(self, folder, node):
        address = folder.agent(node).environ()["SSH_CONNECTION"].split()[2]
        return next(name for name in self._hosts.names if self._hosts.address(name) == address)

    def _cut_power(self, host):
        self._hosts.power_off(host)
        return lambda: self._hosts.power_on(host)

    def _isolate(self, host):
        self._hosts.isolate(host)
        return self._hosts.heal


class PodArena(Arena):
    name = "Pods"

    def __init__(self, cluster, namespace):
        self._cluster, self._namespace, self._nodes = cluster, namespace, Nodes(cluster)
        options = {"kind": "Job", "volumes": {"/mnt": f"host:{cluster.shared_host_path}"}, "lost_after": LOST_AFTER}
        self.arguments = {
            "target": targets.kubernetes(cluster.conn_id, namespace=namespace, **options),
            "image": cluster.image,
        }

    def faults(self):
        def at_the_pod(strike):
            return lambda folder, node: partial(strike, self._pod(node)["metadata"]["name"], self._namespace)

        def at_the_node(strike, repair):
            def hit(name):
                strike(name)
                return partial(repair, name)

            return lambda folder, node: partial(hit, self._pod(node)["spec"]["nodeName"])

        nodes = self._nodes
        drain = partial(nodes.drain, namespace=self._namespace)
        return [
            *super().faults(),
            Fault("Eviction", "pod evicted", at_the_pod(self._cluster.evict)),
            Fault("Eviction", "pod deleted", at_the_pod(partial(self._cluster.delete, "Pod"))),
            Fault("Silence", "pod deleted by force", at_the_pod(self._delete_by_force)),
            Fault("Eviction", "node drained", at_the_node(drain, nodes.uncordon)),
            Fault("Silence", "power cut", at_the_node(nodes.power_off, nodes.power_on)),
            Fault("Silence", "partition", at_the_node(nodes.unplug, nodes.plug)),
            Fault("Silence", "node reclaimed", at_the_node(nodes.reclaim, nodes.power_on)),
            Fault("Silence", "node rebooted", at_the_node(nodes.reboot, nodes.power_on)),
        ]

    def launch_bare(self, folder, steps):
        name = f"bare-{secrets.token_hex(3)}"
        container = {
            "name": "train",
            "image": self._cluster.image,
            "command": bare_command(folder, "$(JOB_COMPLETION_INDEX)", f"{name}-0.{name}", steps),
            "volumeMounts": [{"name": "shared", "mountPath": "/mnt"}],
        }
        volume = {"name": "shared", "hostPath": {"path": str(self._cluster.shared_host_path)}}
        pod = {"containers": [container], "volumes": [volume], "restartPolicy": "Never", "subdomain": name}
        service = {"clusterIP": "None", "selector": {"job-name": name}, "publishNotReadyAddresses": True}
        job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": {"spec": pod}}
        for version, kind, spec in (("v1", "Service", service), ("batch/v1", "Job", job)):
            manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
            self._cluster.create(manifest, self._namespace)
        wait_until(
            lambda: self._cluster.get("Job", name, self._namespace)["status"].get("succeeded") == 2, name, 600, 0.5
        )
        self._cluster.delete("Job", name, self._namespace)

    def _delete_by_force(self, pod, namespace):
        self._cluster.delete("Pod", pod, namespace, gracePeriodSeconds=0)

    def _pod(self, node):
        selector = f"airflow-zernel/job,batch.kubernetes.io/job-completion-index={node}"
        pods = self._cluster.list("Pod", self._namespace, selector)
        return max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])
