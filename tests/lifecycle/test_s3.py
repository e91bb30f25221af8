"""`log_dir` through Airflow's Amazon provider and s3fs, to a real S3 store."""

import re
import secrets

import pytest

from tests.support.airflow.services import ObjectStore
from tests.support.sites import SSH, on
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long


@pytest.fixture
def store(hosts):
    store = ObjectStore(f"store-{secrets.token_hex(2)}")
    store.start()
    yield store
    store.stop()


@on(SSH)
def test_a_triggerer_uploads_whole_logs_with_the_credentials_of_a_connection(store, job):
    job.airflow.add_connection(job.name, **store.connection())
    job.trigger(env={"LINES": 3000, "BURST": 1000}, log_dir=f"s3://{job.name}@{store.bucket}/training")
    job.task.wait_for_log("[rank 0] line 2999")
    wait_until(lambda: job.site.open_gate() or job.task.state != "deferred", "the job to end", interval=1)
    job.finish()

    files, names = store.read(""), [f"training/{job.slot}/1-node-{node}.log" for node in (0, 1)]
    assert list(files) == names
    assert re.findall(r"\[rank 1\] line (\d+)", files[names[1]]) == [str(n) for n in range(3000)]
