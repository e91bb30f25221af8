"""Run an unmodified training script on every rank of every node."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from airflow_zernel.operators.base import JobOperator, dag_folder

if TYPE_CHECKING:
    from airflow.sdk import Context, XComArg

    from airflow_zernel.core.log import Log
    from airflow_zernel.core.spec import Spec

# A Jinja template, or an upstream task's output, can stand for a value of any type.
Later: TypeAlias = "str | XComArg"
Duration: TypeAlias = "float | timedelta | Later"

SPEC_FIELDS = (
    "script", "module", "command", "args", "cwd", "files", "setup", "image", "env", "secrets",
    "nodes", "gpus_per_node", "procs_per_node", "launcher", "launcher_args",
    "wait_for_completion", "queue_timeout", "start_timeout", "run_timeout", "stall_timeout", "stop_grace",
    "max_restarts", "no_retry_on", "stop_on_nan", "checkpoint_dir", "resume_args", "resume", "metric_patterns",
    "log_nodes", "log_dir", "cleanup",
)  # fmt: skip


class ZernelTrainOperator(JobOperator):
    """Train on `target`, as one job that outlives Airflow's own processes. `docs/reference.md` has every argument.

    The task succeeds only if every rank exits 0 without having been told to stop. It returns `job`, `state`, `nodes`,
    `restarts`, `result`, `metrics`, `checkpoint`, `seconds` and `gpu_hours`, and on failure raises
    `airflow_zernel.exceptions.TrainingFailed`.
    """

    template_fields: Sequence[str] = (*SPEC_FIELDS, "code", "target")
    template_fields_renderers = {"setup": "bash", "env": "json", "files": "json", "target": "json"}  # noqa: RUF012
    ui_color = "#dbe9f6"
    files: Any

    def __init__(
        self,
        *,
        target: Mapping[str, Any] | XComArg,
        script: Path | Later | None = None,
        module: Later | None = None,
        command: Sequence[Any] | Later | None = None,
        args: Sequence[Any] | Later | None = None,
        code: Path | Mapping[str, Any] | Later | None = None,
        cwd: Path | Later | None = None,
        files: Mapping[str, Later] | Later | None = None,
        setup: Sequence[Later] | Later | None = None,
        image: Later | None = None,
        env: Mapping[str, Any] | Later | None = None,
        secrets: Mapping[str, Later] | Later | None = None,
        nodes: int | Later = 1,
        gpus_per_node: int | Later = 0,
        procs_per_node: int | Later | None = None,
        launcher: Later = "auto",
        launcher_args: Sequence[Any] | Later | None = None,
        deferrable: bool | None = None,
        wait_for_completion: bool | Later = True,
        queue_timeout: Duration = timedelta(hours=24),
        start_timeout: Duration = timedelta(minutes=30),
        run_timeout: Duration | None = None,
        stall_timeout: Duration | None = None,
        stop_grace: Duration = 60,
        max_restarts: int | Later | None = None,
        no_retry_on: Collection[str] = ("bad_spec",),
        stop_on_nan: bool | Later = False,
        checkpoint_dir: Path | Later | None = None,
        resume_args: Sequence[Any] | Later | None = None,
        resume: Later = "auto",
        metric_patterns: Mapping[str, str] | Later | None = None,
        log_nodes: Sequence[int] | Later | None = None,
        log_dir: Path | Later | None = None,
        cleanup: Later = "always",
        **kwargs: Any,
    ) -> None:
        given = locals()
        super().__init__(**{"multiple_outputs": True, **kwargs})
        if deferrable not in (None, True, False):
            raise TypeError(f"deferrable: should be True, False or None (got {deferrable!r}).")
        self.deferrable = deferrable
        self.target = target
        self.code = code
        for name in SPEC_FIELDS:
            setattr(self, name, given[name])

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        """A file that looks like JSON is still a file."""
        if content is self.files and isinstance(content, dict):
            templates = {name: text for name, text in content.items() if isinstance(text, str) and "{{" in text}
            others = {name: text for name, text in content.items() if name not in templates}
            rendered = {name: self._render_text(text, context) for name, text in templates.items()}
            return {**super().render_template(others, context, *args, **kwargs), **rendered}
        return super().render_template(content, context, *args, **kwargs)

    def _describe(self, context: Context, scratch: Path, log: Log) -> tuple[Spec, dict[str, Path]]:
        from airflow_zernel.core.spec import Spec
        from airflow_zernel.runtime.code import gather

        given = {name: value for name in SPEC_FIELDS if (value := getattr(self, name)) is not None}
        return gather(Spec.from_arguments(given), self.code, dag_folder(self), scratch, log)
