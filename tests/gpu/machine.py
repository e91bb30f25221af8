"""The machine that the cases run on: one card, real or a stand-in, and the jobs on it."""

import contextlib
import json
import os
import secrets
import sys
import time
from pathlib import Path

from airflow_zernel.agent.plan import Plan
from airflow_zernel.core.shipping.zipapp import agent_zipapp
from tests.gpu import causes
from tests.gpu.channel import Channel, Job
from tests.support.commands import run_command
from tests.support.gpus import NvidiaSmi
from tests.support.waiting import wait_until

SCRIPT = Path(__file__).with_name("train.py")
WAIT_SECONDS = 120  # so that one case that hangs leaves time for the others


class Machine:
    """Gives each case a free card, and removes whatever the case leaves."""

    def __init__(self, folder, deadline):
        self.folder, self._deadline = folder, deadline
        self.failures, self.has_unchecked_causes = [], False
        self.jobs, self.not_run = [], []
        (folder / "agent.pyz").write_bytes(agent_zipapp().content)
        found = run_command(sys.executable, SCRIPT, "describe", "cpu", check=False)
        if found.returncode:
            sys.exit(f"{found.stderr}\n{sys.executable} cannot run PyTorch. Name another Python in PYTHON.")
        seen = json.loads(found.stdout.splitlines()[-1])
        self.has_gpu = bool(seen["cards"])
        self.device, self.collectives = ("cuda", "nccl") if self.has_gpu else ("cpu", "gloo")
        if not self.has_gpu:
            self.stand_in = NvidiaSmi(folder, 1)
            os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
        self.card, self.uuid = self._choose_card(seen["cards"])
        card = seen["cards"].get(self.uuid, "no GPU that it can use, so the cases run on the CPU")
        self.description = f"PyTorch {seen['version']} at {sys.executable}, with {card}."

    @contextlib.contextmanager
    def case(self):
        self.jobs, self.not_run = [], []
        assert self.time_left() > 0, "the time is up"
        with contextlib.ExitStack() as self._cleanup:
            self.channel = self.connect()
            self.wait_until_free()
            yield

    def connect(self):
        return self._cleanup.enter_context(self._channel())

    def start(self, task, *arguments, script=SCRIPT, **plan):
        plan = {"job": f"gpu-{secrets.token_hex(4)}", "script": str(script), "stop_grace": 2, **plan}
        arguments = [task, self.device, *arguments] if script == SCRIPT else [task]
        plan = Plan(args=arguments, python=sys.executable, gpus_per_node=1, run_timeout=2 * WAIT_SECONDS, **plan)
        job = Job(self.channel, plan, self.card, self.time_left)
        self._cleanup.callback(job.remove)
        self.jobs.append(job)
        return job

    def time_left(self):
        return round(min(WAIT_SECONDS, self._deadline - time.monotonic()))

    def is_gpu_for(self, part):
        """Whether there is a GPU. If not, the report says that this part did not run."""
        if not self.has_gpu:
            self.not_run.append(part)
        return self.has_gpu

    def card_is(self, state):
        """Whether the card is "leased", "busy" or "free"."""
        counts = self.channel.ask("gpus.count", job="nobody", allowed=[self.card])
        return (counts["total"], counts["leased"], counts["busy"]) == (1, state == "leased", state == "busy")

    def wait_until_free(self):
        wait_until(lambda: self.card_is("free"), "the card to be free", min(self.time_left(), 20))

    def used_mebibytes(self):
        return int(dict(_query("uuid,memory.used"))[self.uuid].split()[0])

    def expect_cause(self, job, cause, shown, rank=0):
        """`shown` must be in the status, and in the message that a user would get."""
        failure = {"cause": cause, "shown": shown, "rank": rank, "status": job.status}
        self.failures.append(failure)
        assert shown in json.dumps(job.status), f"the status lacks {shown!r}"
        if missing := causes.missing_packages():
            self.has_unchecked_causes = True
            self.not_run.append(f"finding the cause {cause}, which needs {', '.join(missing)}")
        else:
            causes.check(**failure)

    def _channel(self):
        return contextlib.closing(Channel(self.folder / "agent.pyz", self.folder / "state"))

    def _choose_card(self, visible):
        cards = [(int(number), uuid) for number, uuid in _query("index,uuid") if uuid in visible or not visible]
        with self._channel() as channel:
            for number, uuid in cards:
                if channel.ask("gpus.reserve", job="choosing", allowed=[number], count=1):
                    return number, uuid
        sys.exit(f"No card can be leased. PyTorch sees {visible}, and of those nvidia-smi lists {cards}.")


def _query(fields):
    rows = run_command("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader", timeout=60).stdout
    return [row.split(", ") for row in rows.splitlines() if "GPU-" in row]
