"""The opt-in tier of tests that take longer than CI has."""

import os

import pytest

# Of these files and folders, the tests that are marked `slow`.
LONG = (
    "tests/examples/test_examples.py",
    "tests/harness/",
    "tests/manifests/",
    "tests/ui/",
)


def hold_back(item):
    if item.nodeid.startswith(LONG) and item.get_closest_marker("slow") and os.environ.get("ZERNEL_TEST_LONG") != "1":
        item.add_marker("optin")
        item.add_marker(pytest.mark.skip(reason="in the long tier: set ZERNEL_TEST_LONG=1"))
