"""A release starts jobs on hosts and in pods, and the checkout takes them over in mid-job.

It is one test, because each start of Airflow is slow. To cover another release, add its commit to RELEASES.
"""

from types import SimpleNamespace

import pytest

from tests.compatibility.upgrade.installation import Installation, export
from tests.compatibility.upgrade.jobs import RANKS, Job
from tests.support import sites
from tests.support.airflow.stack import Airflow
from tests.support.workspace import CHECKOUT

RELEASES = {"0.1.0": "35ac488a40c896d3e2be4f9880b2bdb88387fbcf"}
OLD, NEW = "release", "checkout"
# The jobs on each target, by what becomes of them, and how their scripts end.
ENDINGS = {
    "control": "succeed",  # It ends before the upgrade, and so shows the result without one.
    "followed": "succeed",
    "unwatched": "succeed",  # It ends while Airflow is down.
    "restarted": "fail once",
    "stopped": "succeed",
}


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def installation(release, tmp_path):
    installation = Installation(tmp_path / "venv")
    installation.install(export(RELEASES[release], tmp_path / "source"), OLD)
    return installation


@pytest.fixture
def airflow(hosts, cluster, release, installation):
    """An Airflow of this test's own, which has the release."""
    airflow = Airflow(prefix=f"upgrade-{release}-", programs=installation.programs)
    try:
        airflow.start()
        for part in (hosts, cluster):
            airflow.add_connection(part.conn_id, **part.connection())
        yield airflow
    finally:
        airflow.close()


@pytest.fixture
def start_jobs(request, airflow, hosts, cluster):
    """Starts one job for each of ENDINGS, either on hosts or in pods."""

    def new_site(in_pods):
        if not in_pods:
            site = sites.Ssh(hosts)
            request.addfinalizer(site.open_gate)  # A failed test must not leave its scripts running.
            return site
        namespace = cluster.new_namespace()
        request.addfinalizer(lambda: cluster.delete_namespace(namespace))
        return sites.Pods(cluster, namespace, "Job")

    def start(in_pods):
        jobs = {name: Job(airflow, new_site(in_pods), hosts.new_shared_folder(), end) for name, end in ENDINGS.items()}
        return SimpleNamespace(**jobs)

    return start


@pytest.mark.exclusive  # A second Airflow and ten jobs need the whole of a small machine.
@pytest.mark.timeout(1200)
def test_jobs_that_a_release_started_end_well_under_the_checkout(airflow, installation, start_jobs):
    targets = [start_jobs(in_pods=False), start_jobs(in_pods=True)]
    for jobs in targets:
        for job in vars(jobs).values():
            job.task.wait_until_its_worker_has_left(try_number=1)
            job.wait_for_more_lines()
            assert job.workers() == [OLD]
        jobs.control.site.open_gate()
    for jobs in targets:
        jobs.control.task.wait("success", timeout=300)

    airflow.stop_services()
    installation.install(CHECKOUT, NEW)
    for jobs in targets:
        jobs.unwatched.site.open_gate()
    for jobs in targets:
        jobs.unwatched.site.wait_until_quiet()
    airflow.start_services()

    for jobs in targets:
        for job in (jobs.followed, jobs.restarted, jobs.stopped):
            job.wait_for_more_lines()
        jobs.followed.site.open_gate()
        jobs.restarted.site.open_gate()
        jobs.stopped.task.mark("failed")
    for jobs in targets:
        jobs.restarted.finish_after_its_restart()

    for jobs in targets:
        expected = jobs.control.result()
        assert expected["result"] == {"accuracy": 0.5, "resumed": False}
        assert (expected["metrics"]["loss"], expected["checkpoint"]) == (0.25, "/checkpoints/first")
        assert set(jobs.control.workers()) == {OLD}

        assert_succeeded(jobs.followed, expected, agents=[OLD])
        assert_succeeded(jobs.unwatched, expected, agents=[OLD])
        resumed = {**expected, "restarts": 1, "result": {"accuracy": 0.5, "resumed": True}}
        assert_succeeded(jobs.restarted, resumed, agents=[OLD, NEW])
        assert_stopped_gently(jobs.stopped)


def assert_succeeded(job, expected, agents):
    job.task.wait("success", timeout=300).wait_for_log(f"run by a worker of {NEW}")
    job.wait_until_clean()
    assert job.task.try_number == 1
    first, *later = job.workers()
    assert (first, set(later)) == (OLD, {NEW})
    assert job.agents() == [agents for _ in RANKS]
    result = job.result()
    assert {key: result[key] for key in expected} == expected  # A later release may return more keys.
    for restart in range(len(agents)):
        job.assert_each_line_is_logged_once(restart)


def assert_stopped_gently(job):
    job.wait_until_clean()
    assert job.agents() == [[OLD] for _ in RANKS]
    for rank in RANKS:
        assert (job.folder.here / f"saved-{rank}").exists()
        numbers = job.numbers(rank)
        assert numbers == list(range(len(numbers)))
