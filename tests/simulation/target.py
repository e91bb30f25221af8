"""The in-memory target, as a pool of hosts or as a cluster. The contract suite holds it to what real backends do."""

import asyncio
import contextlib

from airflow_zernel.core.errors import Unreachable
from tests.simulation.cluster import ClusterBackend
from tests.simulation.leases import Disk
from tests.simulation.machines import Machine, Script
from tests.simulation.pool import PoolBackend

REQUEST_TIMEOUT = 4.0


class Target:
    """What all backends of a target share. Whoever simulates replaces the hooks."""

    def __init__(self, loop, kind, machines, lost_after=5.0):
        self.loop, self.is_pool, self.lost_after = loop, kind == "pool", lost_after
        self.machines = {name: Machine(name) for name in (f"gpu{n + 1}" for n in range(machines))}
        self.api = Machine("the API server")  # of a cluster, which keeps its records
        self.disk = Disk()  # that all machines share
        self.generations, self.has_room, self.admits, self.writes = [], True, True, 0
        self.has_room_for_one = False  # a cluster that is full still places each job's first node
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
