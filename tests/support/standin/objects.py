"""The pods and Services that the controller makes for a PyTorchJob."""

import copy

LABEL = "training.kubeflow.org/"
OPERATOR = {f"{LABEL}operator-name": "pytorchjob-controller"}
PORT_NAME = "pytorchjob-port"


def replica_specs(job):
    return job["spec"]["pytorchReplicaSpecs"]


def replicas(job):
    """(role, index) of every pod, the master first."""
    return [(role, n) for role, spec in sorted(replica_specs(job).items()) for n in range(spec.get("replicas", 1))]


def name(job, role, index):
    return f"{job['metadata']['name']}-{role.lower()}-{index}"


def restart_policy(job, role):
    return replica_specs(job)[role].get("restartPolicy", "OnFailure")


def pod(job, role, index, init_image):
    template = copy.deepcopy(replica_specs(job)[role]["template"])
    spec, metadata = template["spec"], template.get("metadata", {})
    spec["restartPolicy"] = restart_policy(job, role)
    for container in spec["containers"]:
        container["env"] = [*container.get("env", []), *_env(job, role, index)]
        if container["name"] == "pytorch" and not _named_ports(container):
            container.setdefault("ports", []).append({"name": PORT_NAME, "containerPort": _port(job, role)})
    if role == "Worker" and "Master" in replica_specs(job):
        look = f"getent hosts {name(job, 'Master', 0)} && exit"
        wait = f"n=0; while [ $((n += 1)) -le 400 ]; do {look}; sleep 0.5; done; exit 1"  # It gives up after 200 s.
        init = {"name": "init-pytorch", "image": init_image, "command": ["sh", "-c", wait]}
        spec.setdefault("initContainers", []).append(init)
    labels = {**metadata.get("labels", {}), **_labels(job, role, index)}
    if role == "Master":
        labels[f"{LABEL}job-role"] = "master"
    metadata = {**metadata, **_metadata(job, role, index), "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def service(job, role, index):
    ports = [{"name": PORT_NAME, "port": _port(job, role)}]
    spec = {"clusterIP": "None", "selector": _labels(job, role, index), "ports": ports}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(job, role, index), "spec": spec}


def reference(job):
    metadata = job["metadata"]
    return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": metadata["name"], "uid": metadata["uid"]}


def _metadata(job, role, index):
    owner = {**reference(job), "controller": True, "blockOwnerDeletion": True}
    return {"name": name(job, role, index), "labels": _labels(job, role, index), "ownerReferences": [owner]}


def _labels(job, role, index):
    own = {"job-name": job["metadata"]["name"], "replica-type": role.lower(), "replica-index": str(index)}
    return {**OPERATOR, **{LABEL + key: value for key, value in own.items()}}


def _named_ports(container):
    return [port["containerPort"] for port in container.get("ports", []) if port.get("name") == PORT_NAME]


def _port(job, role):
    containers = replica_specs(job)[role]["template"]["spec"]["containers"]
    return next((port for each in containers if each["name"] == "pytorch" for port in _named_ports(each)), 23456)


def _env(job, role, index):
    nodes, processes = len(replicas(job)), job["spec"].get("nprocPerNode", "auto")
    values = {
        "PYTHONUNBUFFERED": 1,
        **_rendezvous(job, role, index),
        "PET_NPROC_PER_NODE": processes,
        "PET_NNODES": nodes,
    }
    return [{"name": key, "value": str(value)} for key, value in values.items()]


def _rendezvous(job, role, index):
    if "Master" not in replica_specs(job):
        return {}
    nodes, processes = len(replicas(job)), job["spec"].get("nprocPerNode", "auto")
    address, port, rank = name(job, "Master", 0), _port(job, "Master"), index + (role == "Worker")
    return {
        "MASTER_PORT": port,
        "PET_MASTER_PORT": port,
        "MASTER_ADDR": address,
        "PET_MASTER_ADDR": address,
        "WORLD_SIZE": nodes * (int(processes) if processes.isdigit() else 1),
        "RANK": rank,
        "PET_NODE_RANK": rank,
    }
