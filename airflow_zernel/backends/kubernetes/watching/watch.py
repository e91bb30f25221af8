"""Follow one generation: its job object, its pods and their logs, and while it waits, its events and its queue."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Hashable, Iterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from airflow_zernel.backends.kubernetes import names
from airflow_zernel.backends.kubernetes.api.client import Client
from airflow_zernel.backends.kubernetes.api.credentials import Credentials
from airflow_zernel.backends.kubernetes.api.informer import Query, View, observe
from airflow_zernel.backends.kubernetes.api.logs import LogFollower, LogLine
from airflow_zernel.backends.kubernetes.api.resources import PODS, Object, Resource, dig
from airflow_zernel.backends.kubernetes.building import master
from airflow_zernel.backends.kubernetes.building.kinds import Kind
from airflow_zernel.backends.kubernetes.store import Store
from airflow_zernel.backends.kubernetes.watching import trouble
from airflow_zernel.backends.kubernetes.watching.runs import Output, Run, stream_name
from airflow_zernel.backends.kubernetes.watching.scene import Scene
from airflow_zernel.backends.kubernetes.watching.waiting import Explanations
from airflow_zernel.core.errors import Refused, Unreachable
from airflow_zernel.core.facts import Lines, Node, Snapshot
from airflow_zernel.core.record import Stop
from airflow_zernel.core.tasks import cancel_all

# Controllers work from caches, so what they say of a job in its first seconds may not be true.
SETTLING = 5
RECHECK = 2
# A look costs more with every node, and every node reports progress each second. So progress waits this long a node.
PROGRESS_PAUSE = 0.005
# The training operator's own init container prints a failed look-up every two seconds, and ours prints nothing.
UNFOLLOWED = ("init-pytorch", master.WAIT)


class Watch:
    def __init__(self, credentials: Credentials, client: Client, kind: Kind) -> None:
        self._credentials, self._client, self._kind = credentials, client, kind
        self._record, self._namespace = kind.record, kind.options.namespace
        self._key = names.generation_key(kind.name) or ""
        self._wake = asyncio.Event()
        self._is_stale = True  # the last snapshot may no longer hold
        self._timer: asyncio.TimerHandle | None = None

        self._runs: dict[str, Run] = {}  # by the pod's UID
        self._dismissed: set[str] = set()  # pods that a suspension took back before any agent ran
        self._followers: dict[str, tuple[Output, LogFollower, asyncio.Task[None]]] = {}
        # A batch of lines, the end of a log (None), or what its reading raised.
        self._inbox: asyncio.Queue[tuple[Output, list[LogLine] | Exception | None]] = asyncio.Queue(2)

        self._job: Object | None = None
        self._cached_job: Object | None = None
        self._is_gone = self._was_suspended = False
        self._stop: Stop | None = None
        self._confirmed: Hashable = None
        self._why = Explanations(credentials, client, kind, self._changed)

    async def run(self) -> AsyncGenerator[Snapshot | Lines, None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._close)
            self._jobs = await self._observe(stack, self._kind.resource, names.GENERATION)
            self._pods = await self._observe(stack, PODS, self._kind.pod_label)
            self._settles_at, last = asyncio.get_running_loop().time() + SETTLING, None
            while True:
                self._wake.clear()
                for _ in range(self._inbox.qsize()):
                    for lines in self._take(*self._inbox.get_nowait()):
                        yield lines
                if self._is_stale:
                    self._is_stale = False
                    if (snapshot := await self._look(last)) and snapshot != last:
                        yield (last := snapshot)
                await self._wake.wait()

    async def _look(self, last: Snapshot | None) -> Snapshot | None:
        """None if nothing can be said just now."""
        if outage := self._jobs.outage() or self._pods.outage():
            return self._in_outage(outage, last)
        if not (self._jobs.synced and self._pods.synced):
            return None
        self._update_pods()
        if last is None and self._is_catching_up():
            return None
        try:
            if not await self._confirm(self._scene()):
                self._look_again(RECHECK / 4)
                return None
            await self._mind_suspension()
            snapshot = _with_faults_of(last, self._scene().snapshot())
            await self._explain(any(node.presence in ("queued", "starting") for node in snapshot.nodes))
        except (Unreachable, Refused) as error:
            self._look_again(RECHECK)
            return self._in_outage(str(error), last)
        unread = (follower.trouble for output, follower, _ in self._followers.values() if not output.is_read)
        if not snapshot.waiting and (why := next(filter(None, unread), None)):
            return replace(snapshot, waiting=f"A pod's log cannot be read: {why}")
        return snapshot

    def _is_catching_up(self) -> bool:
        """The first snapshot may be the only one that is looked at, so it waits a little for the agents' word."""
        left = self._settles_at - asyncio.get_running_loop().time()
        unread = (run for run in self._runs.values() if run.started and not run.output.is_read)
        if left > 0 and any(run.is_over or not run.status for run in unread):
            self._look_again(left)
            return True
        return False

    def _in_outage(self, why: str, last: Snapshot | None) -> Snapshot:
        nodes = last.nodes if last else [Node(index, "unreachable") for index in range(self._record.spec.nodes)]
        unknown = (node if node.presence == "ended" else replace(node, presence="unreachable") for node in nodes)
        return Snapshot(tuple(unknown), why, last.fault if last else None)

    def _scene(self) -> Scene:
        cached = next(iter(self._jobs.live.values()), None)
        if cached is not self._cached_job:
            self._job = self._cached_job = cached
        runs: dict[int, list[Run]] = {}
        for run in sorted(self._runs.values(), key=lambda run: run.pod["metadata"]["creationTimestamp"]):
            runs.setdefault(run.node, []).append(run)
        return Scene(
            self._kind,
            None if self._is_gone else self._job,
            self._is_gone,
            runs,
            self._stop,
            helpers=[pod for pod in self._pods.live.values() if self._kind.node_of(pod) is None],
            events=self._why.events,
            queued_as=self._why.queued_as,
            is_reading=any(out.tag and not out.is_read and it.has_ended for out, it, _ in self._followers.values()),
            is_settled=asyncio.get_running_loop().time() >= self._settles_at,
        )

    async def _confirm(self, scene: Scene) -> bool:
        """Ask the server before concluding anything from an absence or a deletion, since watches lag unequally.

        A cancelled job whose pods' deletion came first would otherwise be restarted as a preempted one.
        """
        told = frozenset(uid for uid, run in self._runs.items() if run.is_deleted or run.was_disturbed)
        is_missing = scene.job is None or scene.is_deleted
        absent = tuple(scene.absent) if is_missing or scene.is_concluded or scene.has_begun else ()
        doubts = (is_missing, scene.is_concluded and bool(absent), told, absent)
        if not any(doubts) or doubts == self._confirmed:
            return True
        if not self._is_gone:
            await self._ask_for_job()
            if not (self._job or self._is_gone):
                self._look_again(RECHECK)
                return True
        if absent or self._is_gone:
            listed = await self._client.list(PODS, self._namespace, self._kind.pod_selector, only_metadata=True)
            if {pod["metadata"]["uid"] for pod in listed} - self._pods.live.keys() - self._pods.deleted.keys():
                return False
        self._confirmed = doubts
        self._update_pods()
        return await self._confirm(self._scene())  # More may have changed meanwhile.

    async def _ask_for_job(self) -> None:
        """If it is not there, the record tells whether it is still to be made, and whether we deleted it."""
        was_there = self._record.started or self._job or self._jobs.deleted
        where = self._kind.resource, self._namespace, self._kind.name
        self._job = await self._client.get(*where)
        if self._job and "deletionTimestamp" not in self._job["metadata"]:
            return
        now = await Store(self._client, self._namespace).read(self._record.slot)
        current = now if now and now.name == self._record.name else None
        self._stop = (current or self._record).stop
        if current and not (was_there or current.stop):
            if not current.started:
                return
            self._job = await self._client.get(*where)  # It may have been made since we asked.
        self._is_gone = self._job is None

    def _update_pods(self) -> None:
        for pods, gone in ((self._pods.live, False), (self._pods.deleted, True)):
            for uid, pod in pods.items():
                run = self._runs.get(uid)
                if uid not in self._dismissed and not (run and run.pod is pod and run.gone == gone):
                    self._update_pod(uid, pod, gone)

    def _update_pod(self, uid: str, pod: Object, gone: bool) -> None:
        node = self._kind.node_of(pod)
        self._follow_setup(pod, node, gone)
        if node is None:
            return
        if uid not in self._runs:
            self._runs[uid] = Run(pod, node, self._kind.container, self._position(stream_name(node, pod)))
        run = self._runs[uid]
        run.update(pod, gone=gone)
        if run.started:
            follower = self._follow(run.output, pod, self._kind.container)
            if run.is_over:
                follower.end(restarted=run.restarted, gone=gone)

    def _follow_setup(self, pod: Object, node: int | None, gone: bool) -> None:
        """Init containers, and all of an initializer's pod. They may be why the job never starts."""
        sidecars = [each["name"] for each in pod["spec"].get("initContainers", ()) if each.get("restartPolicy")]
        containers = trouble.containers(pod) if node is None else dig(pod, "status", "initContainerStatuses") or ()
        for container in containers:
            name = container["name"]
            has_ended = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
            if name not in (*sidecars, *UNFOLLOWED) and (has_ended or dig(container, "state", "running")):
                stream = f"{stream_name(node or 0, pod)}/{name}"
                tag = name if node is None else f"node {node} {name}"
                follower = self._follow(Output(stream, node or 0, self._position(stream), tag=tag), pod, name)
                if has_ended or gone:
                    follower.end(restarted=container.get("restartCount", 0) > 0, gone=gone)

    def _position(self, stream: str) -> str | None:
        mark = self._record.cursor.get(stream)
        return mark.position if mark else None

    def _follow(self, output: Output, pod: Object, container: str) -> LogFollower:
        if output.stream not in self._followers:
            name = pod["metadata"]["name"]
            follower = LogFollower(self._client, self._namespace, name, container, output.since, self._changed)
            self._followers[output.stream] = output, follower, asyncio.create_task(self._pump(output, follower))
        return self._followers[output.stream][1]

    async def _pump(self, output: Output, follower: LogFollower) -> None:
        ending: Exception | None = None
        try:
            async with aclosing(follower.lines()) as batches:
                async for batch in batches:
                    await self._inbox.put((output, batch))
                    self._wake.set()
        except Exception as error:
            ending = error
        await self._inbox.put((output, ending))
        self._wake.set()

    def _take(self, output: Output, item: list[LogLine] | Exception | None) -> Iterator[Lines]:
        _, follower, task = self._followers[output.stream]
        if isinstance(item, Exception):
            raise item
        if output.is_read:
            return
        before = output.status
        yield from output.parse(item) if item else ()
        if output.has_verdict:
            task.cancel()
        elif item is None:
            if follower.trouble:
                yield output.text(f"The rest of this log cannot be read: {follower.trouble}")
            # The verdict says how many lines there were, so that those which the log has lost are counted.
            verdicts = (run.verdict for run in self._runs.values() if run.output is output)
            if total := dig(next(verdicts, None), "lines"):
                yield Lines(output.stream, output.node, total, "", [])
        output.is_read = output.has_verdict or item is None
        if output.is_read or dig(output.status, "state") != dig(before, "state"):
            self._is_stale = True
        elif output.status is not before:
            self._look_again(PROGRESS_PAUSE * self._record.spec.nodes)

    async def _mind_suspension(self) -> None:
        scene = self._scene()
        if self._was_suspended and not scene.is_suspended:
            self._settles_at = asyncio.get_running_loop().time() + SETTLING
        self._was_suspended = scene.is_suspended
        if scene.job and scene.is_suspended and scene.has_begun:
            await self._why.ask_why_suspended(scene.job)
        elif scene.is_suspended:
            for uid in [uid for uid, run in self._runs.items() if run.is_deleted]:
                self._dismissed.add(uid)
                del self._runs[uid]

    async def _explain(self, is_waiting: bool) -> None:
        if not is_waiting:
            await self._why.close()
            return
        await self._why.open(self._job)
        if (left := self._settles_at - asyncio.get_running_loop().time()) > 0:
            self._look_again(left)

    async def _observe(self, stack: AsyncExitStack, resource: Resource, selector: str) -> View:
        query = Query(resource, self._namespace, selector, names.by_name)
        return await stack.enter_async_context(observe(self._credentials, query, self._key, self._changed))

    def _changed(self) -> None:
        self._is_stale = True
        self._wake.set()

    def _look_again(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + seconds + 0.01
        if not (self._timer and loop.time() < self._timer.when() <= due):
            self._timer = loop.call_at(due, self._changed)

    async def _close(self) -> None:
        try:
            await cancel_all([task for _, _, task in self._followers.values()])
        finally:
            await self._why.close()


def _with_faults_of(last: Snapshot | None, snapshot: Snapshot) -> Snapshot:
    """A fault has ended the generation, even if its evidence goes with the pods."""
    if last is None:
        return snapshot
    nodes = tuple(
        replace(new, fault=old.fault) if old.fault and not new.fault else new
        for old, new in zip(last.nodes, snapshot.nodes, strict=True)
    )
    return replace(snapshot, nodes=nodes, fault=snapshot.fault or last.fault)
