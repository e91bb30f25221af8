"""The links on a training task's page. Airflow shows only those that have an address."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperatorLink

from airflow_zernel.ui import KEY_PREFIX

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator


class _JobLink(BaseOperatorLink):
    kind: str  # its key among a view's links

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        """Whoever follows the job stores the link. Each worker that leaves stores what this returns over it."""
        from airflow.sdk.execution_time import task_runner
        from airflow.sdk.execution_time.comms import GetXCom

        where = {name: getattr(ti_key, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        answer = task_runner.SUPERVISOR_COMMS.send(GetXCom(key=f"{KEY_PREFIX}{ti_key.id}", **where))
        view = getattr(answer, "value", None)
        return str(view["links"].get(self.kind, "")) if view else ""


class DashboardLink(_JobLink):
    name, kind = "Dashboard", "dashboard"


class MLflowLink(_JobLink):
    name, kind = "MLflow", "mlflow"


class WandbLink(_JobLink):
    name, kind = "Weights & Biases", "wandb"


class TensorBoardLink(_JobLink):
    name, kind = "TensorBoard", "tensorboard"


DASHBOARD = DashboardLink()
LINKS = (DASHBOARD, MLflowLink(), WandbLink(), TensorBoardLink())


def is_web_address(url: str) -> bool:
    """A script's output decides where some links lead, so `javascript:` and its like must not pass."""
    return re.fullmatch(r"https?://[!-~]{1,2000}", url) is not None
