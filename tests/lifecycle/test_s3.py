"""`log_dir` through Airflow's Amazon provider and s3fs, with moto as a stand-in for S3 itself."""

import re

import pytest

from tests.support.sites import SSH, on
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.optin]
OPT_IN = "opt-in: needs apache-airflow-providers-amazon[s3fs] and moto[server]"


@pytest.fixture
def s3():
    s3fs, moto = (pytest.importorskip(name, reason=OPT_IN) for name in ("s3fs", "moto.server"))
    server = moto.ThreadedMotoServer("127.0.0.1", 0)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    store = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=url, use_listings_cache=False)
    store.mkdir("logs")
    yield store
    server.stop()


@on(SSH)
def test_a_triggerer_uploads_whole_logs_with_the_credentials_of_a_connection(s3, job):
    extra = {"endpoint_url": s3.endpoint_url, "region_name": "us-east-1"}
    job.airflow.add_connection(job.name, "aws", extra, login="test", password="test-secret-key")
    job.trigger(env={"LINES": 3000, "BURST": 1000}, log_dir=f"s3://{job.name}@logs/training")
    job.task.wait_for_log("[rank 0] line 2999")
    wait_until(lambda: job.site.open_gate() or job.task.state != "deferred", "the job to end", interval=1)
    job.finish()

    files = [f"logs/training/{job.slot}/1-node-{node}.log" for node in (0, 1)]
    assert s3.find("logs") == files
    assert re.findall(r"\[rank 1\] line (\d+)", s3.read_text(files[1])) == [str(n) for n in range(3000)]
