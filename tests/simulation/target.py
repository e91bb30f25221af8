"""The in-memory target, as a pool of hosts or as a cluster. The contract suite holds it to what real backends do."""

import asyncio
import contextlib
import time
from functools import partial

from airflow_zernel.agent.serve.records import accepts
from airflow_zernel.backends.remote.pool import Pool, at_once
from airflow_zernel.backends.remote.records import ReplicatedRecordStore
from airflow_zernel.core.errors import Conflict, NotStarted, Unreachable, UnreadableRecord
from airflow_zernel.core.facts import Fault, Found, Lines, Node, Snapshot
from airflow_zernel.core.record import Record
from airflow_zernel.core.stored import dump_record, load_record
from tests.simulation.machines import KEPT_LINES, Generation, Machine, Script

REQUEST_TIMEOUT = 4.0


class Target:
    """What all backends of a target share. Whoever simulates replaces the hooks."""

    def __init__(self, loop, kind, machines, lost_after=5.0):
        self.loop, self.is_pool, self.lost_after = loop, kind == "pool", lost_after
        self.machines = {name: Machine(name) for name in (f"gpu{n + 1}" for n in range(machines))}
        self.api = Machine("the API server")  # of a cluster, which keeps its records
        self.generations, self.has_room, self.admits, self.writes = [], True, True, 0
        self.version, self._watchers = 0, []

    # Hooks.

    def script_for(self, record):
        return Script()

    def next_fate(self, is_write):
        """What becomes of the next request, and after how many seconds."""
        return "answered", 0

    def may_succeed(self, generation):
        return True

    def on_launch(self, generation):
        pass

    def on_stop(self, generation, record):
        pass

    def on_no_answer(self, is_write):
        pass

    def on_search(self, silent):
        pass

    def watching(self):
        return contextlib.nullcontext()

    def on_watch(self, generation):
        pass

    # What backends use.

    def backend(self):
        return (PoolBackend if self.is_pool else ClusterBackend)(self)

    async def request(self, machine, act, *, is_write=False):
        """Carry a request to a machine, and its reply back. Either may be slow or lost."""
        fate, seconds = self.next_fate(is_write)
        fate = "lost" if is_write and machine.is_read_only else fate
        await asyncio.sleep(seconds if fate == "slow" else 0)
        if fate == "late":
            self.loop.call_later(REQUEST_TIMEOUT + seconds, lambda: machine.answers and act())
        elif machine.answers and fate != "lost":
            result = act()
            await asyncio.sleep(seconds if fate == "slow reply" else 0)
            if fate != "reply lost":
                return result
        await asyncio.sleep(REQUEST_TIMEOUT if machine.answers else 0.5)
        self.on_no_answer(is_write)
        raise Unreachable(f"{machine.name} does not answer")

    def generation(self, record):
        """Hosts tell two jobs of one name apart, and a cluster does not."""
        for each in reversed(self.generations):
            has_name = (each.slot, each.number) == (record.slot, record.generation)
            if has_name and (each.created_at == record.created_at or not (self.is_pool or each.agents[0].is_removed)):
                return each
        return None

    def changed(self):
        self.version += 1
        watchers, self._watchers = self._watchers, []
        for watcher in watchers:
            watcher.done() or watcher.set_result(None)

    async def wait_for_change(self, version):
        if version == self.version:
            self._watchers.append(watcher := asyncio.get_running_loop().create_future())
            await watcher


