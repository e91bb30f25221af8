"""Fixtures for parts of the cluster: its nodes, and a namespace whose tasks run under the shipped Role."""

import pytest
import yaml

from tests.support.controllers import runs
from tests.support.namespaces import Namespace
from tests.support.nodes import Nodes
from tests.support.workspace import CHECKOUT


@pytest.fixture
def nodes(cluster):
    return Nodes(cluster) if cluster.on_bed else pytest.skip("needs the test bed's Kubernetes nodes")


@pytest.fixture
def kind(request):
    return getattr(request, "param", "Job")


@pytest.fixture
def ns(request, cluster, namespace, runner, kind):
    """A namespace, with tasks of one kind that have only the rights of docker/role.yaml."""
    place = Namespace(cluster, namespace, runner, kind)
    place.grant(*yaml.safe_load_all((CHECKOUT / "docker/role.yaml").read_text()))
    if kind == "PyTorchJob":
        request.getfixturevalue("pytorchjob")
    if kind == "TrainJob":
        place.enable_trainjobs(stand_in=not runs("trainer"))
    yield place
    place.close()
