"""What a worker needs of the operator that owns a job."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_zernel.core.backend import Backend
    from airflow_zernel.core.log import Log
    from airflow_zernel.core.shipping.bundle import Member
    from airflow_zernel.core.spec import Spec


class JobOwner(BaseOperator):
    """An operator that can turn its rendered arguments into a job. It raises `BadSpec` for a wrong one."""

    deferrable: bool | None
    run_timeout: Any
    no_retry_on: Collection[str]

    def _describe(self, context: Context, scratch: Path, log: Log) -> tuple[Spec, dict[str, Member]]:
        """Return the spec, and the files to ship by their names in the bundle."""
        raise NotImplementedError

    def _render_place(self, context: Context) -> None:
        """Try again the templates that `_backend` needs, if they failed at a resume. Raises `Unreachable`."""
        raise NotImplementedError

    def _backend(self) -> Backend:
        raise NotImplementedError
