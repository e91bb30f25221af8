"""Many deferred tasks in one real triggerer.

A worker takes seconds of CPU time for each task. So their jobs are started from here, by the provider's own code, and
their triggers are written to Airflow's database as a deferral writes them. The DAG is paused, and no worker resumes it.
"""

import asyncio
import json
import time
from dataclasses import dataclass

from airflow.sdk import DAG

from airflow_zernel import ZernelTrainOperator
from airflow_zernel.bridge.xcoms import VIEW_KEY_PREFIX
from airflow_zernel.core import launch
from airflow_zernel.core.identity import Attempt, Task
from airflow_zernel.core.job import Job
from airflow_zernel.core.log import NoLog
from airflow_zernel.operators.worker import preparation
from airflow_zernel.triggers.job import ZernelJobTrigger
from benchmarks.kit import stalls
from benchmarks.kit.probes import Pulse
from tests.support import workspace
from tests.support.waiting import wait_until

AT_ONCE = 8
OWNER = Attempt(id="benchmark", try_number=1, max_tries=0)
DEFER = """
    WITH new AS (INSERT INTO trigger (classpath, kwargs, created_date) VALUES (:classpath, :kwargs, now()) RETURNING id)
    UPDATE task_instance SET state = 'deferred', try_number = 1, trigger_id = new.id
    FROM new WHERE run_id = :run AND map_index = :index
"""


@dataclass
class Window:
    """What the triggerer did in a span of time."""

    stall: stalls.Stall  # the longest
    supervisor: float  # the share of a core, for the process that serves the database and the logs
    runner: float  # and for the one that runs the triggers

    @property
    def cpu(self):
        return self.supervisor + self.runner


class Crowd:
    def __init__(self, airflow, size):
        self._airflow, self.size = airflow, size
        self._run = airflow.write_dag(f"""
            from airflow.providers.standard.operators.bash import BashOperator
            from airflow.sdk import DAG

            with DAG(DAG_ID, is_paused_upon_creation=True):
                BashOperator.partial(task_id="it").expand(bash_command=["true"] * {size + 1})
        """).trigger()
        self._logs = airflow.home / f"logs/dag_id={self._run.dag_id}/run_id={self._run.run_id}/task_id=it"
        self._stalls = workspace.folder("pulses") / self._run.run_id
        self._records, self._backend = [], None

    def start_jobs(self, arguments, hosts=None):
        """Return their triggers. `hosts` are given to the jobs in turn."""
        operator = ZernelTrainOperator(task_id="it", dag=DAG(self._run.dag_id), **arguments)
        draft = preparation.prepare_job(operator, {}, self._task(0), OWNER, workspace.folder("scratch"), NoLog())
        self._backend = draft.backend

        async def start(index):
            place = [hosts[index % len(hosts)]] if hosts else []
            record = draft.record.replace(task=self._task(index), staged=True, hosts=place)
            job = Job(draft.backend, await draft.backend.records.write(record), NoLog())
            await launch.launch(job, {})
            return job.record

        self._records = self._for_each(start, range(self.size))
        return [ZernelJobTrigger(each.slot, each.target, OWNER.model_dump()) for each in self._records]

    def states(self):
        """Of the jobs, by their records."""
        return [
            each.state for each in self._for_each(lambda each: self._backend.records.read(each.slot), self._records)
        ]

    def renew_triggerer(self):
        """Start one that has no past, and runs nothing but the probe."""
        self._airflow.triggerer.kill()
        self.dismiss()
        self._stalls.unlink(missing_ok=True)
        self._job_id = self._airflow.triggerer.start()
        self._defer(self.size, Pulse(str(self._stalls)))
        wait_until(self._stalls.exists, "the probe to start", 180)
        self.supervisor, self.runner = self._airflow.triggerer.processes()[:2]

    def defer(self, triggers, first=0, until=" starting"):
        """Wait until the log of each has this text."""
        for index, trigger in enumerate(triggers, first):
            self._defer(index, trigger)
        self.wait_for_logs(until, range(first, first + len(triggers)))

    def wait_for_logs(self, text, indexes):
        waiting = list(indexes)

        def all_have_it():
            while waiting and text in self.log(waiting[-1]):
                waiting.pop()
            return not waiting

        wait_until(all_have_it, lambda: f"{len(waiting)} triggers, such as:\n{self.log(waiting[-1])}", 900, 0.5)

    def wait_for_tabs(self):
        """Until the Training tab of each has something to show."""
        query = "SELECT 1 FROM xcom WHERE run_id = :run AND key = :key"

        def all_show():
            return len(self._airflow.sql(query, run=self._run.run_id, key=VIEW_KEY_PREFIX + OWNER.id)) >= self.size

        wait_until(all_show, "every Training tab", 900, 2)

    def wait_for_events(self, count, timeout):
        """Return how many triggers have fired."""
        limit, query = time.monotonic() + timeout, "SELECT 1 FROM task_instance WHERE run_id = :run AND state = :state"
        while True:
            fired = len(self._airflow.sql(query, run=self._run.run_id, state="scheduled"))
            if fired >= count or time.monotonic() > limit:
                return fired
            time.sleep(0.2)

    def dismiss(self):
        """Take the triggers away. Their triggerer should be dead, or they would stop their jobs."""
        statement = "UPDATE task_instance SET state = NULL, trigger_id = NULL WHERE run_id = :run"
        self._airflow.sql(statement, run=self._run.run_id)

    def close(self):
        self._airflow.triggerer.kill()
        self.dismiss()
        self._airflow.triggerer.start()  # for the rows that follow

    def log(self, index):
        for file in self._logs.glob(f"map_index={index}/attempt=1.log.trigger.{self._job_id}.*log"):
            try:
                return file.read_text(errors="replace")
            except FileNotFoundError:  # A trigger renames its file as it ends.
                return self.log(index)
        return ""

    def memory(self):
        return sum(each.memory_info().rss for each in (self.supervisor, self.runner))

    def observe(self, seconds):
        processes, began = (self.supervisor, self.runner), time.time()
        before = [sum(each.cpu_times()[:2]) for each in processes]
        time.sleep(seconds)
        used = [sum(each.cpu_times()[:2]) - was for each, was in zip(processes, before, strict=True)]
        return Window(self.longest_stall(began), *(each / (time.time() - began) for each in used))

    def longest_stall(self, since):
        probe = self._run.task("it", self.size)
        assert probe.state == "deferred", f"the probe has ended, so no stall would be seen:\n{self.log(self.size)}"
        return stalls.longest(self._stalls, since)

    def _task(self, index):
        run = self._run
        return Task(deployment="benchmarks", dag_id=run.dag_id, task_id="it", run_id=run.run_id, map_index=index)

    def _defer(self, index, trigger):
        classpath, kwargs = trigger.serialize()
        self._airflow.sql(DEFER, classpath=classpath, kwargs=json.dumps(kwargs), run=self._run.run_id, index=index)

    def _for_each(self, work, items):
        async def run():
            turns = asyncio.Semaphore(AT_ONCE)

            async def in_turn(item):
                async with turns:
                    return await work(item)

            try:
                return await asyncio.gather(*map(in_turn, items))
            finally:
                await self._backend.close()

        return asyncio.run(run())