class _Backend:
    code_limit = 2**20

    def __init__(self, target):
        self._target, self.lost_after = target, target.lost_after
        self.target = {"type": "memory"}

    def plan(self, record):
        return record.name

    async def check(self, record, log):
        await asyncio.sleep(0)

    async def stage(self, record, bundle, log):
        await asyncio.sleep(0)

    async def close(self):
        pass

    async def watch(self, record):
        target, shown = self._target, None
        sent = {stream: int(mark.position or 0) for stream, mark in record.cursor.items()}
        with target.watching():
            while True:
                version, generation = target.version, target.generation(record)
                target.on_watch(generation)
                snapshot = self._snapshot(record, generation, shown)
                for batch in [*self._new_lines(generation, sent)] if generation else ():
                    yield batch
                if snapshot != shown:
                    yield (shown := snapshot)
                await target.wait_for_change(version)

    def _new_lines(self, generation, sent):
        for agent in generation.agents:
            stream = f"{generation.number}-{agent.index}"
            first = max(sent.get(stream, 0), agent.printed - KEPT_LINES)
            if self._has_log(agent) and first < agent.printed:
                lines = [f"line {generation.id} {agent.index} {n}" for n in range(first, agent.printed)]
                sent[stream] = agent.printed
                yield Lines(stream, agent.index, first, f"rank {agent.index}", lines, str(first))

    def _found(self, slot, machine=None):
        return [
            Found(each.number, agent.machine.name, self._may_run(agent), partial(self._stop_found, each, agent))
            for each in self._target.generations
            for agent in each.agents
            if each.slot == slot and machine in (None, agent.machine) and (agent.is_alive or not agent.is_removed)
        ]

    def _may_run(self, agent):
        """A cluster starts a waiting pod by itself."""
        return agent.is_alive or not (self._target.is_pool or agent.state or agent.stop_requested)

    def _remove(self, record, machine=None):
        for each in self._target.generations:
            if each.slot == record.slot and each.number <= record.generation:
                for agent in (agent for agent in each.agents if machine in (None, agent.machine)):
                    self._remove_node(each, agent)
        self._target.changed()

    @staticmethod
    def _time_left(record):
        return record.deadline and record.deadline - time.time()


class PoolBackend(_Backend):
    """Like SSH hosts: we place the nodes, and the real replicated store keeps the records."""

    def __init__(self, target):
        super().__init__(target)
        self._pool = _Pool(target)
        self.records = ReplicatedRecordStore(self._pool)

    async def place(self, record):
        await asyncio.sleep(0)
        return self._free(record)

    async def start(self, record, secrets, token):
        try:
            await self.records.spread(record)
        except Unreachable as error:
            silent = [name for name in record.hosts if not self._target.machines[name].answers]
            raise NotStarted(str(error), silent) from None
        start = partial(self._start_node, record, self._time_left(record))
        if await self._on(record.hosts[0], partial(start, 0)):
            (await at_once({n: self._on(h, partial(start, n)) for n, h in enumerate(record.hosts) if n})).complete()
        else:
            await self.stop(record)

    async def snapshot(self, record, *, with_progress=False):
        await asyncio.sleep(0)
        return self._snapshot(record, self._target.generation(record), None)

    async def find(self, slot, draft=None):
        machines = self._target.machines
        found = await at_once({name: self._on(name, partial(self._found, slot, m)) for name, m in machines.items()})
        self._target.on_search(found.missing)
        return [each for on_host in found.given.values() for each in on_host]

    async def stop(self, record):
        hosts = enumerate(record.hosts or ())
        (await at_once({n: self._on(host, partial(self._stop_node, record, n)) for n, host in hosts})).complete()

    async def remove(self, record, *, keep_code=False):
        machines = self._target.machines
        await at_once({name: self._on(name, partial(self._remove, record, m)) for name, m in machines.items()})

    def _on(self, host, act):
        return self._target.request(self._target.machines[host], act)

    def _free(self, record):
        names = [name for name, machine in self._target.machines.items() if machine.answers]
        if self._target.has_room and len(names) >= record.spec.nodes and self._pool.is_majority(names):
            return sorted(names, key=lambda name: name in record.avoid)[: record.spec.nodes]
        return None

    def _generation(self, record):
        target = self._target
        if not (generation := target.generation(record)):
            generation = Generation(target, record, [target.machines[name] for name in record.hosts])
            target.generations.append(generation)
        return generation

    def _start_node(self, record, time_left, index):
        generation = self._generation(record)
        agent = generation.agents[index]
        if agent.is_removed:  # nothing in its folder remembers it
            return False
        copy = agent.machine.copies.get(record.slot)
        if (
            not agent.state
            and copy
            and (copy["startable"], copy["created_at"]) != (record.generation, record.created_at)
        ):
            agent.stop_requested = True
        generation.start(agent, time_left)
        return agent.state is not None

    def _stop_node(self, record, index):
        generation = self._generation(record)
        self._target.on_stop(generation, record)
        generation.request_stop(generation.agents[index])

    async def _stop_found(self, generation, agent):
        def stop():
            self._target.on_stop(generation, None)
            generation.request_stop(agent)

        await self._target.request(agent.machine, stop)

    @staticmethod
    def _remove_node(generation, agent):
        generation.kill(agent, None)
        agent.is_removed = True

    @staticmethod
    def _has_log(agent):
        return agent.machine.answers and not agent.is_removed

    def _snapshot(self, record, generation, before):
        if not record.hosts:
            nodes, has_room = tuple(Node(n, "queued") for n in range(record.spec.nodes)), bool(self._free(record))
            return Snapshot(nodes, None if has_room else "free hosts", has_room=has_room)
        nodes = tuple(self._node(record, generation, n, before) for n in range(record.spec.nodes))
        silent = [node.host for node in nodes if node.presence == "unreachable"]
        return Snapshot(nodes, f"{', '.join(silent)} to answer" if silent else None)

    def _node(self, record, generation, index, before):
        host, agent = record.hosts[index], generation and generation.agents[index]
        known = before.nodes[index] if before else Node(index, "starting", host)
        if known.presence == "ended":
            return known
        if not self._target.machines[host].answers:
            return Node(index, "unreachable", host, status=known.status)
        if agent and agent.is_removed and (record.started or known.status):
            generation.kill(agent, None)
            return Node(index, "ended", host, status=known.status, fault=Fault("node_lost", "Its folder is gone."))
        if not (agent and agent.state):
            return Node(index, "ended" if agent and agent.stop_requested else "starting", host)
        return Node(index, "up" if agent.is_alive else "ended", host, status=agent.status, fault=agent.fault)


