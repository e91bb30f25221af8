"""The `long` marker: tests that take longer than CI has. Most need a live Airflow, at seconds for each task."""

import os

import pytest


def long(*values):
    """One case of a parametrized test that is in the long tier, while the test's other cases are not."""
    return pytest.param(*values, marks=pytest.mark.long)


def hold_back(item):
    if item.get_closest_marker("long") and os.environ.get("ZERNEL_TEST_LONG") != "1":
        item.add_marker("optin")
        item.add_marker(pytest.mark.skip(reason="in the long tier: set ZERNEL_TEST_LONG=1"))
