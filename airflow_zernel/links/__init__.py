"""The links on a training task's page. Airflow shows only those that have an address."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperatorLink

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator


class _JobLink(BaseOperatorLink):
    kind: str  # its key among a view's links

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        """Return the link that the job's watcher has stored, since every worker overwrites it with this."""
        from airflow_zernel.bridge.xcoms import stored_view

        view = stored_view(ti_key)
        return str(view["links"].get(self.kind, "")) if view else ""


class DashboardLink(_JobLink):
    """The link to the dashboard that the connection's `dashboard_url` names."""

    name, kind = "Dashboard", "dashboard"


class MLflowLink(_JobLink):
    """The link to the job's run in MLflow."""

    name, kind = "MLflow", "mlflow"


class WandbLink(_JobLink):
    """The link to the job's run in Weights & Biases."""

    name, kind = "Weights & Biases", "wandb"


class TensorBoardLink(_JobLink):
    """The link to the job's TensorBoard."""

    name, kind = "TensorBoard", "tensorboard"


DASHBOARD = DashboardLink()
LINKS = (DASHBOARD, MLflowLink(), WandbLink(), TensorBoardLink())


def is_web_address(url: str) -> bool:
    """Whether it is an http(s) URL. A script's output decides some links, so `javascript:` must not pass."""
    return re.fullmatch(r"https?://[!-~]{1,2000}", url) is not None
