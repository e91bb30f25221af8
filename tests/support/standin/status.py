"""A PyTorchJob's status, changed by the controller's rules."""

import copy
from collections import Counter
from datetime import datetime, timezone

TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"
COUNTED_AS = {"Running": "active", "Succeeded": "succeeded", "Failed": "failed"}


def now():
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def count(pods):
    def counted_as(pod):
        phase = pod["status"]["phase"]
        return "failed" if phase == "Running" and "deletionTimestamp" in pod["metadata"] else COUNTED_AS.get(phase)

    return dict(Counter(filter(None, map(counted_as, pods))))


class Status:
    def __init__(self, job):
        self._name = job["metadata"]["name"]
        self.fields = {"conditions": [], "replicaStatuses": {}, **copy.deepcopy(job.get("status", {}))}
        self.fields.setdefault("startTime", now())
        self.set("Created", "is created")

    def holds(self, kind):
        return any(each["type"] == kind and each["status"] == "True" for each in self.fields["conditions"])

    @property
    def finished(self):
        return self.holds("Succeeded") or self.holds("Failed")

    @property
    def age(self):
        started = datetime.strptime(self.fields["startTime"], TIME_FORMAT)
        return (datetime.now(timezone.utc) - started).total_seconds()

    def set(self, kind, predicate, value="True", reason=None, subject="PyTorchJob"):
        condition = {"type": kind, "status": value, "reason": f"PyTorchJob{reason or kind}"}
        conditions = self.fields["conditions"]
        if not any(condition.items() <= each.items() for each in conditions):
            stop = "." if subject == "PyTorchJob" else ""
            message = f"{subject} {self._name} {predicate}{stop}"
            condition.update(message=message, lastUpdateTime=now(), lastTransitionTime=now())
            conditions[:] = [*(each for each in conditions if each["type"] != kind), condition]

    def finish(self, kind, predicate, **options):
        for condition in self.fields["conditions"]:
            if condition["type"] == "Running":
                condition["status"] = "False"
        self.set(kind, predicate, **options)
        self.fields["completionTime"] = now()

    def suspend(self):
        self.fields["replicaStatuses"] = {role: {} for role in self.fields["replicaStatuses"]}
        if self.holds("Running"):
            self.set("Running", "is suspended", "False", reason="Suspended")
        self.set("Suspended", "is suspended")

    def resume(self):
        self.set("Suspended", "is resumed", "False", reason="Resumed")
        self.fields["startTime"] = now()

    def count_running_as_succeeded(self):
        for counts in self.fields["replicaStatuses"].values():
            if "active" in counts:
                counts["succeeded"] = counts.get("succeeded", 0) + counts.pop("active")
