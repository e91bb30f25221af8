"""Run every case, and say what passed, what failed and what did not run."""

import argparse
import json
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.gpu.cases import CASES
from tests.gpu.machine import Machine

TIME_LIMIT = 480


def main():
    parser = argparse.ArgumentParser(prog="scripts/test gpu", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="gets the last statuses of the jobs that fail on purpose")
    file, started = parser.parse_args().file, time.monotonic()
    with tempfile.TemporaryDirectory(prefix="zernel-gpu-") as folder:
        machine = Machine(Path(folder), deadline=started + TIME_LIMIT)
        print(machine.description, flush=True)
        passed = sum(run(case, machine) for case in CASES)
    if file or machine.has_unchecked_causes:
        file = file or Path(tempfile.mkdtemp(prefix="zernel-gpu-"), "failures.json")
        file.write_text(json.dumps(machine.failures, indent=1))
        print(f"To check the causes on another machine: .venv/bin/python -m tests.gpu.causes {file}")
    where = "on a GPU" if machine.has_gpu else "WITHOUT A GPU"
    print(f"{passed} of {len(CASES)} cases passed {where}, in {time.monotonic() - started:.0f} s.")
    return passed < len(CASES)


def run(case, machine):
    started, error = time.monotonic(), None
    try:
        with machine.case():
            case(machine)
    except Exception:
        error = traceback.format_exc()
    print(f"{'FAILED' if error else 'ok':8}{case.__name__.replace('_', ' ')} ({time.monotonic() - started:.0f} s)")
    details = [f"not run: {part}" for part in machine.not_run]
    if error:
        details += [*error.splitlines(), *(line for job in machine.jobs for line in job.describe())]
    print("".join(f"{'':8}{line}\n" for line in details), end="", flush=True)
    return error is None


if __name__ == "__main__":
    sys.exit(main())
