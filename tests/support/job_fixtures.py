"""Fixtures for tests that run the operator."""

import pytest

from tests.support.cluster import Cluster
from tests.support.hosts import Hosts
from tests.support.slurm import Slurm


@pytest.fixture
def runner(tmp_path, monkeypatch):
    """Runs tasks in this process. It has the test bed's connections."""
    from airflow.sdk._shared.secrets_masker import _secrets_masker

    from tests.support.inprocess import Runner  # Airflow reads its settings when it is imported

    # Airflow masks a secret for as long as the process lives, which would change the text of later tests.
    masker = _secrets_masker()
    monkeypatch.setattr(masker, "patterns", set(masker.patterns))
    monkeypatch.setattr(masker, "replacer", masker.replacer)
    (tmp_path / "dags").mkdir()
    runner = Runner(tmp_path / "dags", monkeypatch)
    for part in filter(None, (Hosts.find(), Slurm.find(), Cluster.find())):
        runner.add_connection(part.conn_id, **part.connection())
    yield runner
    runner.close()


@pytest.fixture
def site(request, tmp_path):
    """This machine, or each of those that `sites.on` names."""
    from tests.support import sites

    site = sites.make(getattr(request, "param", "local"), request.getfixturevalue, tmp_path)
    yield site
    site.close()


@pytest.fixture
def shared(site):
    """A new folder that all of the site's hosts mount."""
    return site.hosts.new_shared_folder()
