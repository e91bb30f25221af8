"""One node's life: prepare, meet the others, train, and leave nothing behind."""

from __future__ import annotations

import functools
import json
import os
import signal
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from airflow_zernel.agent import processes, stacks
from airflow_zernel.agent.checkpoints.declarations import is_url
from airflow_zernel.agent.checkpoints.keeper import CheckpointTracker
from airflow_zernel.agent.checkpoints.resuming import CheckpointChooser
from airflow_zernel.agent.checkpoints.shelf import CheckpointDir
from airflow_zernel.agent.ending import CannotStart, StopSignal
from airflow_zernel.agent.kernel import KernelEvents
from airflow_zernel.agent.launchers import LAUNCHERS, Rendezvous
from airflow_zernel.agent.peers import network
from airflow_zernel.agent.peers.fence import fence
from airflow_zernel.agent.peers.link import PeerLink
from airflow_zernel.agent.peers.stall import StallDetector
from airflow_zernel.agent.ranks import Ranks
from airflow_zernel.agent.reporting.output import OutputReader
from airflow_zernel.agent.reporting.progress import Progress
from airflow_zernel.agent.workspace import Workspace

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_zernel.agent.plan import Plan
    from airflow_zernel.agent.protocol import State, Status
    from airflow_zernel.agent.reporting.journal import Journal

T = TypeVar("T")
TICK = 0.25
STATUS_INTERVAL = 1.0  # at most this often while figures change,
QUIET_STATUS_INTERVAL = {"preparing": 5.0, "running": 30.0, "stopping": 5.0}  # and at least this often
LAST_SEARCH = {True: 120.0, False: 5.0}  # seconds for a last look at checkpoint_dir, after a success or not


class _Ended(Exception):
    """The stop has rung."""


