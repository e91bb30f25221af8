"""Background programs, kept in the workspace so that any pytest worker can control them."""

import signal
import subprocess
from contextlib import suppress

import psutil

from tests.support import workspace
from tests.support.waiting import wait_until


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Daemon:
    _children = []  # noqa: RUF012  A Popen that is dropped while it runs gives a ResourceWarning.

    def __init__(self, name):
        self.name = name
        self.log_file = workspace.folder("daemons") / f"{name}.log"
        self._pid_file = self.log_file.with_suffix(".pid")

    @classmethod
    def all(cls):
        return [cls(file.stem) for file in sorted(workspace.folder("daemons").glob("*.pid"))]

    def start(self, *command, **options):
        assert not self.running, f"{self.name} is already running"
        with self.log_file.open("ab") as log:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **options
            )
        self._children.append(child)
        self._pid_file.write_text(str(child.pid))

    def processes(self):
        """The program first, then its descendants; nothing once it has ended."""
        with suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
            leader = psutil.Process(int(self._pid_file.read_text()))
            is_ours = leader.create_time() < self._pid_file.stat().st_mtime + 2  # A pid can be used again.
            if is_ours and is_alive(leader):
                return [leader, *leader.children(recursive=True)]
        return []

    @property
    def running(self):
        return bool(self.processes())

    def wait_for(self, condition, what, timeout=180):
        def holds():
            assert self.running, f"{self.name} has ended:\n{self.log_tail()}"
            return condition()

        return wait_until(holds, lambda: f"{what}:\n{self.log_tail()}", timeout)

    def log(self):
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def log_tail(self, lines=30):
        return "\n".join(self.log().splitlines()[-lines:])

    def freeze(self):
        _signal(self.processes(), signal.SIGSTOP)

    def wake(self):
        _signal(self.processes(), signal.SIGCONT)

    def stop(self, signal_number=signal.SIGTERM, timeout=90):
        """Ask the program to end, as a service manager does, then kill what it left behind."""
        processes = self.processes()
        _signal(processes[:1], signal_number)
        try:
            wait_until(lambda: not any(map(is_alive, processes[:1])), f"{self.name} to stop", timeout)
        finally:
            self._kill(processes)

    def kill(self):
        self.freeze()  # So that nothing forks, or notices that its parent has gone.
        self._kill(self.processes())

    def _kill(self, processes):
        _signal(processes, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, processes)), f"{self.name} to die")
        self._pid_file.unlink(missing_ok=True)


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
