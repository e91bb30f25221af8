"""The `run` command: read the plan and the secrets, and supervise one node to its end."""

from __future__ import annotations

import json
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from airflow_zernel.agent import processes
from airflow_zernel.agent.plan import Plan
from airflow_zernel.agent.reporting.journal import Journal
from airflow_zernel.agent.reporting.redaction import Redactor
from airflow_zernel.agent.supervisor import Supervisor


def run(plan_file: str) -> NoReturn:
    plan = Plan(**json.loads(Path(plan_file).read_bytes()))
    node = plan.node if isinstance(plan.node, int) else int(os.environ[plan.node])
    journal, state = Journal(plan, node, Redactor([])), "failed"
    try:
        secrets = json.loads(Path(plan.secrets_file).read_bytes() if plan.secrets_file else sys.stdin.buffer.read())
        environment = {**os.environ, **secrets["env"]}
        journal.redactor = Redactor([environment.get(name, "") for name in plan.secret_names])
        if not journal.repeat_verdict():
            state = Supervisor(plan, node, secrets["token"], environment, journal).run()
    except Exception:
        processes.kill_descendants()
        journal.report_own_failure("The agent failed.", traceback.format_exc())
    # Threads may still be blocked on a silent peer, and nothing is left to flush.
    os._exit(0 if state == "succeeded" else 1)
