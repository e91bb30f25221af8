import os

import pytest

from tests.docker import stack


@pytest.fixture
def keys(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("make-keys needs root, to give Airflow's user its keys")
    return stack.make_keys(tmp_path / "keys")
