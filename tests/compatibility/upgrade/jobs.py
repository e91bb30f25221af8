"""The upgrade test's jobs. Their DAG uses only public names, so that every release can run it."""

import re
from pathlib import Path

from tests.support import sites
from tests.support.waiting import wait_until

RANKS = (0, 1)
DAG = """
from airflow.sdk import DAG
from airflow_zernel import ZernelTrainOperator, targets, training

def say_whose_worker(context):
    print("run by a worker of", training.INSTALLED_AS)

with DAG(DAG_ID):
    ZernelTrainOperator(
        task_id="train",
        script="train.py",
        nodes=2,
        launcher="direct",
        target=targets.{target}(**{options!r}),
        on_execute_callback=say_whose_worker,
        on_success_callback=say_whose_worker,
        **{arguments!r},
    )
"""


class Job:
    """A deferred job of two nodes that runs train.py. `ending` is "succeed" or "fail once"."""

    def __init__(self, airflow, site, folder, ending):
        self.site, self.folder = site, folder
        there = folder.there
        arguments = {"args": [site.gate, str(there), ending], "checkpoint_dir": f"{there}/checkpoints"}
        if isinstance(site, sites.Pods):
            target, arguments["image"] = "kubernetes", site.image
            options = {"conn_id": site.cluster.conn_id, "namespace": site.namespace, "kind": site.kind}
            options["volumes"] = {str(there): f"host:{folder.here}"}
        else:
            target = "ssh"
            options = {"conn_id": site.hosts.conn_id, "hosts": site.names, "state_dir": site.state_dir}
            options["python"] = site.hosts.python
        source = DAG.format(target=target, options=options, arguments=arguments)
        dag = airflow.write_dag(source, {"train.py": Path(__file__).with_name("train.py").read_text()})
        self.task = dag.trigger().task("train")

    def wait_for_more_lines(self, restart=0):
        """Wait until a trigger has logged lines of every rank that the log does not have now."""
        for rank, seen in [(rank, len(self.numbers(rank, restart))) for rank in RANKS]:
            self.task.wait_for_log(f"[rank {rank}] line {restart}.{seen + 10}\n")
        assert self.task.state == "deferred"

    def finish_after_its_restart(self):
        self.wait_for_more_lines(restart=1)
        self.task.wait_until_its_worker_has_left(try_number=1)
        (self.folder.here / "finish").touch()

    def wait_until_clean(self):
        self.site.wait_until_clean(self._printed(0, r"start 0 of (\S+) .*")[0])

    def numbers(self, rank, restart=0):
        return [int(number) for number in self._printed(rank, rf"line {restart}\.(\d+)")]

    def agents(self):
        """For each rank, whose agent made each of its starts."""
        return [self._printed(rank, r"start \d+ of \S+ under the agent of (\S+)") for rank in RANKS]

    def workers(self):
        """Whose code the task's workers ran, in order."""
        return re.findall(r"^run by a worker of (\S+)", self.task.log(), re.MULTILINE)

    def result(self):
        """What the task returned, without what differs between any two runs."""
        value = self.task.xcom()
        assert value["job"] == self._printed(0, r"start 0 of (\S+) .*")[0]
        assert value["seconds"]["training"] > 0
        checkpoint = value["checkpoint"].removeprefix(str(self.folder.there))
        return {**value, "job": None, "seconds": None, "checkpoint": checkpoint}

    def assert_each_line_is_logged_once(self, restart=0):
        for rank in RANKS:
            ending = rf"start {restart} printed (\d+) lines"
            (count,) = wait_until(lambda: self._printed(rank, ending), f"the last line of rank {rank}")  # noqa: B023
            assert self.numbers(rank, restart) == list(range(int(count)))

    def _printed(self, rank, pattern):
        return re.findall(rf"^\[rank {rank}\] {pattern}$", self.task.log(), re.MULTILINE)
