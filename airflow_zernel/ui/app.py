"""Serve the Training tab: a static page with no data in it, and the views that it asks for."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag
from airflow.models import DagRun, TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.staticfiles import StaticFiles
from sqlalchemy import select
from sqlalchemy.orm import Session
from sqlalchemy.sql import Select

from airflow_zernel.ui import KEY_PREFIX

RECENT_RUNS = 12
BRIEF = ("state", "metrics", "seconds", "gpu_hours", "restart_count")
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

# Airflow puts no check in front of a plugin's routes. These are the ones that its own API has for the same data.
ENTITIES = (DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)
api = APIRouter(prefix="/dags/{dag_id}", dependencies=[Depends(requires_access_dag("GET", each)) for each in ENTITIES])
MapIndex = Annotated[int, Query(ge=-1, lt=2**31)]


@api.get("/view")
def view(dag_id: str, run_id: str, task_id: str, map_index: MapIndex = -1) -> dict[str, Any]:
    where = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}
    with create_session() as session:
        task = session.execute(select(TaskInstance.state, TaskInstance.try_number).filter_by(**where)).first()
        if task is None:
            raise HTTPException(404, "There is no such task instance.")
        return {"now": time.time(), "task": task._asdict(), "view": _newest_view(session, **where)}


@api.get("/runs")
def runs(dag_id: str, task_id: str, map_index: MapIndex = -1) -> list[dict[str, Any]]:
    """The task's latest runs that had a job, newest first."""
    where = {"dag_id": dag_id, "task_id": task_id, "map_index": map_index}
    has_view = _views(**where).where(XComModel.dag_run_id == DagRun.id).exists()
    latest = select(DagRun.run_id, DagRun.run_after).where(DagRun.dag_id == dag_id, has_view)
    with create_session() as session:
        rows = session.execute(latest.order_by(DagRun.run_after.desc(), DagRun.id.desc()).limit(RECENT_RUNS)).all()
        views = [(row, _newest_view(session, run_id=row.run_id, **where) or {}) for row in rows]
    return [{**row._asdict(), **{name: each[name] for name in BRIEF}} for row, each in views if each.get("job")]


def _views(**where: Any) -> Select[Any]:
    return select(XComModel.value).filter_by(**where).where(XComModel.key.startswith(KEY_PREFIX, autoescape=True))


def _newest_view(session: Session, **where: Any) -> dict[str, Any] | None:
    found: dict[str, Any] | None = session.scalar(_views(**where).order_by(XComModel.key.desc()).limit(1))
    return found


app = FastAPI(openapi_url=None)
app.include_router(api)
app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))


@app.middleware("http")
async def add_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await call_next(request)
    response.headers.update(HEADERS)
    return response
