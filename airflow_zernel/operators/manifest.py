"""Run a Kubernetes manifest that the user wrote, as it stands."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_zernel.operators.base import JobOperator, dag_folder

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_zernel.backends.kubernetes.manifests.reading import Reading
    from airflow_zernel.core.backend import Backend
    from airflow_zernel.core.log import Log
    from airflow_zernel.core.spec import Spec
    from airflow_zernel.operators.train import Duration, Later
    from airflow_zernel.runtime.manifest import RenderedManifest

SPEC_FIELDS = (
    "wait_for_completion", "queue_timeout", "start_timeout", "run_timeout", "no_retry_on", "log_dir", "cleanup",
)  # fmt: skip


class ZernelManifestOperator(JobOperator):
    """Run the one job in `manifest`, whose controller gives the verdict. `docs/manifests.md` has every argument.

    It returns what `ZernelTrainOperator` does, and on failure raises `airflow_zernel.exceptions.TrainingFailed`.
    """

    template_fields: Sequence[str] = ("manifest", "conn_id", "namespace", "custom_kind", *SPEC_FIELDS)
    template_fields_renderers = {"manifest": "yaml", "custom_kind": "json"}  # noqa: RUF012
    ui_color = "#dbe9f6"
    _rendered: RenderedManifest | None = None

    def __init__(
        self,
        *,
        manifest: Mapping[str, Any] | Sequence[Mapping[str, Any]] | Path | Later,
        conn_id: Later = "kubernetes_default",
        namespace: Later | None = None,
        custom_kind: Mapping[str, Any] | Later | None = None,
        keep_name: bool | None = None,
        deferrable: bool | None = None,
        wait_for_completion: bool | Later = True,
        queue_timeout: Duration = timedelta(hours=24),
        start_timeout: Duration = timedelta(minutes=30),
        run_timeout: Duration | None = None,
        no_retry_on: Collection[str] = ("bad_spec",),
        log_dir: Later | None = None,
        cleanup: Later = "always",
        **kwargs: Any,
    ) -> None:
        given = locals()
        super().__init__(**{"multiple_outputs": True, **kwargs})
        for name in ("deferrable", "keep_name"):
            if given[name] not in (None, True, False):
                raise TypeError(f"{name}: should be True, False or None (got {given[name]!r}).")
        self.manifest: Any = manifest
        self.conn_id: Any = conn_id
        self.namespace: Any = namespace
        self.custom_kind: Any = custom_kind
        self.keep_name = keep_name
        self.deferrable = deferrable
        for name in SPEC_FIELDS:
            setattr(self, name, given[name])

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        """Airflow stores what this returns, so `manifest` becomes a copy that is only for showing."""
        render = super().render_template
        if content is not self.manifest or self._rendered:
            return render(content, context, *args, **kwargs)
        from airflow_zernel.runtime.manifest import RenderedManifest

        self._rendered = RenderedManifest(
            content, dag_folder(self), lambda part: render(part, context, *args, **kwargs)
        )
        return self._rendered.shown

    def _describe(self, context: Context, scratch: Path, log: Log) -> tuple[Spec, dict[str, Path]]:
        from airflow_zernel.core.spec import Spec

        reading = self._read()
        given = {name: value for name in SPEC_FIELDS if (value := getattr(self, name)) is not None}
        return Spec.from_arguments({**given, "manifest": reading.manifest, "nodes": reading.pods}), {}

    def _backend(self) -> Backend:
        from airflow_zernel.runtime.connections.clusters import Cluster
        from airflow_zernel.runtime.connections.secrets import connection

        reading = self._read()
        connection("conn_id", self.conn_id)
        backend = Cluster(self.conn_id).place(reading.namespace)
        backend.companions = reading.companions
        return backend

    def _read(self) -> Reading:
        from airflow_zernel.runtime.manifest import RenderedManifest

        rendered = self._rendered or RenderedManifest(self.manifest, dag_folder(self))
        return rendered.read(self.namespace, self.custom_kind, self.keep_name)
