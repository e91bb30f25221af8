"""Run a node's agent inside a container, as in a pod."""

from __future__ import annotations

import csv
import getpass
import io
import os
import shutil
import subprocess
from typing import TYPE_CHECKING, NamedTuple

from airflow_zernel.agent.serve.processes import VARIABLE

if TYPE_CHECKING:
    from pathlib import Path

    from airflow_zernel.agent.serve.gpus import Gpu

# This shell holds the node's locks and leases, which an engine's daemon cannot inherit. A container can outlive
# the engine's client, so the shell lets go only when it has removed it.
_KEEPER = 'name=$1; shift; "$@"; "$1" rm --force "$name" >/dev/null 2>&1'


class Container(NamedTuple):
    engine: str
    image: str
    arguments: list[str]
    name: str

    def command(self, inside: list[str], folder: Path, mounts: list[str], gpus: list[Gpu]) -> list[str]:
        binds = [_bind(path) for path in dict.fromkeys([str(folder), *mounts])]
        if self.engine == "apptainer":
            flags = ["--pid", "--cleanenv", "--writable-tmpfs", *(["--nv"] if gpus else []), *binds]
            image = self.image if self.image.startswith("/") or "://" in self.image else f"docker://{self.image}"
            return [self.engine, "exec", *flags, *self.arguments, image, *inside]
        flags = [*self._flags(gpus), *binds, f"--env={VARIABLE}", f"--entrypoint={inside[0]}"]
        run = [self.engine, "run", *flags, *self.arguments, self.image, *inside[1:]]
        return ["sh", "-c", _KEEPER, "zernel-container", self.name, *run]

    @property
    def hides_gpus(self) -> bool:
        """Docker and Podman show a container only its own cards, and so number them afresh."""
        return self.engine != "apptainer"

    def remove(self) -> bool:
        """Say whether it is surely gone. Apptainer has no daemon, and its containers end with their processes."""
        if self.engine == "apptainer":
            return True
        try:
            self._ask("rm", "--force", self.name)
            left = self._ask("ps", "--quiet", f"--filter=name=^{self.name}$")
        except (OSError, subprocess.TimeoutExpired):
            return False
        return not left.returncode and not left.stdout.strip()

    def _flags(self, gpus: list[Gpu]) -> list[str]:
        flags = ["--rm", "--interactive", f"--name={self.name}", "--network=host", "--log-driver=none"]
        flags += [f"--shm-size={shutil.disk_usage('/dev/shm').total}", "--security-opt=label=disable"]
        flags += ["--device=/dev/infiniband"] if gpus and os.path.isdir("/dev/infiniband") else []
        if self.engine == "podman":
            # Its root is the login itself, who owns the node's folder. Podman would wait 10 s before it kills.
            return [*flags, "--user=0:0", "--stop-timeout=0", *(f"--device=nvidia.com/gpu={gpu.name}" for gpu in gpus)]
        # The image knows nothing of this user, and libraries fail without a name and a home.
        flags += [f"--user={os.getuid()}:{os.getgid()}", f"--env=USER={getpass.getuser()}", "--env=HOME=/tmp"]
        devices = ",".join(gpu.name for gpu in gpus)
        return [*flags, "--ulimit=memlock=-1", *([f'--gpus="device={devices}"'] if gpus else [])]

    def _ask(self, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run([self.engine, *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=25)


def _bind(path: str) -> str:
    """All three engines read --mount as CSV. The shorter --volume cannot hold the colons of a timestamp."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(["type=bind", f"source={path}", f"destination={path}"])
    return f"--mount={row.getvalue()}"
