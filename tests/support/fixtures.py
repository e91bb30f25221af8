"""The fixtures. Each part starts when a test first needs it, once for all pytest workers."""

import importlib.util
import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.support import bed, database, workspace
from tests.support.airflow.stack import Airflow
from tests.support.cluster import Cluster
from tests.support.hosts import Hosts
from tests.support.standin import StandIn


@pytest.fixture(scope="session")
def airflow():
    stack = Airflow()

    def start():
        hosts, cluster = Hosts.find(), Cluster.find()
        # The credential plugins of a real cluster live in the real home.
        stack.start(private_home=cluster is None or cluster.on_bed)
        for part in filter(None, (hosts, cluster)):
            stack.add_connection(part.conn_id, **part.connection())

    workspace.once("airflow", start)
    return stack


@pytest.fixture(scope="session")
def postgres():
    """Skips the test unless Airflow runs on PostgreSQL."""
    if database.kind() != "postgres":
        pytest.skip("needs Airflow on PostgreSQL, which is not installed or not chosen")


@pytest.fixture(scope="session")
def train_python():
    if bed.TRAIN_PYTHON.exists():
        return str(bed.TRAIN_PYTHON)
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs PyTorch, in this environment or in the test bed's")
    return sys.executable


@pytest.fixture(scope="session")
def hosts():
    return Hosts.find() or pytest.skip("needs the test bed's SSH hosts: see docs/testing.md")


@pytest.fixture(scope="session")
def cluster():
    found = Cluster.find() or pytest.skip("needs the test bed, or a cluster named in ZERNEL_TEST_KUBECONFIG")
    if not shutil.which("kubectl"):
        pytest.skip("needs kubectl")
    workspace.once("cluster", found.connect)
    return found


@pytest.fixture
def namespace(cluster):
    name = cluster.new_namespace()
    yield name
    cluster.delete_namespace(name)


@pytest.fixture(scope="session")
def pytorchjob(cluster):
    """Makes PyTorchJobs run: by the cluster's own training operator (`real`), else by the `stand_in`."""
    if cluster.has_training_operator():
        return SimpleNamespace(real=True, stand_in=None)
    cluster.install_crd("pytorchjobs.kubeflow.org")
    stand_in = StandIn(cluster.image)
    workspace.once("stand-in", stand_in.start)
    return SimpleNamespace(real=False, stand_in=stand_in)