class _Pool(Pool):
    def __init__(self, target):
        self.names, self._target = list(target.machines), target

    async def ask(self, name, operation, /, **arguments):
        machine = self._target.machines[name]
        act = getattr(self, operation.replace("records.", "_"))
        return await self._target.request(
            machine, partial(act, machine.copies, **arguments), is_write=act == self._store
        )

    @staticmethod
    def _read(copies, slot):
        return copies.get(slot)

    @staticmethod
    def _peek(copies, slot):
        return (copy := copies.get(slot)) and {**copy, "record": copy["record"] and "..."}

    @staticmethod
    def _all(copies, deployment):
        return [copy for copy in copies.values() if copy["deployment"] == deployment]

    @staticmethod
    def _store(copies, copy, replaces):
        if is_accepted := accepts(copies.get(copy["slot"]), copy, replaces):
            copies[copy["slot"]] = copy
        return is_accepted


class ClusterBackend(_Backend):
    """Like Kubernetes: one server has the records and places the nodes, and a stop deletes the pods and their logs."""

    def __init__(self, target):
        super().__init__(target)
        self.records = _ClusterRecords(target)

    async def place(self, record):
        return []

    async def start(self, record, secrets, token):
        await self._api(partial(self._create, record, self._time_left(record)))
        if not self._target.admits:
            raise Unreachable("a webhook does not answer")

    async def snapshot(self, record, *, with_progress=False):
        return await self._api(lambda: self._snapshot(record, self._target.generation(record), None))

    async def find(self, slot, draft=None):
        return await self._api(partial(self._found, slot))

    async def stop(self, record):
        def stop():
            if generation := self._target.generation(record):
                self._target.on_stop(generation, record)
                delete_pods(self._target, generation)

        await self._api(stop)

    async def remove(self, record, *, keep_code=False):
        await self._api(partial(self._remove, record))

    def _api(self, act):
        return self._target.request(self._target.api, act)

    def _create(self, record, time_left):
        target, now = self._target, self.records.stored(record.slot)
        is_wanted = isinstance(now, Record) and now.is_same_job(record) and now.generation == record.generation
        if is_wanted and not (now.stop or now.verdict) and target.admits and not target.generation(record):
            machines = sorted(target.machines.values(), key=lambda each: (not each.answers, each.name in record.avoid))
            target.generations.append(generation := Generation(target, record, machines[: record.spec.nodes]))
            self._schedule(generation, time_left)

    def _schedule(self, generation, time_left):
        target = self._target
        if target.has_room and all(agent.machine.answers for agent in generation.agents):
            for agent in generation.agents:
                generation.start(agent, time_left)
        elif not generation.agents[0].stop_requested:
            target.loop.call_later(5, self._schedule, generation, time_left)
        target.changed()

    async def _stop_found(self, generation, agent):
        def stop():
            self._target.on_stop(generation, None)
            delete_pods(self._target, generation)

        await self._api(stop)

    def _remove_node(self, generation, agent):
        delete_pods(self._target, generation)

    def _has_log(self, agent):
        return self._target.api.answers and agent.machine.answers and not agent.is_removed

    def _snapshot(self, record, generation, before):
        count, waiting = record.spec.nodes, None
        if not self._target.api.answers:
            nodes = before.nodes if before else [Node(n, "unreachable") for n in range(count)]
            silent = (Node(n.index, "unreachable", n.host, status=n.status) for n in nodes)
            nodes = tuple(old if old.presence == "ended" else new for old, new in zip(nodes, silent, strict=True))
            return Snapshot(nodes, "the API server to answer")
        if not generation:
            now = self.records.stored(record.slot)
            is_stopped = record.hosts is not None and not (isinstance(now, Record) and now.stop is None)
            nodes = tuple(Node(n, "ended" if is_stopped else "queued") for n in range(count))
            return Snapshot(nodes, has_room=record.hosts is None)
        nodes = tuple(self._node(agent, before and before.nodes[agent.index]) for agent in generation.agents)
        if any(node.presence in ("queued", "unreachable") for node in nodes):
            waiting = "a machine"
        is_deleted = generation.is_deleted
        return Snapshot(nodes, waiting, Fault("cancelled", "The job was deleted.") if is_deleted else None)

    @staticmethod
    def _node(agent, known):
        index, host, status = agent.index, agent.machine.name, known.status if known else None
        if agent.has_vanished:
            return Node(index, "vanished", host, status=status, fault=Fault("node_lost", "Its pod is gone."))
        if agent.is_removed:
            return Node(index, "ended", host, status=status)
        if not agent.state:
            return Node(index, "queued")
        if not agent.machine.answers:
            return known if known and known.presence == "ended" else Node(index, "unreachable", host, status=status)
        return Node(index, "up" if agent.is_alive else "ended", host, status=agent.status, fault=agent.fault)


