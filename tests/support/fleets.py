"""SSH hosts and Kubernetes nodes behind one face, for tests that take a job's machines away."""

import re
import secrets

from airflow_zernel import targets
from tests.support import bed
from tests.support.scripts import COUNTER
from tests.support.waiting import wait_until

LOST_AFTER = 8


class Fleet:
    """Runs `COUNTER`, whose folder is on the disk that all machines have as /mnt."""

    def __init__(self, machines):
        self.machines, name = machines, secrets.token_hex(4)
        self.here, self.there = bed.state() / "shared" / name, f"/mnt/{name}"
        self.here.mkdir()
        self.here.chmod(0o777)
        self._gate = f"{self.there}/gate"

    def train(self, source=COUNTER, **arguments):
        """Start a job, and return its task once Airflow has seen it save."""
        where = {"args": [self.there, self._gate], "checkpoint_dir": self.there, "resume_args": ["{checkpoint}"]}
        task = self.start(source, **{"launcher": "direct", "stop_grace": 1, **where, **arguments})
        return task.wait_for_log("restart 0 saved").wait_for_log("is now running")

    def open_gate(self):
        (self.here / "gate").touch()

    def running_on(self):
        """The machines that have one of the script's processes. A machine that is off has none."""
        return [name for name in self.machines.names if bed.is_on(name) and self.machines.processes(name, self._gate)]

    def steps(self):
        """Which start of the job took each step, and when, oldest first. All machines have the same clock."""
        rows = (row.split() for file in self.here.glob("steps-*") for row in file.read_text().splitlines())
        return sorted(((int(row[0]), float(row[1])) for row in rows if len(row) == 2), key=lambda step: step[1])

    def last_step(self, start):
        return max((at for number, at in self.steps() if number == start), default=0)

    def assert_one_writer_at_a_time(self):
        starts = [number for number, _ in self.steps()]
        assert len(set(starts)) > 1
        assert starts == sorted(starts)

    def wait_until_healed(self, task, nodes=1):
        task.wait_for_log("restart 1 saved", timeout=240)
        steps = wait_until(lambda: re.findall(r"restart 1 begins at step (\d+)", task.log)[nodes - 1 :], "all ranks")
        assert int(steps[0]) >= 5


class HostFleet(Fleet):
    def __init__(self, hosts, runner):
        super().__init__(hosts)
        self._runner, self._state_dir = runner, f"/home/{hosts.user}/state-{secrets.token_hex(4)}"

    def start(self, source, pool=None, **arguments):
        hosts = self.machines
        options = {"python": hosts.python, "state_dir": self._state_dir, "lost_after": LOST_AFTER}
        target = targets.ssh(hosts.conn_id, hosts=pool or hosts.names, **options)
        return self._runner.start(source, target=target, **arguments)


class PodFleet(Fleet):
    """Its tasks have only the rights of the shipped Role, and by default each pod has a node to itself."""

    def __init__(self, nodes, ns):
        super().__init__(nodes)
        self.ns = ns

    def start(self, source, volumes=None, **arguments):
        volumes = {"/mnt": f"host:{self.ns.cluster.shared_host_path}", **(volumes or {})}
        options = {"volumes": volumes, "lost_after": LOST_AFTER}
        return self.ns.start(source, options, **{"gpus_per_node": self.machines.gpus, "procs_per_node": 1, **arguments})
