"""The operator that runs a Kubernetes manifest as the user wrote it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from airflow_zernel.core import defaults
from airflow_zernel.operators.base import JobOperator, dag_folder

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_zernel.argument_types import Duration, FilePath, Templated
    from airflow_zernel.backends.kubernetes.manifests.reading import ParsedManifest
    from airflow_zernel.core.backend import Backend
    from airflow_zernel.core.log import Log
    from airflow_zernel.core.shipping.bundle import Member
    from airflow_zernel.core.spec import Spec
    from airflow_zernel.operators.worker.manifest import RenderedManifest


class ZernelManifestOperator(JobOperator):
    """Runs the one job in a Kubernetes manifest. The job's controller decides whether it has succeeded.

    It returns what `ZernelTrainOperator` does, and on failure raises `airflow_zernel.exceptions.TrainingFailed`.
    Durations are seconds or a `timedelta`.

    :param manifest: One job and the objects that go with it: a dict, a list of dicts, YAML or JSON text, or a file. A
        relative path starts beside the DAG file. A file's name and its content are both templates.
    :param conn_id: An ordinary `kubernetes` connection.
    :param namespace: Where every object goes. By default it is the job's own namespace, or else the connection's.
    :param custom_kind: How to follow a kind of job that the provider does not know, such as `{"kind": "Sweep",
        "succeeded": "condition=Complete", "failed": "status.phase=Failed", "pods": "example.com/job={name}"}`.
    :param keep_name: Whether the job keeps the name that the manifest gives it. By default it does only if the manifest
        needs that.
    :param deferrable: The task waits in the triggerer unless this is `False`.
    :param wait_for_completion: With `False`, the task ends once the job is created.
    :param queue_timeout: How long the job may wait until its first pods all have a node.
    :param start_timeout: How long it may then take until they all run, and how long a controller may ignore the job.
    :param run_timeout: How long the job may run, from the start of its oldest pod's containers.
    :param no_retry_on: The causes of failure that skip Airflow's retries, such as `"user_error"`.
    :param log_dir: An object store's URL, which gets a log file for each pod.
    :param cleanup: When to delete the job and its pods.
    """

    template_fields: Sequence[str] = (
        "manifest", "conn_id", "namespace", "custom_kind",
        "wait_for_completion", "queue_timeout", "start_timeout", "run_timeout", "no_retry_on", "log_dir", "cleanup",
    )  # fmt: skip
    template_fields_renderers = {"manifest": "yaml", "custom_kind": "json"}  # noqa: RUF012
    ui_color = "#dbe9f6"
    _rendered: RenderedManifest | None = None

    def __init__(
        self,
        *,
        manifest: Mapping[str, Any] | Sequence[Mapping[str, Any]] | FilePath,
        conn_id: Templated = defaults.KUBERNETES_CONN_ID,
        namespace: Templated | None = None,
        custom_kind: Mapping[str, Any] | Templated | None = None,
        keep_name: bool | None = None,
        deferrable: bool | None = None,
        wait_for_completion: bool | Templated = defaults.WAIT_FOR_COMPLETION,
        queue_timeout: Duration = defaults.QUEUE_TIMEOUT,
        start_timeout: Duration = defaults.START_TIMEOUT,
        run_timeout: Duration | None = None,
        no_retry_on: Collection[str] | Templated = defaults.NO_RETRY_ON,
        log_dir: Templated | None = None,
        cleanup: Literal["always", "on_success", "never"] | Templated = defaults.CLEANUP,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"multiple_outputs": True, **kwargs})
        for name, value in (("deferrable", deferrable), ("keep_name", keep_name)):
            if value not in (None, True, False):
                raise TypeError(f"{name}: should be True, False or None (got {value!r}).")
        self.deferrable = deferrable
        self.keep_name = keep_name
        # Rendering may put a value of any type in each of these.
        self.manifest: Any = manifest
        self.conn_id: Any = conn_id
        self.namespace: Any = namespace
        self.custom_kind: Any = custom_kind
        self.wait_for_completion: Any = wait_for_completion
        self.queue_timeout: Any = queue_timeout
        self.start_timeout: Any = start_timeout
        self.run_timeout: Any = run_timeout
        self.no_retry_on: Any = no_retry_on
        self.log_dir: Any = log_dir
        self.cleanup: Any = cleanup

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        """Render `manifest` to a copy without secrets, since Airflow stores and shows what this returns."""
        render = super().render_template
        if content is not self.manifest or self._rendered:
            return render(content, context, *args, **kwargs)
        from airflow_zernel.operators.worker.manifest import RenderedManifest

        self._rendered = RenderedManifest(
            content, dag_folder(self), lambda part: render(part, context, *args, **kwargs)
        )
        return self._rendered.shown

    def _describe(self, context: Context, scratch: Path, log: Log) -> tuple[Spec, dict[str, Member]]:
        from airflow_zernel.core.arguments import ManifestArguments

        reading = self._read()
        with ManifestArguments.explaining_errors():
            arguments = ManifestArguments(
                wait_for_completion=self.wait_for_completion,
                queue_timeout=self.queue_timeout,
                start_timeout=self.start_timeout,
                run_timeout=self.run_timeout,
                no_retry_on=self.no_retry_on,
                log_dir=self.log_dir,
                cleanup=self.cleanup,
            )
        return arguments.to_spec(reading.manifest, reading.pods), {}

    def _backend(self) -> Backend:
        from airflow_zernel.bridge.connections.clusters import Cluster
        from airflow_zernel.bridge.connections.secrets import connection

        reading = self._read()
        connection("conn_id", self.conn_id)
        return Cluster(self.conn_id).place(reading.namespace, reading.companions)

    def _read(self) -> ParsedManifest:
        from airflow_zernel.operators.worker.manifest import RenderedManifest

        rendered = self._rendered or RenderedManifest(self.manifest, dag_folder(self))
        return rendered.read(self.namespace, self.custom_kind, self.keep_name)
