"""Virtual time, and simulated processes that can be frozen or killed between any two awaits.

The libraries that give asyncio a virtual clock have one loop, and cannot hold back the tasks of one process.
"""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

EPOCH = 1_900_000_000.0


class Scheduler:
    """Runs the callbacks of all processes, one at a time. Time passes only when none is ready."""

    def __init__(self):
        self.now, self.current = 0.0, None
        self.ready, self._timers, self._order = deque(), [], itertools.count()
        self.processes, self.errors = [], []

    def at(self, when, call):
        heapq.heappush(self._timers, (when, next(self._order), call))

    def step(self, until):
        """Run the next callback, and return it. Return None if there is none before `until`."""
        while not self.ready:
            if not self._timers or self._timers[0][0] > until:
                self.now = max(self.now, until)
                return None
            when, _, call = heapq.heappop(self._timers)
            if not call.is_cancelled:
                self.now = max(self.now, when)
                self.ready.append(call)
        call = self.ready.popleft()
        process = call.process
        if process.is_paused:
            process.held.append(call)
        elif not call.is_cancelled:
            self.current = process
            asyncio._set_running_loop(process)
            call.context.run(call.function, *call.arguments)
        return call

    def close(self):
        """Unwind every task, so that none is left to the garbage collector."""
        self._timers.clear()
        self.ready = deque(call for call in self.ready if call.process is not self.processes[0])
        for process in self.processes:
            process.resume()
            process.is_dead = True
        while tasks := [task for process in self.processes for task in process.tasks if not task.done()]:
            for task in tasks:
                task.cancel()
            while self.ready:
                self.step(self.now)
        for task in (task for process in self.processes for task in process.tasks):
            task.cancelled() or task.exception()
        asyncio._set_running_loop(None)

    # What the product sees as the module `time`.

    def time(self):
        return EPOCH + self.now + self.current.skew

    def monotonic(self):
        return self.current.time()


class Process(asyncio.AbstractEventLoop):
    """One process's event loop. Its monotonic clock has an origin of its own, and its wall clock may be wrong."""

    def __init__(self, scheduler, name, skew=0.0):
        self.scheduler, self.name, self.skew = scheduler, name, skew
        self.is_paused = self.is_dead = False
        self.held, self.tasks = [], []
        self._origin = 1000.0 * len(scheduler.processes)
        scheduler.processes.append(self)

    def freeze(self):
        self.is_paused = True

    def resume(self):
        self.is_paused = False
        self.scheduler.ready.extend(self.held)
        self.held.clear()

    def kill(self):
        if not self.is_dead:
            self.is_paused = self.is_dead = True

    def time(self):
        return self._origin + self.scheduler.now

    def call_soon(self, callback, *args, context=None):
        self.scheduler.ready.append(call := _Call(self, callback, args, context))
        return call

    def call_later(self, delay, callback, *args, context=None):
        self.scheduler.at(self.scheduler.now + delay, call := _Call(self, callback, args, context))
        return call

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self.time(), callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        self.tasks.append(task := asyncio.Task(coro, loop=self, **options))
        return task

    def call_exception_handler(self, context):
        self.scheduler.errors.append(context)

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False


class _Call:
    __slots__ = ("arguments", "context", "function", "is_cancelled", "process")

    def __init__(self, process, function, arguments, context):
        self.process, self.function, self.arguments = process, function, arguments
        self.context, self.is_cancelled = context or contextvars.copy_context(), False

    def cancel(self):
        self.is_cancelled = True
