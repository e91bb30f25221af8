"""`scripts/test gpu` on the CPU, so that it is known to work when a GPU is to be had."""

import os
import sys
from pathlib import Path

from tests.gpu.cases import CASES
from tests.support.commands import run_command

ROOT = Path(__file__).parents[2]


def test_every_case_passes_and_says_what_needs_a_gpu(train_python, tmp_path):
    env = {**os.environ, "PYTHON": train_python, "CUDA_VISIBLE_DEVICES": ""}

    report = run_command(ROOT / "scripts/test", "gpu", tmp_path / "failures.json", env=env, timeout=540).stdout

    assert f"{len(CASES)} of {len(CASES)} cases passed WITHOUT A GPU" in report
    assert all("not run: " in case for case in report.split("\nok  ")[1:]), report
    checked = run_command(sys.executable, "-m", "tests.gpu.causes", tmp_path / "failures.json", cwd=ROOT).stdout
    assert checked.split()[1::2] == ["host_out_of_memory", "user_error", "network", "user_error", "stalled"]
