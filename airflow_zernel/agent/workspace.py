"""The working directory and the environment in which a node's ranks run."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_zernel.agent import nccl, placeholders
from airflow_zernel.agent.bytecode import ZIPAPP
from airflow_zernel.agent.launchers import LAUNCHERS, OWN_LAUNCHER, Rendezvous
from airflow_zernel.agent.peers import network
from airflow_zernel.agent.reporting.status import MAX_VALUE_DEPTH, is_too_deep
from airflow_zernel.agent.script import importing, shebangs
from airflow_zernel.agent.script.setup import ShellState
from airflow_zernel.agent.stop_signal import CannotStart

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_zernel.agent.checkpoints.choice import Choice
    from airflow_zernel.agent.plan import Plan
    from airflow_zernel.agent.survival import Prepared

# A Kubernetes controller sets these for its own launcher. They would conflict with ours.
CONTROLLER_VARIABLES = re.compile(r"PET_.*|MASTER_(ADDR|PORT)|(LOCAL_|NODE_)?RANK|WORLD_SIZE")
MAX_RESULT_BYTES = 256 * 1024


class Workspace:
    """Builds a node's files, environment and commands from its plan."""

    def __init__(self, plan: Plan, node: int, inherited: dict[str, str], say: Callable[[str], None]) -> None:
        self._plan, self._node, self._say = plan, node, say
        self._shell: ShellState | None = None
        self._shell_env: dict[str, str] = {}
        self._folder = Path(plan.folder).absolute()
        self.directory = Path(plan.cwd).expanduser() if plan.cwd else self._folder / "work"
        self.checkpoint_dir = plan.checkpoint_dir and os.path.expanduser(plan.checkpoint_dir)
        self._checkpoint: Choice | None = None
        self._has_resumed = False  # the last start in this folder
        self._setup_changes: dict[str, str | None] = {}
        self._prepared_env: dict[str, str] = {}  # `env` as it was before the first start
        self._own_python: str | None = None  # that of the environment that has `requirements`
        self._rank_envs: dict[int | None, dict[str, str]] = {}  # by rank, under our own launcher

        python = os.path.expanduser(plan.python)
        path = [os.path.dirname(python), inherited.get("PATH", os.defpath)]
        self.env = {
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
            "ZERNEL_NODE_FOLDER": plan.node_folder or plan.folder,
            **({"ZERNEL_CHECKPOINT_DIR": self.checkpoint_dir} if self.checkpoint_dir else {}),
        }

    def unpack(self) -> None:
        (self._folder / "work").mkdir(parents=True, exist_ok=True)
        shipped = self._extract() if self._plan.code else []
        if not self.directory.is_dir():
            raise CannotStart(f"cwd: there is no folder {self.directory} on node {self._node}.")
        files = [*shipped, *self._write_files()]
        if converted := [os.path.relpath(file, self.directory) for file in files if shebangs.convert(file)]:
            self._say(f"These scripts were saved on Windows, and now have Unix line ends: {', '.join(converted)}.")

    def take_from_setup(self, shell: ShellState) -> None:
        """All that `setup` has set holds, but for its working directory, and for devices that others may have."""
        names = (name for name in {*self.env, *shell.env} if self.env.get(name) != shell.env.get(name))
        self._setup_changes = {name: shell.env.get(name) for name in names}
        self._shell, self.env = shell, {**shell.env, "PWD": str(self.directory)}
        for name, value in self._plan.node_env.items() if self._plan.gpus_per_node else ():
            if (own := self.env.get(name)) != value:
                self._say(f"WARNING: setup sets {name} to {own!r}, but the job's leased GPUs need {value!r}.")
                self.env[name] = value

    def as_prepared(self) -> Prepared:
        """Return what `take_over` needs."""
        if "MASTER_ADDR" in self._setup_changes:
            return {"obstacle": "setup sets MASTER_ADDR, and node 0 may be another machine now"}
        if "ZERNEL_NODE_FOLDER" in (self._plan.setup or ""):
            return {"obstacle": "setup uses ZERNEL_NODE_FOLDER, which changes when the job moves"}
        shell = {**asdict(self._shell), "env": self._setup_changes} if self._shell else None
        return {"shell": shell, "has_resumed": self._has_resumed}

    def take_over(self, prepared: Prepared) -> None:
        """In place of `unpack` and `setup`. A variable that `setup` did not change has this generation's value."""
        self._has_resumed = prepared["has_resumed"]
        if shell := prepared["shell"]:
            env = {name: value for name, value in {**self.env, **shell["env"]}.items() if value is not None}
            self.take_from_setup(ShellState(env, shell["options"], shell["definitions"]))

    def has_requirements(self) -> bool:
        from airflow_zernel.agent.data import requirements

        return requirements.are_installed(self._folder)

    def install_command(self) -> list[str]:
        """Return the command that installs `requirements`."""
        file = self._plan.requirements
        if not isinstance(file, str):
            (listed := self._folder / "requirements.txt").write_text("\n".join(file), encoding="utf-8-sig")
            file = str(listed)
        shared = Path(self._plan.cache_folder or self._folder / "zernel-cache", "packages")
        command, _ = self.helper_command("airflow_zernel.agent.data.requirements")
        return [*command, os.path.expanduser(file), str(shared), str(self._folder)]

    def use_requirements(self) -> None:
        from airflow_zernel.agent.data import requirements

        folder, self._in_use = requirements.hold(self._folder)  # kept open, since it holds a lock
        self._own_python = str(folder / "bin/python")
        self.env.update(VIRTUAL_ENV=str(folder), PATH=os.pathsep.join([str(folder / "bin"), self.env.get("PATH", "")]))

    def helper_command(self, module: str) -> tuple[list[str], dict[str, str]]:
        """Return what runs the `main` of a module of ours under the job's Python, and the environment for that."""
        return [self._python(), "-c", _main_of(module)], self.env

    def output_paths(self) -> dict[str, Path]:
        return {path: self.directory / os.path.expanduser(self._fill(path)) for path in self._plan.outputs}

    def check_command(self) -> None:
        """Call it after `setup`, which may have fetched the code."""
        if not (command := self._plan.command):
            return
        for name in shebangs.named_in(command, self.directory):
            problem = f"{name} {shebangs.WINDOWS}. Convert it with dos2unix."
            if name in (command[0], *" ".join(command[2:3]).split()[:1]) and "/" in name:
                raise CannotStart(f"command: {problem}")
            self._say(f"WARNING: {problem}")
        if stubs := importing.add_stubs(self._folder / "work", command, ZIPAPP):
            places = ", ".join(os.path.relpath(stub.parent, self._folder / "work") for stub in stubs)
            self._say(f"The code sets PYTHONPATH, so {importing.STUB_NAME} is added to these folders: {places}")

    def begin_start(self, restart: int, checkpoint: Choice | None) -> None:
        """Fill in `{checkpoint}`, which is empty until node 0 has chosen one, and undo what the last start has set."""
        self._prepared_env = self._prepared_env or self.env
        earlier, self._checkpoint, self._has_resumed = self._has_resumed, checkpoint, bool(checkpoint)
        self.env = {
            **self._prepared_env,
            "ZERNEL_RESTART": str(restart),
            **(self._resume_env(None) if checkpoint else {}),
        }
        for file in self._write_files(only_with="checkpoint") if checkpoint or earlier else ():
            shebangs.convert(file)
        for file in self._folder.glob(self._result_file("*").name):
            file.unlink()

    @property
    def stacks_folder(self) -> str:
        return str(self._folder / "stacks")

    def enable_stack_dumps(self) -> None:
        """Make each Python process of a rank write its stack to `stacks_folder` on request."""
        Path(self.stacks_folder).mkdir(exist_ok=True)
        self.env["ZERNEL_STACKS"] = self.stacks_folder

    def set_rendezvous(self, rendezvous: Rendezvous, own_address: str) -> None:
        """Tell the ranks, or a command that launches its own, where the others are. The user's settings win."""
        plan = self._plan
        contact = {
            "MASTER_ADDR": rendezvous.address,
            "MASTER_PORT": str(rendezvous.port),
            **{name: self.env[name] for name in ("NNODES", "NODE_RANK", "NPROC_PER_NODE")},
        }
        self.env.update(contact, ZERNEL_NODE_ADDRESSES=",".join(rendezvous.addresses))
        if LAUNCHERS[plan.launcher].module is None:
            self.env.update({f"PET_{name}": value for name, value in contact.items()})
            if plan.procs_per_node == 1:
                self.env.update(RANK=str(self._node), LOCAL_RANK="0", WORLD_SIZE=str(plan.nodes))
        interface = plan.interface if plan.interface and plan.nodes > 1 else network.interface_of(own_address)
        if interface:
            self.env.setdefault("GLOO_SOCKET_IFNAME", interface)
        ours = nccl.defaults(self.env, interface if plan.nodes > 1 else None, is_chosen=bool(plan.interface))
        for name, value in ours.items():
            self.env.setdefault(name, value)
        if rank_env := LAUNCHERS[plan.launcher].rank_env:
            size = plan.procs_per_node
            self.env.update(WORLD_SIZE=str(plan.nodes * size), LOCAL_WORLD_SIZE=str(size))
            ranks = range(self._node * size, (self._node + 1) * size)
            self._rank_envs = {rank: rank_env(replace(plan, env=self.env), rendezvous, rank) for rank in ranks}

    def launch_command(self, rendezvous: Rendezvous) -> list[str]:
        launcher = LAUNCHERS[self._plan.launcher]
        if launcher.module is None:
            return [sys.executable, ZIPAPP, "rank"]
        # With the environment that `setup` left, which may say where a launcher keeps its settings.
        flags = [*launcher.flags(replace(self._plan, env=self.env), rendezvous), *self._plan.launcher_args]
        if launcher.module == OWN_LAUNCHER:
            return [sys.executable, "-c", _main_of(OWN_LAUNCHER), *flags, sys.executable, ZIPAPP, "rank"]
        return [self._python(), "-m", launcher.module, *flags, ZIPAPP, "rank"]

    def program(self) -> list[str]:
        """Return what each rank runs, without its arguments."""
        if command := self._plan.command:
            words = [self._fill(word) for word in command]
            if len(command) > 2 and os.path.basename(command[0]) in ("sh", "bash") and command[1] == "-c":
                words[2] = placeholders.fill_shell_line(command[2], self._paths())
                words, self._shell_env = self._shell.wrap(words) if self._shell else (words, {})
            return words
        if self._plan.module:
            return [self._python(), "-m", self._plan.module]
        if LAUNCHERS[self._plan.launcher].is_batch:
            return [*shebangs.interpreter_of(Path(script := self._script())), script]
        return [self._python(), self._script()]

    def rank_command(self, program: list[str], rank: int | None) -> dict[str, Any]:
        """Return all that a shim needs. It goes over a socket, so that no launcher or shell can reinterpret it."""
        args = [*self._plan.args]
        if self._checkpoint:
            args += [placeholders.fill_step(word, self._checkpoint.step) for word in self._plan.resume_args]
        env = {
            **(self._resume_env(rank) if self._checkpoint and self._checkpoint.rank_paths else {}),
            "PYTHONPATH": os.pathsep.join(filter(None, [ZIPAPP, self.env.get("PYTHONPATH")])),
            "ZERNEL_RESULT_FILE": str(self._result_file(rank)),
            **self._rank_envs.get(rank, {}),
            **self._shell_env,
        }
        args = [self._fill(arg, rank) for arg in args]
        is_command = bool(self._plan.command) or LAUNCHERS[self._plan.launcher].is_batch
        return {"program": program, "args": args, "env": env, "is_command": is_command}

    def ranks_with_results(self) -> list[int]:
        names = (file.stem.rpartition("-")[2] for file in self._folder.glob(self._result_file("*").name))
        return sorted(int(name) for name in names if name.isdecimal())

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

    def _result_file(self, rank: int | str | None) -> Path:
        return self._folder / f"result-{rank or 0}.json"

    def _extract(self) -> list[Path]:
        """Return the files. We packed them, under relative names, and each link leads to a folder among them."""
        files = []
        with tarfile.open(self._joined_bundle()) as tar:
            for member in tar:
                path = self._folder / member.name
                (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if member.issym():
                    path.symlink_to(member.linkname)
                elif member.isfile():
                    with path.open("wb") as sink:
                        shutil.copyfileobj(tar.extractfile(member) or sink, sink)
                    path.chmod(member.mode)
                    files.append(path)
        return files

    def _joined_bundle(self) -> str | Path:
        if len(self._plan.code) == 1:
            return self._plan.code[0]
        with (self._folder / "bundle.tar.gz").open("wb") as joined:
            for part in self._plan.code:
                joined.write(Path(part).read_bytes())
        return joined.name

    def _write_files(self, only_with: str | None = None) -> list[Path]:
        written = []
        for name, text in self._plan.files.items():
            if not only_with or placeholders.uses(only_with, [text]):
                file = self.directory / name
                file.parent.mkdir(parents=True, exist_ok=True)
                # Nodes may share `cwd`, so none may see another's half-written copy.
                draft = file.with_name(f".{self._plan.job}-{self._node}.draft")
                draft.write_bytes(self._fill(text).encode())
                if text.lstrip("\ufeff").startswith("#!"):
                    draft.chmod(draft.stat().st_mode | 0o100)
                draft.replace(file)
                written.append(file)
        return written

    def _resume_env(self, rank: int | None) -> dict[str, str]:
        texts = {name: text for name, text in self._plan.env.items() if placeholders.uses("checkpoint", [text])}
        return {name: self._fill(text, rank) for name, text in {**texts, "ZERNEL_RESUME_FROM": "{checkpoint}"}.items()}

    def _fill(self, text: str, rank: int | None = None) -> str:
        return placeholders.fill(text, self._paths(rank))

    def _paths(self, rank: int | None = None) -> dict[str, str]:
        checkpoint = self._checkpoint.path_for(rank) if self._checkpoint else ""
        return {"checkpoint_dir": self.checkpoint_dir or "", "checkpoint": checkpoint}

    def _python(self) -> str:
        name = self._own_python or os.path.expanduser(self._plan.python)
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


def _main_of(module: str) -> str:
    return f"import sys; sys.path[:] = [{ZIPAPP!a}, *filter(None, sys.path)]; from {module} import main; main()"


def _home(inherited: dict[str, str]) -> str:
    """A container gives "/" to a user whom its image does not know, and pip and many caches cannot write there."""
    home = inherited.get("HOME") or os.path.expanduser("~")
    return tempfile.gettempdir() if home in ("/", "~") and not os.access(home, os.W_OK) else home
