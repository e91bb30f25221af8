"""The arguments of `targets.local` and `targets.ssh`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from airflow_zernel.agent.serve.containers import Container
from airflow_zernel.backends.hosts.hostfile import expand_hosts, read_hostfile
from airflow_zernel.core.model import Model, Name, NodePath, Seconds, Words


def _as_items(value: Any) -> Any:
    if str(value).strip().isdigit():  # it may be meant as a count
        raise ValueError("should list device numbers, such as [0, 1]. The number of GPUs to use is gpus_per_node")
    return value.strip().removeprefix("[").removesuffix("]").split(",") if isinstance(value, str) else value


def _sorted_set(numbers: list[int]) -> list[int]:
    return sorted(set(numbers))


def _without_colon(path: str) -> str:
    if ":" in path:
        raise ValueError("should have no colon, since a file in it goes on the job's PYTHONPATH")
    return path


Devices = Annotated[
    list[Annotated[int, Field(ge=0)]], Field(min_length=1), BeforeValidator(_as_items), AfterValidator(_sorted_set)
]


class Target(Model):
    """What `local` and `ssh` have in common."""

    python: Name = "python3"
    state_dir: Annotated[NodePath, AfterValidator(_without_colon)] = "~/.airflow-zernel"


class LocalTarget(Target):
    type: Literal["local"] = "local"


class Options(Model):
    """What only `ssh` can set."""

    container: Literal["docker", "podman", "apptainer"] | None = None
    container_args: Words = Field(default_factory=list)
    gpus: Devices | None = None
    interface: Name | None = None
    master_port: int | None = Field(default=None, ge=1, le=65535)
    lost_after: Seconds = 120

    def container_for(self, image: str | None, name: str) -> Container | None:
        if not (self.container and image):
            return None
        return Container(self.container, image, self.container_args, name)


class SSHTarget(Target, Options):
    type: Literal["ssh"] = "ssh"
    conn_id: Name = "ssh_default"
    hosts: Annotated[list[str], BeforeValidator(expand_hosts)] | None = None
    hostfile: Name | None = None
    known_hosts: Name | None = None
    jump_conn_id: Name | None = None

    @model_validator(mode="after")
    def _check_together(self) -> SSHTarget:
        if self.hosts and self.hostfile:
            raise ValueError("Give hosts or hostfile, not both.")
        if self.container_args and not self.container:
            raise ValueError("container_args: set container too, to 'docker', 'podman' or 'apptainer'.")
        return self

    def with_hostfile_read(self) -> SSHTarget:
        """A triggerer may not have the file, and the file may change under a running job."""
        return (
            self.replace(hosts=read_hostfile(Path(self.hostfile).expanduser()), hostfile=None)
            if self.hostfile
            else self
        )
