import pytest

from tests.lifecycle.jobs import GatedJob
from tests.support import sites
from tests.support.api_proxy import ApiProxy


@pytest.fixture
def job(airflow, site):
    return GatedJob(airflow, site)


@pytest.fixture
def jobs(airflow, hosts, slurm, cluster, namespace):
    """A job on each target that defers, for faults that take all of Airflow and so cannot run side by side."""
    places = sites.Ssh(hosts), sites.Slurm(slurm), sites.Pods(cluster, namespace, "Job")
    yield [GatedJob(airflow, site) for site in places]
    for site in places:
        site.close()


@pytest.fixture
def proxy(airflow, cluster, namespace):
    proxy = ApiProxy()
    proxy.conn_id = airflow.add_connection(namespace, **proxy.connection())
    yield proxy
    proxy.close()
