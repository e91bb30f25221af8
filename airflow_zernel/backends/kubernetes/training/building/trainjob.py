"""Kubeflow Trainer's TrainJob. Its pod comes from a runtime, which it can change only in places."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_zernel.backends.kubernetes.api.client import ApiClient, Forbidden, NotFound
from airflow_zernel.backends.kubernetes.api.resources import (
    CLUSTER_RUNTIMES,
    CONTAINER_LISTS,
    RUNTIMES,
    TRAIN_JOBS,
    Object,
    dig,
)
from airflow_zernel.backends.kubernetes.common import queues
from airflow_zernel.backends.kubernetes.common.names import JOBSET_NAME
from airflow_zernel.backends.kubernetes.training.building import pod, queueing
from airflow_zernel.backends.kubernetes.training.building.builders import JobBuilder
from airflow_zernel.backends.kubernetes.training.building.merge import merge_all
from airflow_zernel.backends.kubernetes.training.building.template import MAIN
from airflow_zernel.backends.kubernetes.training.building.volumes import CLAIM
from airflow_zernel.core import defaults
from airflow_zernel.core.errors import BadSpec, Unreachable
from airflow_zernel.core.log import Log

REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
NODE = "node"
# The main container's fields that go under `spec.trainer`, with their names there.
TRAINER_FIELDS = {"image": "image", "command": "command", "args": "args", "env": "env", "resources": "resourcesPerNode"}


@dataclass(frozen=True)
class TrainJobSchema:
    """One of the TrainJob schemas that share `v1alpha1`, and the fields of a pod that it can set."""

    version: str
    mark: str  # text that the served schema has from this version on
    pod_fields: frozenset[str]
    container_fields: frozenset[str] = frozenset({"name", "env", "volumeMounts"})

    def plus(self, version: str, mark: str, *fields: str, container: tuple[str, ...] = ()) -> TrainJobSchema:
        return TrainJobSchema(version, mark, self.pod_fields.union(fields), self.container_fields.union(container))


_FIRST = "containers initContainers nodeSelector schedulingGates serviceAccountName tolerations volumes"
V2_0 = TrainJobSchema("2.0", "podSpecOverrides", frozenset(_FIRST.split()))
V2_1 = V2_0.plus("2.1", "podTemplateOverrides", "metadata", "affinity", "imagePullSecrets")
V2_2 = V2_1.plus("2.2", "runtimePatches", "securityContext", "activeDeadlineSeconds", container=("securityContext",))
V2_3 = V2_2.plus("2.3", "terminationGracePeriodSeconds", "terminationGracePeriodSeconds")
# Kueue 0.19 drops what 2.3 added as it admits a job. JobSet refuses that change, and the job never starts.
V2_3_QUEUED = V2_2.plus("2.3 under Kueue", V2_3.mark)


class TrainJobBuilder(JobBuilder):
    """Builds a TrainJob in the schema that the cluster serves."""

    resource = TRAIN_JOBS
    container = NODE
    controller = "Kubeflow Trainer with JobSet"
    pod_label = JOBSET_NAME
    restarts_pods_itself = True

    # Until `inspect` knows better: the newest schema, and a runtime like the stock one.
    _served = V2_3
    _has_default_queue = False
    _runtime: Object | None = None

    @staticmethod
    def object_name(generation_name: str) -> str:
        """JobSet adds up to 30 characters for an initializer's pod, and never starts a job whose names pass 63."""
        words, digest, generation = generation_name.rsplit("-", 2)
        return f"{words[:11].rstrip('-')}-{digest}-{generation}"

    @property
    def pod_selector(self) -> str:
        return f"{JOBSET_NAME}={self.name}"

    @property
    def leader(self) -> str:
        return f"{self.name}-{NODE}-0-0.{self._of_jobset('network', 'subdomain') or self.name}"

    @property
    def _schema(self) -> TrainJobSchema:
        is_queued = self.options.kueue_queue or queues.KUEUE_QUEUE in self.options.labels or self._has_default_queue
        return V2_3_QUEUED if self._served is V2_3 and is_queued else self._served

    def node_of(self, pod: Object) -> int | None:
        return super().node_of(pod) if pod["metadata"]["labels"].get(REPLICATED_JOB) == NODE else None

    def assumptions(self) -> list[str]:
        note = "This is for Trainer 2.3 and a cluster runtime. The submitted job is adapted to what the cluster has."
        return [*super().assumptions(), note]

    def pod_group(self) -> Object | None:
        return None  # Trainer makes it.

    async def inspect(self, client: ApiClient) -> None:
        try:
            async with client.open("GET", f"/openapi/v3{self.resource.root}") as response:
                self._served = await asyncio.to_thread(detect_schema, await response.read())
        except NotFound:
            raise Unreachable("The Kubernetes API server has not published the schema of TrainJob yet.") from None
        self._runtime = await self._find_runtime(client)
        self._check_runtime()
        self._has_default_queue = await queueing.has_default_queue(client, self.options.namespace)
        await super().inspect(client)

    def job(self, chunks: Sequence[str], log: Log) -> Object:
        options, runtime = self.options, self.options.runtime
        assert runtime
        layers = pod.layers(options, self.record, chunks, self._node_pod)
        stack = [kept for layer in layers if (kept := self._allowed(layer, log))]
        template = pod.flatten([self._kept_from_runtime(merge_all(layer.pod for layer in stack)), *stack], NODE)
        main = template["spec"]["containers"][0]
        trainer = {name: main.pop(field) for field, name in TRAINER_FIELDS.items() if field in main}
        spec: Object = {
            "runtimeRef": {"name": runtime.name, "kind": dig(self._runtime, "kind") or CLUSTER_RUNTIMES.kind},
            "trainer": {**trainer, "numNodes": self.record.spec.nodes, "numProcPerNode": self.record.spec.processes},
        }
        if initializer := runtime.model_dump(exclude={"name"}, exclude_none=True):
            spec["initializer"] = initializer
        # The job's clock also runs while its initializers do, which the pod's deadline allows for.
        if deadline := template["spec"].pop("activeDeadlineSeconds", None):
            spec["activeDeadlineSeconds"] = deadline
        return self.resource.new(self._metadata(), spec={**spec, **self._overrides(template)})

    def _kept_from_runtime(self, ours: Object) -> pod.Layer:
        """Return the runtime's fields that `ours` would replace whole, and the claims that `ours` may mount too."""
        spec = {field: self._of_node(field) for field in ("tolerations", "affinity") if field in ours["spec"]}
        claims = (each for each in self._of_node("volumes") or () if CLAIM in each)
        spec["volumes"] = [each for each in claims if not each[CLAIM].get("readOnly")]
        if "resources" in ours["spec"]["containers"][0]:
            mains = (each for each in self._of_node("containers") or () if each["name"] == NODE)
            spec["containers"] = [{"name": MAIN, "resources": each.get("resources", {})} for each in mains]
        return pod.Layer("runtime", {"spec": {field: value for field, value in spec.items() if value}})

    def _overrides(self, template: Object) -> Object:
        options, targets = self.options, [{"name": NODE}]
        queue = {queueing.VOLCANO_QUEUE: options.volcano_queue} if options.volcano_queue else {}
        jobset = {"labels": options.labels, "annotations": {**options.annotations, **queue}}
        jobset = {key: value for key, value in jobset.items() if value}
        if self._schema is V2_0:
            return {**jobset, "podSpecOverrides": [{"targetJobs": targets, **template["spec"]}]}
        if self._schema is V2_1:
            return {**jobset, "podTemplateOverrides": [{"targetJobs": targets, **template}]}
        jobs = [{"name": NODE, "template": {"spec": {"template": template}}}]
        patch = {"template": {"metadata": jobset, "spec": {"replicatedJobs": jobs}}}
        return {"runtimePatches": [{"manager": "airflow-zernel.provider/task", "trainingRuntimeSpec": patch}]}

    def _allowed(self, layer: pod.Layer, log: Log) -> pod.Layer | None:
        """Return the layer if a TrainJob can express it. Otherwise refuse the user's layer, and leave ours out."""
        fields = list(self._inexpressible(layer.pod))
        if not fields:
            return layer
        problem = f"a TrainJob of Trainer {self._schema.version} cannot set {', '.join(fields)} for its pods"
        if layer.name == "stop_grace":
            self._check_grace(problem, log)
        elif layer.name in ("labels", "annotations"):
            log.warning(f"{layer.name}: {problem}, so only the TrainJob and its JobSet get them.")
        elif not layer.is_default:
            raise BadSpec(f"{layer.name}: {problem}. Set that in the runtime, or use kind='PyTorchJob' or 'Job'.")
        elif layer.name != pod.NO_RESTARTS:  # The agents see to that.
            log.warning(f"The job runs without {layer.name}, because {problem}.")
        return None

    def _inexpressible(self, part: Object) -> Iterator[str]:
        schema, spec = self._schema, part.get("spec", {})
        if "metadata" not in schema.pod_fields:
            yield from part.get("metadata", {})
        yield from (field for field in spec if field not in schema.pod_fields)
        for role in CONTAINER_LISTS:
            # A patch for a container that the runtime lacks is accepted, and the job then never starts.
            known = [each["name"] for each in self._of_node(role) or ()]
            for container in spec.get(role, ()):
                is_main = role == "containers" and container["name"] == MAIN
                if is_main or container.get("name") in known:
                    allowed = schema.container_fields.union(TRAINER_FIELDS if is_main else ())
                    yield from (field for field in container if field not in allowed)
                else:
                    yield f"a new container {container.get('name')}"

    def _check_grace(self, problem: str, log: Log) -> None:
        wanted, given = self.record.spec.stop_grace, self._of_node("terminationGracePeriodSeconds") or 30
        if given >= wanted:
            return
        message = f"stop_grace: {problem}, and the runtime gives them {given} s, not {wanted:g} s."
        if wanted != defaults.STOP_GRACE:
            raise BadSpec(f"{message} Raise it in the runtime, or use kind='PyTorchJob' or 'Job'.")
        log.warning(message)

    async def _find_runtime(self, client: ApiClient) -> Object:
        assert self.options.runtime
        name, namespace, known = self.options.runtime.name, self.options.namespace, []
        for resource in (RUNTIMES, CLUSTER_RUNTIMES):
            if found := await client.get(resource, namespace, name):
                return found
        for resource in (RUNTIMES, CLUSTER_RUNTIMES):
            try:
                known += [
                    each["metadata"]["name"] for each in await client.list(resource, namespace, only_metadata=True)
                ]
            except Forbidden:
                known.append(f"(no permission to list {resource.plural})")
        raise BadSpec(
            f"runtime: there is no TrainingRuntime {name!r} in {namespace}, and no such ClusterTrainingRuntime. "
            f"Those that exist: {', '.join(known) or 'none'}."
        )

    def _check_runtime(self) -> None:
        runtime = self.options.runtime
        assert runtime
        steps = {
            dig(each, "template", "metadata", "labels", STEP): each for each in self._of_jobset("replicatedJobs") or ()
        }
        has_node = any(each["name"] == NODE for each in self._of_node("containers") or ())
        if dig(steps, "trainer", "name") != NODE or not has_node or dig(self._runtime, "spec", "mlPolicy", "mpi"):
            raise BadSpec(
                f"runtime: {runtime.name} does not train in a job and a container named {NODE!r}. MPI runtimes do "
                "not. Use one like torch-distributed, and choose the launcher with launcher=."
            )
        for step in ("dataset", "model"):
            if getattr(runtime, step) and f"{step}-initializer" not in steps:
                raise BadSpec(f"runtime: {runtime.name} has no {step} initializer, so {step!r} would do nothing.")
        # Trainer makes the pod group but sets no scheduler, and the default one would start the pods past the queue.
        has_group = dig(self._runtime, "spec", "podGroupPolicy", "volcano") is not None
        has_scheduler = self._of_node("schedulerName") not in (None, "default-scheduler")
        if self.options.volcano_queue and not (has_group and has_scheduler):
            raise BadSpec(
                "volcano_queue: a TrainJob waits in Volcano's queue only if its runtime has podGroupPolicy.volcano, "
                "and schedulerName: volcano in its pods."
            )
        if self._schema is V2_1 and self._of_jobset("ttlSecondsAfterFinished") is not None:
            raise BadSpec(
                f"runtime: {runtime.name} sets ttlSecondsAfterFinished, after which Trainer 2.1 trains a finished job "
                "again. Remove it from the runtime, since the task cleans up after itself, or upgrade Trainer."
            )

    def _of_jobset(self, *keys: str) -> Any:
        return dig(self._runtime, "spec", "template", "spec", *keys)

    def _of_node(self, field: str) -> Any:
        return dig(self._node_pod, "spec", field)

    @property
    def _node_pod(self) -> Object:
        node = next((each for each in self._of_jobset("replicatedJobs") or () if each["name"] == NODE), None)
        return dig(node, "template", "spec", "template") or {}


def detect_schema(openapi: bytes) -> TrainJobSchema:
    schemas = json.loads(openapi)["components"]["schemas"]
    served = json.dumps([schema for name, schema in schemas.items() if name.endswith(".TrainJob")])
    return next((schema for schema in (V2_3, V2_2, V2_1, V2_0) if f'"{schema.mark}": ' in served), V2_3)
