"""Follow a manifest's job: its object, its pods, and the log of every container."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack
from dataclasses import replace

from airflow_zernel.backends.kubernetes import names
from airflow_zernel.backends.kubernetes.api.client import Client
from airflow_zernel.backends.kubernetes.api.credentials import Credentials
from airflow_zernel.backends.kubernetes.api.informer import Label, Query, View, observe
from airflow_zernel.backends.kubernetes.api.resources import PODS, Object, Resource, dig
from airflow_zernel.backends.kubernetes.manifests.api import discover
from airflow_zernel.backends.kubernetes.manifests.hints import Hints
from airflow_zernel.backends.kubernetes.manifests.job import ManifestJob
from airflow_zernel.backends.kubernetes.manifests.kinds import Outcome
from airflow_zernel.backends.kubernetes.manifests.members import Member, last_end
from airflow_zernel.backends.kubernetes.manifests.output import Output
from airflow_zernel.backends.kubernetes.manifests.scene import Scene
from airflow_zernel.backends.kubernetes.watching import trouble
from airflow_zernel.backends.kubernetes.watching.watch import RECHECK, SETTLING, UNFOLLOWED
from airflow_zernel.core.errors import Refused, Unreachable
from airflow_zernel.core.facts import Fault, Lines, Node, Snapshot
from airflow_zernel.core.record import Mark
from airflow_zernel.core.tasks import cancel_all

# Each has an entry in the record's cursor, and the record has to fit a ConfigMap.
MOST_STREAMS = 3000
# What is said of the job as a whole. Every other stream is INDEX/UID/CONTAINER.
OWN_STREAM = "0/job/"


class Watch:
    def __init__(self, credentials: Credentials, client: Client, job: ManifestJob) -> None:
        self._credentials, self._client, self._job, self._record = credentials, client, job, job.record
        self._stack = AsyncExitStack()
        self._wake, self._is_stale = asyncio.Event(), True
        self._timer: asyncio.TimerHandle | None = None
        self._settles_at = time.time() + SETTLING

        self._resource: Resource | None = None
        self._views: list[View] = []  # the job's, then its pods'
        self._hints = Hints(credentials, client, job, self._changed)
        self._found: Object | None = None
        self._is_gone, self._has_run = False, self._record.phase == "running"
        self._fault: Fault | None = None  # the first, which has ended the job even if its evidence goes
        self._is_ending = False  # the job and its pods are as they will be reported, and only logs are left to read

        self._members: dict[str, Member] = {}  # by the pod's UID
        streams = (stream.split("/") for stream in self._record.cursor if stream != OWN_STREAM)
        self._indices = {uid: int(index) for index, uid, _ in streams}
        self._outputs: dict[tuple[int, str], tuple[Output, asyncio.Task[None]]] = {}
        self._inbox: asyncio.Queue[Lines] = asyncio.Queue(2)

    async def run(self) -> AsyncGenerator[Snapshot | Lines, None]:
        last = None
        async with self._stack:
            self._stack.push_async_callback(self._close)
            while not (self._is_ending and self._is_read()):
                if self._is_stale:
                    self._is_stale = False
                    if (snapshot := await self._look(last)) and snapshot != last:
                        yield (last := snapshot)
                await self._wake.wait()
                self._wake.clear()
                for _ in range(self._inbox.qsize()):
                    yield self._inbox.get_nowait()
            for fact in await self._ending():
                yield fact
        await asyncio.Event().wait()

    async def _look(self, last: Snapshot | None) -> Snapshot | None:
        """None if nothing can be said just now."""
        self._is_read()
        try:
            if not self._views:
                await self._observe()
            if outage := next(filter(None, (view.outage() for view in self._views)), None):
                raise Unreachable(outage)
            if self._is_ending or not all(view.synced for view in self._views):
                return None
            return await self._snapshot()
        except Unreachable as error:
            self._look_again(time.time() + RECHECK)
            nodes = last.nodes if last else [Node(0, "unreachable")]
            return Snapshot(tuple(replace(node, presence="unreachable") for node in nodes), str(error), self._fault)

    async def _snapshot(self) -> Snapshot | None:
        await self._update_job()
        for view in self._views[1:]:
            self._update_pods([*view.live.values()], [*view.deleted.values()])
        if self._outcome or (self._is_gone and all(member.is_over for member in self._members.values())):
            await self._relist_pods()
            if self._outcome or all(member.is_over for member in self._members.values()):
                self._begin_ending()
                return None
        scene = self._scene()
        if scene.is_waiting and self._found and not self._is_gone:
            await self._hints.open(self._found)
        else:
            await self._hints.close()
        self._has_run = scene.is_running
        self._look_again(scene.next_limit, self._settles_at, None if self._found else time.time() + RECHECK)
        snapshot = scene.deleted() if self._is_gone else scene.active()
        self._fault = self._fault or snapshot.fault
        return replace(snapshot, fault=self._fault)

    def _scene(self) -> Scene:
        now, hints, members = time.time(), self._hints, list(self._members.values())
        explanations = hints.events, hints.workloads, hints.pod_groups
        return Scene(self._job, self._found, members, now, self._has_run, now >= self._settles_at, *explanations)

    @property
    def _outcome(self) -> Outcome | None:
        return self._job.kind.outcome(self._found) if self._found else None

    async def _observe(self) -> None:
        job, written = self._job, self._job.manifest.job
        self._resource = await discover(self._client, written["apiVersion"], written["kind"])
        if not self._resource:
            raise Refused(f"The cluster no longer has the kind {written['kind']} of {written['apiVersion']}.")
        wanted = [(self._resource, names.JOB, names.JOB, self._record.slot)]
        if job.kind.templates:
            wanted.append((PODS, names.JOB, names.JOB, self._record.slot))
        if selector := job.kind.pods:  # Less the job's name, so that all jobs of the kind share a watch.
            label = selector.partition("={name}")[0].rpartition(",")[2]
            wanted.append((PODS, selector.replace("={name}", ""), label, job.name))
        for resource, selector, label, key in wanted:
            view = observe(
                self._credentials, Query(resource, job.namespace, selector, Label(label)), key, self._changed
            )
            self._views.append(await self._stack.enter_async_context(view))

    async def _update_job(self) -> None:
        """A shared watch may lag behind the job's creation, so only the server's word proves its absence."""
        view, job = self._views[0], self._job
        live, deleted = (next(filter(job.owns, each.values()), None) for each in (view.live, view.deleted))
        if self._resource and not (live or deleted or self._is_gone):
            found = await self._client.get(self._resource, job.namespace, job.name)
            live = found if found and job.owns(found) else None
            self._look_again(time.time() + RECHECK)
        self._found = live or deleted or self._found
        if live:
            self._is_gone = "deletionTimestamp" in live["metadata"]
        else:
            self._is_gone = bool(self._found or self._record.started or self._record.stop)

    async def _relist_pods(self) -> None:
        """The pods' watch may lag behind the job's, and miss the very failure that ended it."""
        for selector in self._job.pod_selectors:
            self._update_pods(await self._client.list(PODS, self._job.namespace, selector), [])

    def _update_pods(self, live: list[Object], deleted: list[Object]) -> None:
        for pods, gone in ((live, False), (deleted, True)):
            for pod in sorted(filter(self._is_ours, pods), key=lambda pod: pod["metadata"]["name"]):
                uid = pod["metadata"]["uid"][-12:]
                index = self._indices.setdefault(uid, max(self._indices.values(), default=-1) + 1)
                is_new = uid not in self._members
                member = self._members.setdefault(uid, Member(index, pod))
                if is_new or not (member.gone or (member.pod is pod and not gone)):
                    member.update(pod, gone=gone)
                    self._follow(member, uid)

    def _is_ours(self, pod: Object) -> bool:
        if names.JOB in pod["metadata"].get("labels", {}):
            return self._job.owns(pod)
        if not self._job.manifest.keeps_name or pod["metadata"]["uid"][-12:] in self._indices:
            return True
        # Only its label ties it to the name, which an earlier or a later job may have too.
        since = None if self._is_gone else dig(self._found, "metadata", "creationTimestamp")
        return since is not None and pod["metadata"]["creationTimestamp"] >= since

    def _follow(self, member: Member, uid: str) -> None:
        main = member.pod["spec"]["containers"][0]["name"]
        for status in trouble.containers(member.pod):
            key = member.index, (name := status["name"])
            has_begun = dig(status, "state", "running") or dig(last_end(status), "startedAt")
            if key not in self._outputs and has_begun and name not in UNFOLLOWED and len(self._outputs) < MOST_STREAMS:
                tag = member.name.removeprefix(self._job.name).lstrip("-") or "pod"
                start = Lines(f"{member.index}/{uid}/{name}", member.index, 0, tag + f"/{name}" * (name != main), [])
                mark = self._record.cursor.get(start.stream, Mark())
                self._start(key, Output(self._client, member.pod, name, start, mark, self._put))
            if key in self._outputs:
                self._outputs[key][0].update(status, gone=member.gone)

    def _start(self, key: tuple[int, str], output: Output, after: asyncio.Task[None] | None = None) -> None:
        async def read() -> None:
            if after:
                await asyncio.wait([after])
            await output.run()

        task = asyncio.create_task(read())
        task.add_done_callback(lambda _: self._changed())
        self._outputs[key] = output, task

    async def _put(self, lines: Lines) -> None:
        await self._inbox.put(lines)
        self._wake.set()

    def _is_read(self) -> bool:
        """Raises whatever has ended the reading of a log."""
        done = [task.result() for _, task in self._outputs.values() if task.done()]
        return len(done) == len(self._outputs) and self._inbox.empty()

    def _begin_ending(self) -> None:
        self._is_ending = True
        self._wake.set()
        for key, (output, task) in list(self._outputs.items()):
            if output.finish():
                task.cancel()
                self._start(key, output, after=task)

    async def _ending(self) -> list[Snapshot | Lines]:
        scene, outcome = self._scene(), self._outcome
        for member in scene.culprits:
            if member.failure and (key := (member.index, member.failure.container)) in self._outputs:
                member.tail = await self._outputs[key][0].tail()
        snapshot = scene.concluded(outcome) if outcome else scene.deleted()
        remarks = Lines(OWN_STREAM, 0, 0, self._job.kind.name, list(self._remarks(scene)))
        return [
            remarks,
            snapshot if snapshot.says("succeeded") else replace(snapshot, fault=self._fault or snapshot.fault),
        ]

    def _remarks(self, scene: Scene) -> Iterator[str]:
        if outcome := self._outcome:
            yield outcome.words
            failed = [member.name for member in scene.culprits if member.phase == "Failed"]
            if failed and outcome.state == "succeeded":
                yield f"That is by its controller's rules. These pods failed: {', '.join(failed)}."
        if unseen := len(self._indices.keys() - self._members.keys()):
            yield f"{unseen} of its pods had gone when the log was taken up again, so their last lines may be missing."
        if len(self._outputs) >= MOST_STREAMS:
            yield f"Only the logs of its first {MOST_STREAMS} containers were followed."

    def _changed(self) -> None:
        self._is_stale = True
        self._wake.set()

    def _look_again(self, *instants: float | None) -> None:
        loop, now = asyncio.get_running_loop(), time.time()
        pause = min((at - now for at in instants if at and at > now), default=None)
        if pause and not (self._timer and loop.time() < self._timer.when() <= loop.time() + pause):
            self._timer = loop.call_later(pause + 0.01, self._changed)

    async def _close(self) -> None:
        try:
            await cancel_all([task for _, task in self._outputs.values()])
        finally:
            await self._hints.close()
