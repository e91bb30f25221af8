"""Check the causes that failed jobs get. This alone needs packages, so it also runs on a file from another machine."""

import importlib.util
import json
import sys
from pathlib import Path


def missing_packages():
    modules = {"pydantic": "pydantic", "pyyaml": "yaml", "regex": "regex"}
    return [package for package, module in modules.items() if not importlib.util.find_spec(module)]


def check(cause, shown, rank, status):
    from airflow_zernel.agent.snapshot import Node
    from airflow_zernel.core.diagnosis import diagnose
    from tests.support.facts import record, snapshot

    diagnosis = diagnose(record(nodes=1), snapshot(Node(0, "ended", "gpu0", status=status)))
    assert diagnosis.cause == cause, f"the cause should be {cause}, and is: {diagnosis}"
    assert diagnosis.rank == rank, f"the rank should be {rank}: {diagnosis}"
    assert shown in diagnosis.message, f"{shown!r} is missing from: {diagnosis}"


if __name__ == "__main__":
    for failure in json.loads(Path(sys.argv[1]).read_text()):
        check(**failure)
        print(f"ok      {failure['cause']}")
