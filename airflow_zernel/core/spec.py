"""What the user asked for, after templates are rendered, checked and with every default filled in."""

from __future__ import annotations

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from airflow_zernel.agent.launchers import LAUNCHERS
from airflow_zernel.core.model import Model, Name, Seconds, SecondsOrZero, Text, matching

# The record holds the spec, and a ConfigMap holds 1 MiB.
MAX_SPEC_BYTES = 512 * 1024
# Linux starts no program with a longer argument or environment variable.
MAX_WORD_BYTES = 128 * 1024

Cause = Literal[
    "user_error",
    "import_error",
    "gpu_out_of_memory",
    "host_out_of_memory",
    "shared_memory",
    "disk_full",
    "diverged",
    "hardware",
    "driver",
    "network",
    "port_in_use",
    "stalled",
    "node_lost",
    "preempted",
    "image_pull",
    "unschedulable",
    "timeout",
    "cancelled",
    "bad_spec",
    "unknown",
]


def _inside_folder(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.name:
        raise ValueError("should be a file's path inside the working directory, such as 'conf/train.yaml'")
    return name


def _with_one_group(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"should be a regular expression: {error}") from None
    if groups != 1:
        raise ValueError(r"should have one group, around the number, as in 'loss (\S+)'")
    return pattern


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("should be a list with one item for each word, such as ['--epochs', '3']")
    return value


def _as_shell_command(value: Any) -> Any:
    return ["sh", "-c", value] if isinstance(value, str) and value.strip() else _as_list(value)


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_script(value: Any) -> Any:
    return "\n".join(value) if isinstance(value, list | tuple) and all(isinstance(x, str) for x in value) else value


Words = Annotated[list[Text], BeforeValidator(_as_list)]
EnvName = Annotated[str, matching(r"[^=\0\s]+", "should be an environment variable's name, without '=' or spaces")]
SecretRef = Annotated[
    str, matching(r"var:.+|(conn|k8s):.+/.+", "should be 'conn:CONN_ID/FIELD', 'var:NAME' or 'k8s:SECRET/KEY'")
]
NodePath = Annotated[Name, matching(r"(/|~/|~$).*", "should be an absolute path on the nodes")]
PathOrUrl = Annotated[Name, matching(r"(/|~/|[\w+.-]+://).*", "should be an absolute path on the nodes, or a URL")]


OutcomeRule = Annotated[
    str,
    matching(
        r"(condition|status(\.[\w-]+)+)=[^,=]+(,(condition|status(\.[\w-]+)+)=[^,=]+)*",
        "should be like 'condition=Complete' or 'status.phase=Done'",
    ),
]
OutcomeRules = Annotated[list[OutcomeRule], Field(min_length=1), BeforeValidator(_one_or_more)]
PodSelector = Annotated[
    str,
    matching(
        r"([\w./-]+=[\w.-]+,)*[\w./-]+=\{name\}(,[\w./-]+=[\w.-]+)*",
        "should be a label selector with {name} for the job's name, such as 'example.com/job={name}'",
    ),
]


class CustomKind(Model):
    """How to follow a kind of job that the provider does not know."""

    kind: Name
    succeeded: OutcomeRules
    failed: OutcomeRules
    pods: PodSelector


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
    manifest: Manifest | None = None
    script: Name | None = None
    module: Annotated[str, matching(r"[\w.]+", "should be a module's name, such as 'ranker.train'")] | None = None
    command: Annotated[list[Text], Field(min_length=1), BeforeValidator(_as_shell_command)] | None = None
    args: Words = Field(default_factory=list)
    cwd: NodePath | None = None
    files: dict[Annotated[Name, AfterValidator(_inside_folder)], str] = Field(default_factory=dict)
    setup: Annotated[Text, BeforeValidator(_as_script)] | None = None
    image: Name | None = None
    env: dict[EnvName, Text] = Field(default_factory=dict)
    secrets: dict[EnvName, SecretRef] = Field(default_factory=dict)

    nodes: int = Field(default=1, ge=1)
    gpus_per_node: int = Field(default=0, ge=0)
    procs_per_node: int | None = Field(default=None, ge=1)
    launcher: str = "auto"
    launcher_args: Words = Field(default_factory=list)

    wait_for_completion: bool = True
    queue_timeout: Seconds = 24 * 3600
    start_timeout: Seconds = 30 * 60
    run_timeout: Seconds | None = None
    stall_timeout: Seconds | None = None
    stop_grace: SecondsOrZero = 60

    max_restarts: int | None = Field(default=None, ge=0)
    no_retry_on: list[Cause] = Field(default=["bad_spec"])
    stop_on_nan: bool = False
    checkpoint_dir: PathOrUrl | None = None
    resume_args: Words = Field(default_factory=list)
    resume: Literal["auto", "always", "never"] = "auto"
    metric_patterns: dict[str, Annotated[str, AfterValidator(_with_one_group)]] = Field(default_factory=dict)

    log_nodes: list[int] | None = None
    log_dir: PathOrUrl | None = None
    cleanup: Literal["always", "on_success", "never"] = "always"

    @property
    def processes(self) -> int:
        """On each node."""
        return self.procs_per_node or self.gpus_per_node or 1

    @property
    def gpus(self) -> int:
        """On all nodes together."""
        return self.manifest.gpus if self.manifest else self.nodes * self.gpus_per_node

    @property
    def heals(self) -> bool:
        """Whether we ever restart the job. A manifest's restarts are its controller's business."""
        return self.wait_for_completion and not self.manifest

    @property
    def launcher_name(self) -> str:
        if self.launcher != "auto":
            return self.launcher
        return "direct" if self.command else "torchrun"

    @property
    def restart_limit(self) -> int:
        if self.max_restarts is not None:
            return self.max_restarts
        return 3 if self.checkpoint_dir else 0

    @property
    def log_url(self) -> str | None:
        return self.log_dir if self.log_dir and not self.log_dir.startswith(("/", "~")) else None

    @model_validator(mode="before")
    @classmethod
    def _pass_args_to_a_shell_line(cls, given: Any) -> Any:
        """`sh -c` hands its arguments only to a line that asks for them."""
        line = given.get("command") if isinstance(given, dict) else None
        if not (isinstance(line, str) and line.strip() and (given.get("args") or given.get("resume_args"))):
            return given
        if not re.search(r"\$\{?[@*1-9]", line):
            if re.search(r"[;&|#\n]", line.strip()):
                raise ValueError('command: write "$@" where args and resume_args belong in this shell line.')
            line = f'{line.strip()} "$@"'
        return {**given, "command": ["sh", "-c", line, "sh"]}

    @model_validator(mode="after")
    def _check_together(self) -> Spec:
        if self.manifest:
            self._check_manifest()
            return self
        given = [name for name in ("script", "module", "command") if getattr(self, name)]
        if len(given) != 1:
            raise ValueError(f"Give exactly one of script, module and command (got {' and '.join(given) or 'none'}).")
        if both := sorted(self.env.keys() & self.secrets.keys()):
            raise ValueError(f"env and secrets both set {', '.join(both)}: keep one.")
        if strays := [node for node in self.log_nodes or () if not 0 <= node < self.nodes]:
            raise ValueError(f"log_nodes: there is no node {strays[0]}. Nodes are numbered 0 to {self.nodes - 1}.")
        if len(self.model_dump_json().encode()) > MAX_SPEC_BYTES:
            raise ValueError("files, env, args and setup pass 512 KiB together: ship large files with code=.")
        if self.max_restarts and not self.wait_for_completion:
            raise ValueError("max_restarts: nothing restarts a job that its task does not wait for. Leave it out.")
        self._check_words()
        self._check_launcher()
        self._check_checkpoints()
        return self

    def _check_manifest(self) -> None:
        if len(self.model_dump_json().encode()) > MAX_SPEC_BYTES:
            raise ValueError("manifest: its job is over 512 KiB. Move scripts and data to a ConfigMap beside it.")
        if self.log_dir and not self.log_url:
            raise ValueError("log_dir: should be an object store's URL, since a manifest's pods have no agent.")

    def _check_words(self) -> None:
        variables = [f"{name}={value}" for name, value in self.env.items()]
        for argument, words in {"command": self.command or [], "args": self.args, "env": variables}.items():
            if any(len(word.encode(errors="replace")) >= MAX_WORD_BYTES for word in words):
                raise ValueError(f"{argument}: one value passes the 128 KiB that Linux allows. Put it in files=.")

    def _check_launcher(self) -> None:
        if self.launcher_name not in LAUNCHERS:
            raise ValueError(f"launcher: should be one of auto, {', '.join(LAUNCHERS)} (got {self.launcher!r}).")
        if problem := LAUNCHERS[self.launcher_name].objection(self.launcher_args):
            raise ValueError(f"launcher_args: {problem}")

    def _check_checkpoints(self) -> None:
        if self.checkpoint_dir:
            return
        texts = [*self.args, *(self.command or ()), *self.env.values(), *self.files.values()]
        if any(re.search(r"(?<!\$)\{checkpoint_dir\}", text) for text in texts):
            raise ValueError("checkpoint_dir: set it, since args, env or files use {checkpoint_dir}.")
        if self.resume_args:
            raise ValueError("resume_args: set checkpoint_dir too, or there is never a checkpoint to resume from.")
        if self.resume == "always":
            raise ValueError("resume: set checkpoint_dir too, or there is never a checkpoint to resume from.")
