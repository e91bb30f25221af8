"""Keep a job's view in an XCom, where the Training tab reads it.

The key holds the attempt's id, so a trigger that wakes late cannot write over a later try. The value goes straight to
the database, as Airflow's own links do: a custom XCom backend would make a new object of every update.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import GetXCom, SetXCom

from airflow_zernel.core.facts import Snapshot
from airflow_zernel.core.identity import Attempt, Task
from airflow_zernel.core.log import Log
from airflow_zernel.core.pace import Gate, rest_after
from airflow_zernel.core.record import Record
from airflow_zernel.links import LINKS
from airflow_zernel.runtime.tab.view import CLOCKS, View
from airflow_zernel.ui import KEY_PREFIX

SHORTEST_INTERVAL, LONGEST_INTERVAL = 2.0, 30.0
# Between any two routine writes of a process. A triggerer's logs and heartbeats wait while one is served.
PACE = 0.2
# A watcher that was silent for this long may have been frozen, and replaced meanwhile.
SUSPICIOUS_SILENCE = 10.0
PATIENCE = 10.0

Ask = Callable[[Any], Awaitable[Any]]

# A new triggerer loads every job's view. Asked all at once, the last questions would outlast our patience.
_loading = Gate(4)


async def ask_from_worker(message: Any) -> Any:
    """It blocks, so that a cancelled question cannot still be in flight when the main thread asks the next."""
    return task_runner.SUPERVISOR_COMMS.send(message)


async def ask_from_trigger(message: Any) -> Any:
    comms = task_runner.SUPERVISOR_COMMS
    if not hasattr(comms, "asend"):  # `dag.test()` runs a trigger inside the worker
        return await asyncio.to_thread(comms.send, message)
    # Shielded, since before Airflow 3.3 an abandoned answer would be handed to the next question.
    return await asyncio.wait_for(asyncio.shield(comms.asend(message)), PATIENCE)


class Board:
    """A monitor's observer. It never raises: no job is worth less than its picture."""

    _free_at = 0.0

    def __init__(self, task: Task, attempt: Attempt, log: Log, ask: Ask = ask_from_trigger) -> None:
        self._where: dict[str, Any] = task.model_dump(exclude={"deployment"})
        self._key, self._try_number, self._log, self._ask = KEY_PREFIX + attempt.id, attempt.try_number, log, ask
        self._view: View | None = None
        self._stored = View()
        self._seen: tuple[Record, Snapshot] | None = None
        self._is_behind = self._has_warned = False
        self._called_at = self._due_at = self._retry_at = 0.0

    async def __call__(self, record: Record, snapshot: Snapshot) -> None:
        silence, self._called_at = time.time() - self._called_at, time.time()
        if silence > SUSPICIOUS_SILENCE:
            self._view = self._seen = None
        if (record, snapshot) != self._seen or self._is_behind:
            await self.change(lambda view: view.see(record, snapshot, time.time()), urgent=bool(record.verdict))
            self._seen = (record, snapshot) if self._view else None
        self._called_at = time.time()

    def begin(self) -> None:
        """The job is new. There is no history to load, and Airflow would log the missing XCom as an error."""
        self._view = self._view or View()

    async def change(self, edit: Callable[[View], None], *, urgent: bool = True) -> None:
        is_crowded_out = not self._view and _loading.passage().locked()
        if not urgent and (is_crowded_out or time.time() < self._retry_at):
            return
        try:
            view = self._view = self._view or await self._load()
            edit(view)
            self._is_behind = any(getattr(self._stored, name) != value for name, value in view if name not in CLOCKS)
            if self._is_behind and (urgent or self._is_due(view)):
                await self._store(view)
        except Exception as error:
            self._retry_at = time.time() + LONGEST_INTERVAL
            if not self._has_warned:
                self._log.warning(f"the Training tab is falling behind. The job is not affected. {error!r}")
            self._has_warned = True

    def _is_due(self, view: View) -> bool:
        stored = self._stored
        if (view.state, view.restart_count, view.links) != (stored.state, stored.restart_count, stored.links):
            return True
        return time.time() >= max(self._due_at, Board._free_at)

    async def _load(self) -> View:
        async with _loading.passage():
            answer = await self._ask(GetXCom(key=self._key, **self._where))
        self._stored = View.model_validate(getattr(answer, "value", None) or {"try_number": self._try_number})
        return self._stored.model_copy(deep=True)

    async def _store(self, view: View) -> None:
        now, before = time.time(), self._stored
        age = now - view.phases[-1][0] if view.phases else 0
        self._due_at, Board._free_at = now + min(max(age / 100, SHORTEST_INTERVAL), LONGEST_INTERVAL), now + PATIENCE
        try:
            await self._ask(SetXCom(key=self._key, value=view.as_json(), **self._where))
        finally:
            Board._free_at = time.time() + rest_after(time.time() - now, PACE)
        for link in LINKS:
            if (url := view.links.get(link.kind)) != before.links.get(link.kind):
                await self._ask(SetXCom(key=link.xcom_key, value=url, **self._where))
        self._stored, self._is_behind = view.model_copy(deep=True), False
