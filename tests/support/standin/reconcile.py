"""One pass of the controller over one PyTorchJob."""

from tests.support import kube_api
from tests.support.standin import objects
from tests.support.standin.status import Status, count, now


class Pass:
    """`children` maps (kind, name) to the job's own pods and Services, as last seen. What is created is added."""

    def __init__(self, api, job, children, init_image):
        self._api, self._job, self._children, self._init_image = api, job, children, init_image
        self._namespace = job["metadata"]["namespace"]
        self._policy = job["spec"].get("runPolicy", {})
        self._status = Status(job)

    def run(self):
        """Return the job, with its new status stored."""
        self._act()
        if self._status.fields == self._job.get("status"):
            return self._job
        url = kube_api.path("PyTorchJob", self._namespace, self._job["metadata"]["name"])
        return self._api.request("PUT", f"{url}/status", {**self._job, "status": self._status.fields})

    def _act(self):
        status = self._status
        if status.finished:
            self._clean(self._policy.get("cleanPodPolicy", "None"))
            if status.holds("Succeeded"):
                status.count_running_as_succeeded()
            return
        if self._policy.get("suspend"):
            self._clean("All")
            status.suspend()
            return
        if status.holds("Suspended"):
            status.resume()
        # No timer stands behind the deadline: it is noticed only when something else changes.
        if status.age >= self._policy.get("activeDeadlineSeconds", float("inf")):
            status.finish("Failed", "has failed because it was active longer than specified deadline", subject="Job")
            return
        self._create_missing()
        self._judge()

    def _create_missing(self):
        for role, index in objects.replicas(self._job):
            pod = objects.pod(self._job, role, index, self._init_image)
            for manifest in (pod, objects.service(self._job, role, index)):
                key = (manifest["kind"], manifest["metadata"]["name"])
                if key not in self._children:
                    self._children[key] = self._create(manifest)

    def _create(self, manifest):
        try:
            return self._api.create(manifest, self._namespace)
        except kube_api.ApiError as error:
            self._warn(f"FailedCreate{manifest['kind']}", f"Error creating: {error.message}")
            raise

    def _judge(self):
        counts = {role: count(self._pods(role)) for role in sorted(objects.replica_specs(self._job))}
        self._status.fields["replicaStatuses"] = counts
        deciding = "Master" if "Master" in counts else "Worker"
        if counts[deciding].get("active"):
            self._status.set("Running", "is running")
        if counts[deciding].get("succeeded") == len(self._pods(deciding)):
            self._status.finish("Succeeded", "is successfully completed")
            return
        for role, each in counts.items():
            if each.get("failed") and objects.restart_policy(self._job, role) == "Never":
                self._status.finish("Failed", f"is failed because {each['failed']} {role} replica(s) failed")
                return

    def _pods(self, role):
        names = [objects.name(self._job, *replica) for replica in objects.replicas(self._job) if replica[0] == role]
        return [self._children["Pod", name] for name in names]

    def _clean(self, policy):
        for (kind, name), pod in self._children.items():
            if kind != "Pod" or "deletionTimestamp" in pod["metadata"]:
                continue
            if policy == "All" or (policy == "Running" and pod["status"]["phase"] in ("Pending", "Running")):
                self._api.delete("Pod", name, self._namespace)
                self._api.delete("Service", name, self._namespace)

    def _warn(self, reason, message):
        about = {**objects.reference(self._job), "namespace": self._namespace}
        event = {"type": "Warning", "reason": reason, "message": message, "lastTimestamp": now()}
        metadata = {"generateName": f"{about['name']}."}
        self._api.create(
            {"apiVersion": "v1", "kind": "Event", "metadata": metadata, "involvedObject": about, **event},
            self._namespace,
        )
