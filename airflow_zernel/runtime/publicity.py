"""What a worker tells the rest of Airflow about its job: the Training tab, links, asset events and metrics."""

from __future__ import annotations

import re
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.sdk import Asset, BaseHook
from airflow.sdk.definitions.asset import AssetRef

from airflow_zernel import compat
from airflow_zernel.core.blocking import run_blocking
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.links import DASHBOARD, is_web_address
from airflow_zernel.runtime import identity, outcome
from airflow_zernel.runtime.tab.board import Board, ask_from_worker
from airflow_zernel.runtime.tab.view import View

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

PLACEHOLDER = re.compile(r"\{(job|namespace|dag_id|task_id|run_id|from|to)\}")


class Publicity:
    def __init__(self, operator: BaseOperator, context: Context, log: Log) -> None:
        self._operator, self._context, self._log = operator, context, log
        self._began, ti = time.time(), context["ti"]
        self.board = Board(identity.task_of(ti, ""), identity.attempt_of(ti), log, ask_from_worker)

    async def show(self, record: Record) -> None:
        """The job has been submitted, adopted or taken up again."""
        url = self._dashboard(record)
        if record.created_at >= self._began:
            self.board.begin()

        def edit(view: View) -> None:
            view.see(record, None, time.time())
            view.link(DASHBOARD.kind, url)

        await self.board.change(edit)

    def show_failure(self, diagnosis: Diagnosis) -> None:
        run_blocking(self.board.change(lambda view: view.fail(diagnosis)))

    def conclude(self, record: Record) -> None:
        """The job has its verdict, or is being left to run on its own."""
        run_blocking(self.show(record))
        fill_outlet_events(self._operator, self._context, outcome.summary(record))
        try:
            if record.verdict:
                _emit_metrics(record)
        except Exception as error:  # Airflow 3.1 raises for a name that OpenTelemetry finds too long
            self._log.warning(f"the job's metrics were not all sent. {error!r}")

    def _dashboard(self, record: Record) -> str:
        conn_id = record.target.get("conn_id")
        try:
            pattern = conn_id and BaseHook.get_connection(conn_id).extra_dejson.get("dashboard_url")
        except Exception:  # the backend has the same trouble, and says so
            return ""
        url = _dashboard_url(str(pattern), record) if pattern else ""
        if url and not is_web_address(url):
            self._log.warning(f"dashboard_url in the connection {conn_id} should be an http(s) URL with no spaces.")
        return url


def fill_outlet_events(operator: BaseOperator, context: Context, summary: dict[str, Any]) -> None:
    """Airflow sends them only if the task succeeds."""
    extra = {name: value for name, value in summary.items() if name in ("job", "checkpoint", "metrics")}
    for outlet in operator.outlets:
        if isinstance(outlet, Asset | AssetRef):
            context["outlet_events"][outlet].extra.update(extra)


def _dashboard_url(pattern: str, record: Record) -> str:
    """`from` and `to` are as Grafana takes them, with a minute to spare on each side."""
    values = {
        **record.task.model_dump(),
        "job": record.slot,
        "namespace": record.target.get("namespace", ""),
        "from": int(record.created_at - 60) * 1000,
        "to": int(record.verdict.at + 60) * 1000 if record.verdict else "now",
    }
    return PLACEHOLDER.sub(lambda match: quote(str(values[match[1]]), safe=""), pattern.strip())


def _emit_metrics(record: Record) -> None:
    stats, task = compat.stats(), record.task
    tags = {"dag_id": task.dag_id, "task_id": task.task_id, "target": record.target["type"], "state": record.state}
    suffixes = [""]
    # As Airflow does, once more with the task in the name, for a StatsD that drops tags.
    if compat.conf.getboolean("metrics", "legacy_names_on", fallback=True):
        suffixes.append(f".{_name_part(task.dag_id)}.{_name_part(task.task_id)}")
    for suffix in suffixes:
        stats.timing(f"zernel.queue_time{suffix}", timedelta(seconds=record.seconds.queued), tags=tags)
        stats.incr(f"zernel.restarts{suffix}", len(record.restarts), tags=tags)
        stats.gauge(f"zernel.gpu_hours{suffix}", record.gpu_hours, tags=tags)


def _name_part(name: str) -> str:
    """A metric's name is ASCII, and a dot in it, as a task group has, would begin another level."""
    return re.sub(r"[^\w-]", "_", name.replace(".", "__"), flags=re.ASCII)
