"""What a job was asked to do, in the form that its record stores.

These models have plain types and no input rules, which are in `arguments.py`. Their field names never change.
"""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from airflow_zernel.agent.causes import Cause
from airflow_zernel.agent.data.urls import Url, shown, worker_path
from airflow_zernel.agent.placeholders import uses
from airflow_zernel.agent.restarts import Rule
from airflow_zernel.core import defaults
from airflow_zernel.core.model import Model

Resume = Literal["auto", "always", "never"]
Cleanup = Literal["always", "on_success", "never"]


class CustomKind(Model):
    """How to follow a kind of job that the provider does not know."""

    kind: str
    succeeded: list[str]
    failed: list[str]
    pods: str


class Companion(Model):
    """An object beside a manifest's job. Its content is left out, since it may be a Secret."""

    api_version: str
    kind: str
    name: str
    namespace: str | None = None  # None for the job's own
    is_prefix: bool = False  # `name` is a `generateName`


class Manifest(Model):
    """A job as its user wrote it, which runs with no agent."""

    job: dict[str, Any]
    companions: list[Companion] = Field(default_factory=list)
    custom_kind: CustomKind | None = None
    keeps_name: bool = False
    gpus: int = 0

    @property
    def name(self) -> str:
        metadata = self.job["metadata"]
        return str(metadata.get("name") or metadata.get("generateName") or "").rstrip("-")

    @property
    def title(self) -> str:
        return f"{self.job['kind']} {self.name}".rstrip()


class Spec(Model):
    """An operator's arguments after rendering and validation, with every default filled in."""

    manifest: Manifest | None = None
    script: str | None = None
    module: str | None = None
    command: list[str] | None = None
    args: list[str] = Field(default_factory=list)
    cwd: str | None = None
    files: dict[str, str] = Field(default_factory=dict)
    setup: str | None = None
    requirements: list[str] | str = Field(default_factory=list)
    inputs: dict[str, str] = Field(default_factory=dict)
    outputs: dict[str, str] = Field(default_factory=dict)
    image: str | None = None
    env: dict[str, str] = Field(default_factory=dict)
    secrets: dict[str, str] = Field(default_factory=dict)

    nodes: int = defaults.NODES
    gpus_per_node: int = defaults.GPUS_PER_NODE
    procs_per_node: int | None = None
    launcher: str = defaults.LAUNCHER
    launcher_args: list[str] = Field(default_factory=list)
    sbatch_options: dict[str, str | None] = Field(default_factory=dict)  # a batch script's, less the job's shape
    sbatch_gpu_type: str | None = None

    wait_for_completion: bool = defaults.WAIT_FOR_COMPLETION
    queue_timeout: float = defaults.QUEUE_TIMEOUT.total_seconds()
    start_timeout: float = defaults.START_TIMEOUT.total_seconds()
    run_timeout: float | None = None
    stall_timeout: float | None = None
    stop_grace: float = defaults.STOP_GRACE

    max_restarts: int | None = None
    restart_on: list[Cause] = Field(default_factory=list)
    no_retry_on: list[Cause] = Field(default=list(defaults.NO_RETRY_ON))
    stop_on_nan: bool = defaults.STOP_ON_NAN
    checkpoint_dir: str | None = None
    checkpoint_store: str | None = None
    checkpoint_pattern: list[str] = Field(default_factory=list)
    checkpoint_backups: bool = defaults.CHECKPOINT_BACKUPS
    resume_args: list[str] = Field(default_factory=list)
    resume: Resume = defaults.RESUME
    metric_patterns: dict[str, str] = Field(default_factory=dict)

    log_nodes: list[int] | None = None
    log_dir: str | None = None
    cleanup: Cleanup = defaults.CLEANUP

    @property
    def processes(self) -> int:
        """The number of ranks on each node."""
        return self.procs_per_node or self.gpus_per_node or 1

    @property
    def gpus(self) -> int:
        """The number of GPUs on all nodes together."""
        return self.manifest.gpus if self.manifest else self.nodes * self.gpus_per_node

    @property
    def may_move(self) -> bool:
        """Whether Airflow ever starts a new generation. A manifest's job is restarted only by its controller."""
        return self.wait_for_completion and not self.manifest

    @property
    def launcher_name(self) -> str:
        if self.launcher != "auto":
            return self.launcher
        return "direct" if self.command else "torchrun"

    @property
    def program(self) -> list[str]:
        """What each rank runs, with its arguments."""
        return [*(self.command or ([self.script] if self.script else ["-m", self.module or ""])), *self.args]

    @property
    def restart_rule(self) -> Rule:
        default = defaults.RESTARTS_WITH_CHECKPOINTS if self.checkpoint_dir and self.wait_for_completion else 0
        return Rule(
            limit=default if self.max_restarts is None else self.max_restarts,
            is_limit_given=self.max_restarts is not None,
            has_checkpoint_dir=bool(self.checkpoint_dir),
            restart_on=self.restart_on,
            no_retry_on=self.no_retry_on,
        )

    @property
    def is_told_to_resume(self) -> bool:
        """Whether a checkpoint's path reaches the script. If not, it may still look for one itself."""
        texts = (*self.program, *self.env.values(), *self.files.values())
        return bool(self.resume_args) or uses("checkpoint", texts)

    @property
    def checkpoint_folder(self) -> str | None:
        """`checkpoint_dir`, unless that is a URL."""
        return None if "://" in (self.checkpoint_dir or "") else self.checkpoint_dir

    @property
    def urls(self) -> dict[str, Url]:
        """Those that the nodes read or write, each by the argument that names it."""
        places = {f"inputs[{path!r}]": place for path, place in self.inputs.items()}
        places |= {f"outputs[{path!r}]": place for path, place in self.outputs.items()}
        places |= {"checkpoint_store": self.checkpoint_store} if self.checkpoint_store else {}
        return {argument: Url.parse(place) for argument, place in places.items() if not worker_path(place)}

    @property
    def has_inputs_from_worker(self) -> bool:
        return any(map(worker_path, self.inputs.values()))

    @property
    def has_outputs_for_worker(self) -> bool:
        return any(map(worker_path, self.outputs.values()))

    @property
    def data_rows(self) -> dict[str, str | None]:
        """What a plan shows of the files that travel."""
        return {
            "requirements": self.requirements if isinstance(self.requirements, str) else ", ".join(self.requirements),
            "inputs": "\n".join(f"{path} from {shown(place)}" for path, place in self.inputs.items()),
            "outputs": "\n".join(f"{path} to {shown(place)}" for path, place in self.outputs.items()),
            "checkpoint_store": self.checkpoint_store,
        }

    def trains_as(self, other: Spec) -> bool:
        """Whether both leave the same files, wherever those are then stored."""
        deciding = {"script", "module", "command", "args", "cwd", "files", "env", "inputs", "nodes", "checkpoint_dir"}
        is_same = self.model_dump(include=deciding) == other.model_dump(include=deciding)
        return is_same and self.outputs.keys() == other.outputs.keys()

    @property
    def log_url(self) -> str | None:
        return self.log_dir if self.log_dir and not self.log_dir.startswith(("/", "~")) else None
