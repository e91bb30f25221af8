"""A stand-in for Kubeflow Trainer 2.3 with JobSet, under the stock runtime: one Indexed Job that restarts a node alone.

It has no webhook, status, initializers or suspension.
"""

import threading
from contextlib import contextmanager

JOBSET = "jobset.sigs.k8s.io/"


@contextmanager
def stand_in(cluster, namespace):
    done, seen = threading.Event(), set()

    def serve():
        while not done.wait(0.3):
            for job in cluster.list("TrainJob", namespace):
                if job["metadata"]["uid"] not in seen:
                    seen.add(job["metadata"]["uid"])
                    for child in _children(job):
                        cluster.create(child, namespace)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    yield
    done.set()
    thread.join()


def _children(job):
    name, trainer = job["metadata"]["name"], job["spec"]["trainer"]
    (patch,) = job["spec"]["runtimePatches"]
    (node,) = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    pod = node["template"]["spec"]["template"]
    pod["metadata"]["labels"].update({f"{JOBSET}jobset-name": name, f"{JOBSET}replicatedjob-name": "node"})
    pod["spec"].update(restartPolicy="OnFailure", subdomain=name)
    main = pod["spec"]["containers"][0]
    main.update({key: trainer.get(key) for key in ("image", "command", "args", "env")})
    main["resources"] = trainer.get("resourcesPerNode")

    owners = [{"apiVersion": job["apiVersion"], "kind": "TrainJob", "name": name, "uid": job["metadata"]["uid"]}]
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {f"{JOBSET}jobset-name": name}}
    yield {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "ownerReferences": owners},
        "spec": service,
    }
    nodes = trainer["numNodes"]
    spec = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes, "template": pod}
    metadata = {"name": f"{name}-node-0", "labels": {f"{JOBSET}jobset-name": name}, "ownerReferences": owners}
    yield {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
