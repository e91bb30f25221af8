"""DAG files with one task, and the contenders that can be that task."""

import shutil
from pathlib import Path

from airflow_zernel import targets

JOBS = Path(__file__).parents[1] / "jobs"
OURS = "ZernelTrainOperator"
MODULES = {
    OURS: "airflow_zernel",
    "KubernetesJobOperator": "airflow.providers.cncf.kubernetes.operators.job",
    "KubernetesPodOperator": "airflow.providers.cncf.kubernetes.operators.pod",
    "SSHRemoteJobOperator": "airflow.providers.ssh.operators.ssh_remote_job",
}


def write_dag(airflow, operator, arguments, stopwatch=None):
    """Its task is called `it`. `stopwatch` holds the arguments of the function of that name."""
    hooks = f"stopwatch(*{stopwatch!r})" if stopwatch else "{}"
    return airflow.write_dag(f"""
        from airflow.sdk import DAG
        from {MODULES[operator]} import {operator}
        {"from benchmarks.kit.stopwatch import stopwatch" if stopwatch else ""}

        with DAG(DAG_ID):
            {operator}(task_id="it", **{arguments!r}, **{hooks})
    """)


def folder_with(hosts, script):
    """A new folder that every host and pod has, with one of the scripts of `benchmarks/jobs` in it."""
    folder = hosts.new_shared_folder()
    shutil.copy(JOBS / script, folder.here)
    return folder


def on_hosts(hosts, count, **options):
    return {"target": targets.ssh(hosts.conn_id, hosts=hosts.names[:count], python=hosts.python, **options)}


def on_pods(cluster, namespace):
    volumes = {"/mnt": f"host:{cluster.shared_host_path}"}
    target = targets.kubernetes(cluster.conn_id, namespace=namespace, kind="Job", volumes=volumes)
    return {"target": target, "image": cluster.image}


def pod_spec(cluster, command):
    """What someone would write by hand."""
    mount = {"name": "shared", "mountPath": "/mnt"}
    return {
        "containers": [{"name": "base", "image": cluster.image, "command": command, "volumeMounts": [mount]}],
        "volumes": [{"name": "shared", "hostPath": {"path": str(cluster.shared_host_path)}}],
        "restartPolicy": "Never",
    }
