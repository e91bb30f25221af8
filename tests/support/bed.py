"""Where the test bed is, as `testbed exec` tells it."""

import os
from pathlib import Path

from tests.support.commands import run_command
from tests.support.workspace import CHECKOUT

IMAGE = "testbed.invalid/train:1"
TRAIN_PYTHON = Path(os.environ.get("TESTBED", "/opt/zernel-testbed")) / "train/bin/python"


def state():
    """The folder of the bed that this process is inside, or None."""
    folder = os.environ.get("ZERNEL_TEST_BED")
    return Path(folder) if folder else None


def is_on(machine):
    return (state() / "pids" / machine).exists()


def control(*arguments, **options):
    return run_command(CHECKOUT / "tests/testbed/testbed", *arguments, **options)