def delete_pods(target, generation):
    """Each pod stops once its machine hears of it, and then goes, with its log."""

    def delete(agent, has_ended):
        if has_ended:
            agent.is_removed = True
        elif agent.machine.answers or not agent.state:
            generation.request_stop(agent)
        if not agent.is_removed:
            is_done = agent.stop_requested and not agent.is_alive and (agent.machine.answers or not agent.state)
            target.loop.call_later(0.2 if is_done else 2, delete, agent, is_done)
        elif has_ended:
            target.changed()

    if not generation.is_deleted:
        generation.is_deleted = True
        for agent in generation.agents:
            delete(agent, False)


class _ClusterRecords:
    def __init__(self, target):
        self._target, self._texts = target, target.api.copies

    def stored(self, slot):
        return load_record(self._texts[slot][1], slot, self._texts[slot][0]) if slot in self._texts else None

    async def read(self, slot, nodes=None):
        record = await self._target.request(self._target.api, partial(self.stored, slot))
        if isinstance(record, UnreadableRecord):
            raise record
        return record

    async def write(self, record):
        def write():
            if self._texts.get(record.slot, [None])[0] != record.revision:
                return None
            self._target.writes += 1
            self._texts[record.slot] = str(self._target.writes), dump_record(record)
            self._target.changed()
            return str(self._target.writes)

        if revision := await self._target.request(self._target.api, write, is_write=True):
            return record.replace(revision=revision)
        raise Conflict(f"The record of {record.slot} has changed.")

    async def list(self, deployment):
        records = await self._target.request(self._target.api, lambda: [*map(self.stored, self._texts)])
        return [each for each in records if isinstance(each, UnreadableRecord) or each.task.deployment == deployment]

    async def delete(self, record):
        def delete():
            if self._texts.get(record.slot, [None])[0] == record.revision:
                del self._texts[record.slot]

        await self._target.request(self._target.api, delete)
