"""The working directory and the environment in which a node's ranks run."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_zernel.agent import placeholders
from airflow_zernel.agent.launchers import LAUNCHERS, Rendezvous
from airflow_zernel.agent.peers import network
from airflow_zernel.agent.reporting.status import MAX_VALUE_DEPTH, is_too_deep
from airflow_zernel.agent.stop_signal import CannotStart

if TYPE_CHECKING:
    from airflow_zernel.agent.plan import Plan

ZIPAPP = os.path.abspath(sys.argv[0])
# A Kubernetes controller sets these for its own launcher. They would conflict with ours.
CONTROLLER_VARIABLES = re.compile(r"PET_.*|MASTER_(ADDR|PORT)|(LOCAL_|NODE_)?RANK|WORLD_SIZE")
# `conda activate` is a shell function, which only an interactive shell's start-up files define.
CONDA_HOOK = 'if command -v "${CONDA_EXE:-conda}" >/dev/null; then eval "$("${CONDA_EXE:-conda}" shell.posix hook)"; fi'
MAX_RESULT_BYTES = 256 * 1024


class Workspace:
    """Builds a node's files, environment and commands from its plan."""

    def __init__(self, plan: Plan, node: int, inherited: dict[str, str]) -> None:
        self._plan, self._node = plan, node
        self._folder = Path(plan.folder).absolute()
        self.directory = Path(plan.cwd).expanduser() if plan.cwd else self._folder / "work"
        self.checkpoint_dir = plan.checkpoint_dir and os.path.expanduser(plan.checkpoint_dir)
        self._checkpoint: str | None = None

        python = os.path.expanduser(plan.python)
        path = [os.path.dirname(python), inherited.get("PATH", os.defpath)]
        self.env = {
            "NCCL_DEBUG": "WARN",
            "PYTHONUNBUFFERED": "1",
            **LAUNCHERS[plan.launcher].env(plan),
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(int(plan.stop_grace) + 1),
            **{name: value for name, value in inherited.items() if not CONTROLLER_VARIABLES.fullmatch(name)},
            "HOME": _home(inherited),
            "PATH": os.pathsep.join(filter(None, path)),
            **{name: self._fill(value) for name, value in plan.env.items()},
            **plan.node_env,
            "NNODES": str(plan.nodes),
            "NODE_RANK": str(node),
            "NPROC_PER_NODE": str(plan.procs_per_node),
            "ZERNEL_JOB": plan.job,
            "ZERNEL_RESTART": str(plan.restart),
            "ZERNEL_NODE_FOLDER": plan.folder,
            **({"ZERNEL_CHECKPOINT_DIR": self.checkpoint_dir} if self.checkpoint_dir else {}),
        }

    def unpack(self) -> None:
        (self._folder / "work").mkdir(parents=True, exist_ok=True)
        if self._plan.code:
            with tarfile.open(self._joined_bundle()) as tar:
                for member in tar:  # we packed it, and it holds nothing but plain files under relative names
                    file = self._folder / member.name
                    file.parent.mkdir(parents=True, exist_ok=True)
                    with file.open("wb") as sink:
                        shutil.copyfileobj(tar.extractfile(member) or sink, sink)
                    file.chmod(member.mode)
        if not self.directory.is_dir():
            raise CannotStart(f"cwd: there is no folder {self.directory} on node {self._node}.")
        self._write_files()

    def setup_command(self, env_fd: int) -> list[str]:
        """Return a command that runs `setup`, and then writes its environment to `env_fd` as a line of JSON."""
        setup = self._plan.setup or ""
        script = self._folder / "setup.sh"
        script.write_bytes(f"{setup}\n".replace("\r\n", "\n").encode())
        dump = f"import json, os; print(json.dumps(dict(os.environ)), file=open({env_fd}, 'w'), flush=True)"
        lines = [
            CONDA_HOOK if "conda activate" in setup else "",
            shlex.join([".", str(script)]),
            shlex.join(["exec", sys.executable, "-I", "-S", "-c", dump]),
        ]
        return [shutil.which("bash") or "/bin/sh", "-ec", "\n".join(lines)]

    def resume_from(self, checkpoint: str | None) -> None:
        """Fill in `{checkpoint}`, which is empty until node 0 has chosen one."""
        if not checkpoint:
            return
        self._checkpoint = self.env["ZERNEL_RESUME_FROM"] = checkpoint
        self.env.update({name: self._fill(text) for name, text in self._plan.env.items() if "{checkpoint}" in text})
        self._write_files(only="{checkpoint}")

    def enable_stack_dumps(self) -> str:
        """Make each Python process of a rank write its stack on request, and return the folder that it writes to."""
        (self._folder / "stacks").mkdir(exist_ok=True)
        self.env["ZERNEL_STACKS"] = str(self._folder / "stacks")
        return self.env["ZERNEL_STACKS"]

    def set_rendezvous(self, rendezvous: Rendezvous, own_address: str) -> None:
        """Tell the ranks, or a command that launches its own, where the others are. The user's settings win."""
        plan = self._plan
        contact = {
            "MASTER_ADDR": rendezvous.address,
            "MASTER_PORT": str(rendezvous.port),
            **{name: self.env[name] for name in ("NNODES", "NODE_RANK", "NPROC_PER_NODE")},
        }
        self.env.update({**contact, **plan.node_env})
        if LAUNCHERS[plan.launcher].module is None:
            self.env.update({f"PET_{name}": value for name, value in contact.items()})
            if plan.procs_per_node == 1:
                self.env.update(RANK=str(self._node), LOCAL_RANK="0", WORLD_SIZE=str(plan.nodes))
        interface = plan.interface if plan.interface and plan.nodes > 1 else network.interface_of(own_address)
        if interface:
            self.env.setdefault("GLOO_SOCKET_IFNAME", interface)
        if interface and plan.nodes > 1:
            self.env.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", NCCL takes it for a prefix

    def launch_command(self, rendezvous: Rendezvous) -> list[str]:
        launcher = LAUNCHERS[self._plan.launcher]
        if launcher.module is None:
            return [sys.executable, ZIPAPP, "rank"]
        # With the environment that `setup` left, which may say where a launcher keeps its settings.
        flags = [*launcher.flags(replace(self._plan, env=self.env), rendezvous), *self._plan.launcher_args]
        return [self._python(), "-m", launcher.module, *flags, ZIPAPP, "rank"]

    def program(self) -> list[str]:
        """Return what each rank runs, without its arguments."""
        if command := self._plan.command:
            words = [self._fill(word) for word in command]
            if len(command) > 2 and os.path.basename(command[0]) in ("sh", "bash") and command[1] == "-c":
                words[2] = placeholders.fill_shell_line(command[2], self._paths())
            return words
        if self._plan.module:
            return [self._python(), "-m", self._plan.module]
        return [self._python(), self._script()]

    def rank_command(self, program: list[str], rank: int | None) -> dict[str, Any]:
        """Return all that a shim needs. It goes over a socket, so that no launcher or shell can reinterpret it."""
        args = [*self._plan.args, *(self._plan.resume_args if self._checkpoint else ())]
        env = {
            "PYTHONPATH": os.pathsep.join(filter(None, [ZIPAPP, self.env.get("PYTHONPATH")])),
            "ZERNEL_RESULT_FILE": str(self._result_file(rank)),
        }
        return {"program": program, "args": [self._fill(arg) for arg in args], "env": env}

    def result(self, rank: int | None) -> Any:
        """Return what a rank wrote to its result file, or None. Raises `ValueError` if that cannot be a result."""
        file = self._result_file(rank)
        if not file.exists():
            return None
        if file.stat().st_size > MAX_RESULT_BYTES:
            raise ValueError(
                f"it is larger than {MAX_RESULT_BYTES // 1024} KiB. Save it as a file, and return the path."
            )
        try:
            if not is_too_deep(result := json.loads(file.read_bytes())):
                return result
        except RecursionError:
            pass
        except ValueError as error:
            raise ValueError(f"it is not JSON: {error}") from None
        raise ValueError(f"it is nested more than {MAX_VALUE_DEPTH} levels deep.")

    def _result_file(self, rank: int | None) -> Path:
        return self._folder / f"result-{rank or 0}.json"

    def _joined_bundle(self) -> str | Path:
        if len(self._plan.code) == 1:
            return self._plan.code[0]
        with (self._folder / "bundle.tar.gz").open("wb") as joined:
            for part in self._plan.code:
                joined.write(Path(part).read_bytes())
        return joined.name

    def _write_files(self, only: str = "") -> None:
        for name, text in self._plan.files.items():
            if only in text:
                file = self.directory / name
                file.parent.mkdir(parents=True, exist_ok=True)
                # Nodes may share `cwd`, so none may see another's half-written copy.
                draft = file.with_name(f".{self._plan.job}-{self._node}.draft")
                draft.write_bytes(self._fill(text).encode())
                draft.replace(file)

    def _fill(self, text: str) -> str:
        return placeholders.fill(text, self._paths())

    def _paths(self) -> dict[str, str]:
        return {"checkpoint_dir": self.checkpoint_dir or "", "checkpoint": self._checkpoint or ""}

    def _python(self) -> str:
        name = os.path.expanduser(self._plan.python)
        found = shutil.which(name, path=self.env.get("PATH"))
        if not found:
            raise CannotStart(f"python: there is no {name} on node {self._node}. Set the target's python=.")
        return found

    def _script(self) -> str:
        name = os.path.expanduser(self._plan.script or "")
        for script in (self.directory / name, self._folder / "script" / os.path.basename(name)):
            if script.is_file():
                return str(script)
        raise CannotStart(f"script: there is no {self.directory / name} on node {self._node}.")


def _home(inherited: dict[str, str]) -> str:
    """A container gives "/" to a user whom its image does not know, and pip and many caches cannot write there."""
    home = inherited.get("HOME") or os.path.expanduser("~")
    return tempfile.gettempdir() if home in ("/", "~") and not os.access(home, os.W_OK) else home