class Supervisor:
    def __init__(self, plan: Plan, node: int, token: str, environment: dict[str, str], journal: Journal) -> None:
        self._plan, self._node, self._journal = plan, node, journal
        self._stop = StopSignal(node)
        self._children = processes.ChildProcesses()
        self._workspace = Workspace(plan, node, environment)
        self._link = PeerLink(plan, node, token, self._stop)
        self._progress = Progress(plan, self._stop, journal.say)
        folder = self._workspace.checkpoint_dir
        self._directory = CheckpointDir(folder, node) if folder and not is_url(folder) else None
        self._tracker = CheckpointTracker(plan, node, self._directory, journal.say)
        self._ranks = Ranks(plan, node, journal, self._progress, self._tracker, self._stop)
        self._kernel = KernelEvents(has_gpus=plan.gpus_per_node > 0)
        self._stall: StallDetector | None = None
        self._outputs: list[OutputReader] = []
        self._state: State = "preparing"
        self._born = time.monotonic()
        self._launched: float | None = None
        self._reported: tuple[float, Status] = (0, {})

    def run(self) -> State:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._stop.set("signalled", f"Node {self._node} was told to stop."))
        signal.signal(signal.SIGCHLD, lambda *_: self._stop.wake())
        threading.Thread(target=fence, args=(self._plan, self._stop), daemon=True).start()
        try:
            self._prepare()
            self._train(self._meet())
            return self._finish(succeeded=True)
        except _Ended:
            pass
        except CannotStart as error:
            self._stop.set("bad_spec", str(error))
        except OSError as error:
            self._stop.set("agent_failed", f"Node {self._node} could not run the job: {error}")
        except Exception:
            self._stop.set("agent_failed", "The agent failed.", tail=self._crash_lines())
        self._stop_ranks()
        return self._finish(succeeded=False)

    def _prepare(self) -> None:
        self._link.open()
        self._journal.open()
        self._wait(lambda: True)
        self._workspace.unpack()
        if self._plan.setup:
            self._run_setup()

    def _run_setup(self) -> None:
        reading, writing = os.pipe()
        setup, output = self._start(self._workspace.setup_command(writing), "setup", pass_fds=[writing])
        os.close(writing)
        left: list[bytes] = []
        reader = threading.Thread(target=lambda: left.append(os.fdopen(reading, "rb").readline()), daemon=True)
        reader.start()
        if not self._wait(lambda: setup.returncode is not None, self._plan.start_timeout):
            message = f"setup took longer than start_timeout ({self._plan.start_timeout:g} s)."
            self._stop.set("timeout", message, tail=output.tail())
        elif setup.returncode:
            processes.kill_descendants()
            output.drain()
            self._stop.set_for_exit("setup_failed", "setup", setup.returncode, output.tail())
        else:
            reader.join(timeout=5)  # a setup that calls `exit 0` leaves nothing to read
            if any(left):
                self._workspace.env = json.loads(left[0])

    def _meet(self) -> Rendezvous:
        """Wait until every node is ready. Only then does node 0 choose a port, so that it is still free."""
        self._workspace.program()  # a missing script is better found before the wait than after it
        self.agree("ready", None, self._plan.join_timeout)
        checkpoint = CheckpointChooser(self._plan, self._node, self._directory, self, self._journal.say).choose()
        self._workspace.resume_from(checkpoint)
        self.do(lambda: self._tracker.prepare(checkpoint))
        own = self._plan.env
        port = None if self._node else int(own.get("MASTER_PORT") or self._plan.master_port or network.free_port())
        port = self.agree("port", port)[0]
        return Rendezvous(self._node, own.get("MASTER_ADDR") or self._link.leader_address, port)

    def _train(self, rendezvous: Rendezvous) -> None:
        workspace = self._workspace
        workspace.meet(rendezvous, self._link.own_address)
        order = functools.partial(workspace.order, workspace.program())
        workspace.env["ZERNEL_SOCKET"] = self._ranks.listen(order, self._plan.held_fds)
        if limit := self._plan.stall_timeout:
            look = functools.partial(stacks.collect, workspace.ask_for_stacks(), self._node)
            self._stall = StallDetector(limit, self._node, self._link, self._progress, self._stop, look)
        launcher, output = self._start(workspace.launch_command(rendezvous), "launcher")
        self._state, self._launched = "running", time.monotonic()
        self._tracker.start()

        expected = self._plan.procs_per_node if LAUNCHERS[self._plan.launcher].module else 1
        self._wait(lambda: self._ranks.succeeded(expected) or launcher.returncode is not None)
        if not self._ranks.succeeded(expected):
            output.drain(timeout=1)
            self._stop.set_for_exit("launcher_failed", self._plan.launcher, launcher.returncode, output.tail())
        self._ranks.catch_up()
        self._progress.conclude()
        self.agree("done", None)
        self._linger()

    def _stop_ranks(self) -> None:
        assert self._stop.ending
        self._link.stop(self._stop.ending)
        self._state = "stopping"
        self._journal.say(f"Stopping. {self._stop.ending['message']}")
        self._ranks.signal(signal.SIGTERM)
        self._ranks.signal(signal.SIGCONT)
        self._linger()

    def _linger(self) -> None:
        """Give the ranks, and what they started, `stop_grace` to end by themselves."""
        limit = time.monotonic() + self._plan.stop_grace
        while not self._ranks.are_clear():
            if time.monotonic() >= limit:
                return self._journal.say(f"Killing what is left after stop_grace ({self._plan.stop_grace:g} s).")
            self._tick()
            self._stop.sleep(TICK)
        return None

    def _finish(self, *, succeeded: bool) -> State:
        processes.kill_descendants()
        self._children.reap()
        self._ranks.drain()
        for output in self._outputs:
            output.drain()
        self._tracker.close(succeeded=succeeded, timeout=LAST_SEARCH[succeeded])
        ending = self._stop.ending
        if succeeded:
            self._state = "succeeded"
        else:
            own = ending and ending["node"] == self._node and ending["reason"] not in ("requested", "peer_lost")
            self._state = "failed" if own else "stopped"
        result = self._result() if succeeded else None
        self._journal.report({**self._status(), **self._clocks(), "result": result})
        return self._state

    def _result(self) -> Any:
        """That of the lowest rank that gave one."""
        for number in sorted(rank.number or 0 for rank in self._ranks.all):
            try:
                if (result := self._workspace.result(number)) is not None:
                    return result
            except (OSError, ValueError) as error:
                self._journal.say(f"WARNING: the result of rank {number} is left out: {error}")
        return None

    def _start(self, command: list[str], name: str, **options: Any) -> tuple[Any, OutputReader]:
        workspace = self._workspace
        process, pipe = self._children.start(command, cwd=workspace.directory, env=workspace.env, **options)
        self._outputs.append(OutputReader(pipe, f"{name} {self._node}", self._journal, self._progress.saw_setup))
        return process, self._outputs[-1]

    def do(self, work: Callable[[], T]) -> T:
        """Wait for work that a slow disk may hold up, and meanwhile keep every limit."""
        job = ThreadPoolExecutor(1).submit(work)
        job.add_done_callback(lambda _: self._stop.wake())
        self._wait(job.done)
        return job.result()

    def agree(self, name: str, value: Any, limit: float | None = None) -> list[Any]:
        """Offer a value to the other nodes, and wait for all of theirs."""
        self._wait(lambda: True)
        self._link.offer(name, value)
        try:
            if not self._wait(lambda: bool(self._link.agreed(name)), limit):
                self._stop.set("join_timeout", f"Node {self._node} gave up waiting for {self._link.missing(name)}.")
                raise _Ended
        except _Ended:
            if not self._link.agreed(name):  # a peer that has its answer may leave at once
                raise
        return self._link.agreed(name)

    def _wait(self, condition: Callable[[], bool], limit: float | None = None) -> bool:
        """Return whether the condition came true in time. Raises `_Ended` as soon as there is a reason to stop."""
        began = time.monotonic()
        while True:
            self._tick()
            self._check_limits()
            if self._stop.ending:
                raise _Ended
            if condition():
                return True
            if limit is not None and time.monotonic() - began >= limit:
                return False
            self._stop.sleep(TICK)

    def _check_limits(self) -> None:
        plan = self._plan
        if plan.stop_file and os.path.exists(plan.stop_file):
            self._stop.set("requested", "The job was asked to stop.")
        if plan.time_left is not None and self._clocks()["age"] >= plan.time_left:
            self._stop.set("timeout", "The task's execution_timeout has passed.")
        if plan.run_timeout and self._clocks()["ran"] >= plan.run_timeout:
            self._stop.set("timeout", "The job has used up its run_timeout.")
        if self._stall and not self._stop.ending:
            self._stall.tick()

    def _tick(self) -> None:
        self._children.reap()
        at, last = self._reported
        status, since = self._status(), time.monotonic() - at
        interval = QUIET_STATUS_INTERVAL[self._state] if status == last else STATUS_INTERVAL
        if since >= interval or status["state"] != last.get("state"):
            self._reported = time.monotonic(), status
            self._journal.report({**status, **self._clocks()})

    def _status(self) -> Status:
        status: Status = {"state": self._state, "node": self._node, "host": socket.gethostname()}
        status.update(self._progress.status())
        status.update(self._tracker.status())
        if self._stop.ending and self._state in ("stopping", "failed", "stopped"):
            status.update({"ending": self._stop.ending, "exits": self._ranks.exits()})
            status.update(self._kernel.status())
            status["finished"] = self._ranks.finished()
            if self._stall and self._stop.ending["reason"] == "stalled":
                status["stacks"] = self._stall.stacks
        return status

    def _clocks(self) -> Status:
        now = time.monotonic()
        return {"age": round(now - self._born, 3), "ran": round(now - (self._launched or now), 3)}

    def _crash_lines(self) -> list[str]:
        return self._journal.redactor.text(traceback.format_exc()).splitlines()
