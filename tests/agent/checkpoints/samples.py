"""Small files that the real PyTorch wrote, and the Pythons to judge them with."""

import json
import os
from pathlib import Path

import pytest

from tests.support import bed, workspace
from tests.support.commands import run_command

SAVES = Path(__file__).with_name("saves")
PROGRAMS = bed.TRAIN_PYTHON.parents[2]

frameworks = [
    pytest.mark.optin,
    pytest.mark.skipif(not os.environ.get("ZERNEL_TEST_FRAMEWORKS"), reason="opt-in: set ZERNEL_TEST_FRAMEWORKS=1"),
]


def frameworks_python():
    return PROGRAMS / "frameworks/bin/python"


def node_pythons():
    pythons = {"oldest": PROGRAMS / "python3.8/bin/python", "newest": PROGRAMS / "python3.14/bin/python"}
    if not all(python.exists() for python in pythons.values()):
        pytest.skip(f"needs the Pythons 3.8 and 3.14 that .ci/run puts in {PROGRAMS}")
    return pythons


def run_agent_code(python, *arguments):
    env = {**os.environ, "PYTHONPATH": str(workspace.CHECKOUT)}
    return json.loads(run_command(python, "-B", *arguments, env=env).stdout)


def judge(python, *folders):
    return run_agent_code(python, SAVES / "judge.py", *folders)


def written_by(python, script):
    """Return the folder that a script in saves/ has filled, once for all tests."""
    folder = workspace.folder(script)
    workspace.once(script, lambda: run_command(python, SAVES / script, cwd=folder, timeout=560))
    return folder


def safetensors():
    header = json.dumps({"__metadata__": {}, "w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(8)
