"""The package as this environment has it. `scripts/test oldest` and `newest` make these worth running."""

import importlib
import pkgutil
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import pytest

import airflow_zernel

pytestmark = pytest.mark.smoke
PROGRAMS = {"airflow_zernel.decorators.call_function"}  # Importing it runs it.


def test_the_tests_see_the_copy_that_is_installed():
    """Else a run on the wheel would test the checkout."""
    is_editable = '"editable"' in (distribution("airflow-zernel").read_text("direct_url.json") or "")
    assert Path(airflow_zernel.__file__).is_relative_to(sysconfig.get_path("purelib")) != is_editable


def test_every_module_can_be_imported():
    """Some are imported only on first use, where a name that an old library lacks would go unnoticed."""
    names = {module.name for module in pkgutil.walk_packages(airflow_zernel.__path__, "airflow_zernel.")}
    assert "airflow_zernel.ui.routes" in names
    failures = {}
    for name in sorted(names - PROGRAMS):
        try:
            importlib.import_module(name)
        except Exception as error:
            failures[name] = error
    assert not failures
