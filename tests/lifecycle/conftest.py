import pytest

from tests.lifecycle.jobs import GatedJob
from tests.support import sites
from tests.support.api_proxy import ApiProxy


@pytest.fixture
def job(airflow, site):
    return GatedJob(airflow, site)


@pytest.fixture
def both(airflow, hosts, cluster, namespace):
    """A job on hosts and one on pods, for faults that take all of Airflow and so cannot run side by side."""
    return [GatedJob(airflow, sites.Ssh(hosts)), GatedJob(airflow, sites.Pods(cluster, namespace, "Job"))]


@pytest.fixture
def proxy(airflow, cluster, namespace):
    proxy = ApiProxy()
    proxy.conn_id = airflow.add_connection(namespace, **proxy.connection())
    yield proxy
    proxy.close()
