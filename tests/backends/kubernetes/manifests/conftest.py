import pytest

from tests.backends.kubernetes.manifests.place import Place


@pytest.fixture
def place(cluster, namespace, runner):
    yield Place(cluster, namespace, runner)
    runner.close()
