"""How soon a real Airflow learns of a printed line, and of the job's end."""

import json
import shlex
import time
from dataclasses import dataclass, field
from statistics import median

from airflow_zernel.triggers.base import WORKER_EXIT_SECONDS
from benchmarks.kit.dags import OURS, folder_with, on_hosts, on_pods, pod_spec, write_dag
from benchmarks.kit.table import beside, say, spread
from benchmarks.kit.tail import Tail, logged_at
from tests.support.waiting import wait_until

# Of each one's polling, by default. Ours does not poll, but the triggerer collects events once a second.
PERIODS = {OURS: 1, "SSHRemoteJobOperator": 5, "KubernetesPodOperator": 2, "KubernetesJobOperator": 10}


@dataclass
class Delays:
    event: list = field(default_factory=list)
    end: list = field(default_factory=list)
    line: list = field(default_factory=list)


def test_ending_on_hosts(stack, hosts, table, scaled):
    folder, command = chatter(hosts)
    host_key = hosts.known_hosts.read_text().split()[1:3]
    extra = {"key_file": str(hosts.key_file), "host_key": " ".join(host_key)}
    pinned = stack.add_connection("pinned_ssh", **{**hosts.connection(), "extra": extra})
    contenders = {
        OURS: {"command": command, **on_hosts(hosts, 1)},
        "SSHRemoteJobOperator": {"command": shlex.join(command), "ssh_conn_id": pinned},
    }
    peers = {name: measure(stack, name, arguments, folder, scaled(5)) for name, arguments in contenders.items()}
    ours = peers.pop(OURS)

    met = median(ours.event) <= median(peers["SSHRemoteJobOperator"].event) / 10
    others = beside({name: each.event for name, each in peers.items()})
    table.add("Exit to the trigger's event, hosts", spread(ours.event), others, "a tenth of the peer's", met)
    report(table, "hosts", ours, peers)


def test_ending_on_pods(stack, hosts, cluster, namespace, table, scaled):
    folder, command = chatter(hosts)
    template = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "peer"}, "spec": pod_spec(cluster, command)}
    (folder.here / "pod").write_text(json.dumps(template))
    common = {
        "namespace": namespace,
        "name": "peer",
        "cmds": command,
        "pod_template_file": str(folder.here / "pod"),
        "deferrable": True,
    }
    contenders = {
        OURS: {"command": command, **on_pods(cluster, namespace)},
        # When it defers it reads this file, or else $KUBECONFIG, whatever its connection says.
        "KubernetesPodOperator": {**common, "kubernetes_conn_id": None, "config_file": str(cluster.kubeconfig)},
        "KubernetesJobOperator": {**common, "kubernetes_conn_id": cluster.conn_id, "wait_until_job_complete": True},
    }
    peers = {name: measure(stack, name, arguments, folder, scaled(5)) for name, arguments in contenders.items()}
    ours = peers.pop(OURS)

    others = beside({name: each.event for name, each in peers.items()})
    table.add("Exit to the trigger's event, pods", spread(ours.event), others)
    report(table, "pods", ours, peers)


def chatter(hosts):
    folder = folder_with(hosts, "chatter.py")
    return folder, [hosts.python, f"{folder.there}/chatter.py", "{{ run_id }}"]


def measure(airflow, operator, arguments, folder, repeats):
    """Defer several tasks, then end their jobs one at a time, at even steps through the period of their polling."""
    dag, delays, period = write_dag(airflow, operator, arguments), Delays(), PERIODS[operator]
    tasks = [dag.trigger().task("it") for _ in range(repeats)]
    for task in tasks:
        task.wait("deferred")
        wait_until((folder.here / f"{task.run.run_id}.up").exists, "the job to start")
        logged_at(task, "[rank 0] printed at" if operator == OURS else "trigger ")
    tail = Tail(airflow.home / f"logs/dag_id={dag.dag_id}")
    time.sleep(WORKER_EXIT_SECONDS)  # before which our triggers do not fire

    for number, task in enumerate(tasks):
        phase = logged_at(task, "trigger ") + period * (number + 0.5) / repeats
        time.sleep((phase - time.time()) % period)
        (folder.here / f"{task.run.run_id}.gate").touch()
        ended = task.wait().row().end_date.timestamp()
        exited = float((folder.here / f"{task.run.run_id}.exit").read_text())
        delays.event.append(logged_at(task, "Trigger fired event") - exited)
        delays.end.append(ended - exited)
    delays.line = tail.delays()
    say(f"{operator}: event {spread(delays.event)}; end {spread(delays.end)}; line {spread(delays.line)}")
    return delays


def report(table, place, ours, peers):
    ends, lines = ({name: getattr(each, what) for name, each in peers.items()} for what in ("end", "line"))
    met = median(ours.end) < min(map(median, ends.values()))
    table.add(f"Exit to the task's end, {place}", spread(ours.end), beside(ends), "below every peer", met)
    table.add(f"A line to the task log, {place}", spread(ours.line), beside(lines), "under 1 s", median(ours.line) < 1)
