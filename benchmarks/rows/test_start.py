"""From the start of `execute` to the first training step on two nodes, beside a launch made by hand."""

import json
import secrets
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import pytest

from benchmarks.kit.dags import OURS, folder_with, on_hosts, on_pods, pod_spec, write_dag
from benchmarks.kit.table import beside, spread
from tests.support import bed
from tests.support.waiting import wait_until


@pytest.fixture
def race(stack, hosts, table, scaled):
    folder = folder_with(hosts, "one_step.py")
    script = f"{folder.there}/one_step.py"

    def stepped(name):
        return float((folder.here / f"{name}.step").read_text())

    def by_hand(launch):
        name, began = f"bare-{secrets.token_hex(3)}", time.time()
        launch(name, script)
        return stepped(name) - began

    def by_airflow(dag):
        name = dag.trigger().wait().run_id
        return stepped(name) - json.loads((folder.here / f"{name}.before").read_text())["wall"]

    def run(place, arguments, tool, launch):
        arguments = {"script": script, "args": ["{{ run_id }}"], "nodes": 2, **arguments}
        dag = write_dag(stack, OURS, arguments, stopwatch=[str(folder.here)])
        by_hand(launch)  # brings PyTorch into the page cache
        bare, ours = zip(*((by_hand(launch), by_airflow(dag)) for _ in range(scaled(3))), strict=True)
        ratio = median(ours) / median(bare)
        figure = f"{spread(ours)}: {ratio:.2f} times"
        table.add(f"`execute` to the first step, 2 {place}", figure, beside({tool: bare}), "1.25 times", ratio <= 1.25)

    return run


def test_start_on_hosts(race, hosts):
    def launch(name, script):
        def run(node):
            command = shlex.join(torchrun(node, hosts.address(hosts.names[0]), script, name))
            hosts.run(hosts.names[node], f"GLOO_SOCKET_IFNAME={hosts.interface} {command}")

        with ThreadPoolExecutor() as pool:
            list(pool.map(run, (0, 1)))

    race("hosts", on_hosts(hosts, 2), "ssh and torchrun", launch)


def test_start_on_pods(race, cluster, namespace):
    def launch(name, script):
        pod = pod_spec(cluster, torchrun("$(JOB_COMPLETION_INDEX)", f"{name}-0.{name}", script, name))
        template = {"spec": {**pod, "subdomain": name}}
        job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": template}
        service = {"clusterIP": "None", "selector": {"job-name": name}, "publishNotReadyAddresses": True}
        items = [
            {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
            for version, kind, spec in (("v1", "Service", service), ("batch/v1", "Job", job))
        ]
        manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        cluster.kubectl("apply", "--namespace", namespace, "-f", "-", input=manifest)
        wait_until(lambda: cluster.get("Job", name, namespace)["status"].get("succeeded") == 2, name, 180, 1)

    race("pods", on_pods(cluster, namespace), "kubectl apply and torchrun", launch)


def torchrun(node, address, *program):
    meeting = ["--nnodes=2", f"--node_rank={node}", f"--master_addr={address}", "--master_port=29777"]
    return [str(bed.TRAIN_PYTHON.with_name("torchrun")), *meeting, *program]
