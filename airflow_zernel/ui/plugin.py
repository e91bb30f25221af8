"""Registers the Training tab. It uses the `airflow.plugins` entry point: Airflow skips a provider's own plugins."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow.plugins_manager import AirflowPlugin

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send


class _LazyApp:
    """Imports the routes on first use. Every task loads the plugins, and should not wait for a web framework."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from airflow_zernel.ui.routes import app

        await app(scope, receive, send)


class ZernelPlugin(AirflowPlugin):
    """The Airflow plugin that adds the Training tab."""

    name = "zernel"
    fastapi_apps = [{"name": "Zernel", "url_prefix": "/zernel", "app": _LazyApp()}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Training",
            "url_route": "training",
            "destination": "task_instance",
            # Relative to the UI's <base>, so that it also holds for an Airflow that is served under a path.
            "href": "zernel/?dag_id={DAG_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}&run_id={RUN_ID}",
        }
    ]
