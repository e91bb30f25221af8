"""A two-node job that trains until its gate opens, saves on SIGTERM, and fails if it finds a twin of itself."""

import re
import secrets
import textwrap

from tests.support.sites import Pods
from tests.support.waiting import wait_until

SCRIPT = """
    import fcntl, os, signal, subprocess, sys, time
    from airflow_zernel import training

    gate, shared, rank = sys.argv[1], sys.argv[2], os.environ["RANK"]
    os.umask(0)
    os.makedirs(shared, exist_ok=True)
    lock = open(f"{shared}/rank-{rank}.lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises if another job's rank is alive

    def save(*_):
        time.sleep(1)
        open(f"{shared}/saved-{rank}", "w").close()
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    # Like a data loader's worker, but in a session of its own, and holding the lock.
    helper = [sys.executable, "-Sc", "import time; time.sleep(3600)", gate]
    subprocess.Popen(helper, start_new_session=True, pass_fds=[lock.fileno()])
    with open(f"{shared}/starts-{rank}", "a") as starts:
        print(os.environ["TRY"], file=starts)
    print("started by try", os.environ["TRY"])

    count, lines = 0, int(os.environ.get("LINES", 0))
    while not os.path.exists(gate) or count < lines:
        for _ in range(min(lines - count, int(os.environ.get("BURST", 5)))):
            print("line", count)
            count += 1
        time.sleep(0.1)
    training.result(try_number=int(os.environ["TRY"]))
"""

DAG = """
import datetime, os, signal
from airflow.sdk import DAG
from airflow_zernel import ZernelTrainOperator

{prelude}
with DAG(DAG_ID, **{dag!r}):
    ZernelTrainOperator(task_id="train", **{arguments!r}{extra})
"""


class GatedJob:
    def __init__(self, airflow, site):
        self.airflow, self.site = airflow, site
        self.name = secrets.token_hex(4)

    def trigger(self, *, target=None, dag=None, prelude="", extra="", source=SCRIPT, **arguments):
        """`target` holds the target's options, `prelude` is code for the DAG file, and `extra` for the operator."""
        site, options = self.site, {**(target or {})}
        if isinstance(site, Pods):
            options["volumes"], self.there = {"/shared": site.shared_volume()}, f"/shared/{self.name}"
            self.here = site.cluster.shared_host_path and site.cluster.shared_host_path / self.name
        else:
            self.here, self.there = site.hosts.shared.here / self.name, f"{site.hosts.shared.there}/{self.name}"
        arguments = {
            "script": "train.py",
            "args": [site.gate, self.there],
            "nodes": 2,
            "launcher": "direct",
            **site.arguments(**options),
            **arguments,
            "env": {"TRY": "{{ ti.try_number }}", **arguments.get("env", {})},
        }
        if "log_dir" in arguments:
            arguments["log_dir"] = arguments["log_dir"].format(shared=self.there)
        text = DAG.format(prelude=textwrap.dedent(prelude), dag=dag or {}, arguments=arguments, extra=extra)
        self.dag = self.airflow.write_dag(text, {"train.py": source})
        self.run = self.dag.trigger()
        self.task = self.run.task("train")
        return self

    def wait_until_training(self, try_number=1):
        for rank in (0, 1):
            self.task.wait_for_log(f"[rank {rank}] started by try {try_number}")
        return self

    @property
    def slot(self):
        return wait_until(lambda: re.search(r"Submitting job (\S+)-\d+:", self.task.log()), "a submission")[1]

    def finish(self, try_number=0):
        """Let it end, and return the try that started the job whose result the task has."""
        self.site.open_gate()
        self.task.wait("success", try_number=try_number)
        self.site.wait_until_clean(self.slot)
        return self.task.xcom("result")["try_number"]

    def assert_started_by(self, *tries):
        """Only the test bed lets us read the nodes' disk. Elsewhere the log has to do."""
        if self.here:
            assert (self.here / "starts-1").read_text().split() == [str(number) for number in tries]
        assert re.findall(r"\[rank 1\] started by try (\d)", self.task.log())[-1] == str(tries[-1])

    def assert_stopped_gently(self):
        self.site.wait_until_clean(self.slot)
        if self.here:
            assert sorted(file.name for file in self.here.glob("saved-*")) == ["saved-0", "saved-1"]

    def numbers(self, rank=0):
        return [int(number) for number in re.findall(rf"^\[rank {rank}\] line (\d+)", self.task.log(), re.MULTILINE)]
