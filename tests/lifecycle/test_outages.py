"""A target that Airflow cannot reach changes no result, and loses no line."""

import re

import pytest

from tests.support.sites import JOB, SSH, on
from tests.support.waiting import holds_for, wait_until

pytestmark = pytest.mark.long

# Several times `lost_after`, which is the longest that anything waits before it draws a conclusion.
LOST_AFTER, OUTAGE = 10, 35
NUMBERED = {"LINES": 10_000, "BURST": 40}


def cut_three_times(job, cut):
    for _ in range(3):
        seen = len(job.numbers())
        wait_until(lambda seen=seen: len(job.numbers()) >= min(seen + 400, 10_000), "more lines")
        cut()


def assert_each_line_once(job):
    assert job.finish() == 1
    assert job.task.try_number == 1
    assert job.numbers(0) == job.numbers(1) == list(range(10_000))


@pytest.mark.exclusive
@on(SSH)
def test_hosts_whose_connections_drop_and_then_fall_silent(job, hosts):
    job.trigger(env=NUMBERED, target={"lost_after": LOST_AFTER}, stop_grace=2).task.wait("deferred")
    hosts.cut_connections("gpu1")
    cut_three_times(job, lambda: [hosts.cut_connections(host) for host in job.site.names])
    wait_until(lambda: len(job.numbers(1)) == 10_000, "the last line")

    before = job.task.log().count("Waiting: ")
    for host in job.site.names:
        hosts.cut_from_airflow(host)
    job.site.open_gate()
    wait_until(lambda: job.task.log().count("Waiting: ") > before, "word of the outage", timeout=120)
    holds_for(lambda: job.task.state == "deferred", "the task waits", OUTAGE - LOST_AFTER)
    assert job.task.log().count("Waiting: ") <= before + len(job.site.names)
    hosts.heal()
    assert_each_line_once(job)


@on(JOB)
def test_an_api_server_that_drops_connections_throttles_goes_away_and_expires_tokens(job, proxy):
    proxy.throttle()
    job.trigger(env=NUMBERED, target={"conn_id": proxy.conn_id, "lost_after": LOST_AFTER}, stop_grace=2)
    cut_three_times(job.wait_until_training(), proxy.cut_connections)

    before = job.task.log().count("Waiting: ")
    proxy.go_down()
    job.site.open_gate()
    holds_for(lambda: job.task.state == "deferred", "the task waits", OUTAGE)
    assert 1 <= job.task.log().count("Waiting: ") <= before + 1  # the last cut may have had it said already
    proxy.come_back()
    assert_each_line_once(job)
    assert all(proxy.served[status] for status in (401, 410, 429))


@on(JOB)
def test_an_api_server_that_is_away_at_submission_and_at_a_stop(job, proxy):
    proxy.go_down()
    job.trigger(target={"conn_id": proxy.conn_id}).task.wait_for_log("Waiting: ")
    proxy.come_back()
    job.wait_until_training()

    proxy.go_down()
    job.task.mark("failed")
    holds_for(lambda: len(job.site.live()) == 2, "the job runs on", 8)
    proxy.come_back()
    job.assert_stopped_gently()


@on(JOB)
def test_a_pod_log_that_rotates_unseen_has_its_gap_counted(job, proxy, cluster, namespace):
    source = """
        import os, sys, time
        print("started by try 1")
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.1)
        sys.stdout.write("".join(f"line {n} {'.' * 1000}\\n" for n in range(12_000)))
        while True:
            print("tick")
            time.sleep(1)
    """
    job.trigger(source=source, target={"conn_id": proxy.conn_id}).wait_until_training()
    proxy.go_down()
    job.site.open_gate()

    def has_rotated(pod):
        return "started by" not in cluster.kubectl("logs", "-n", namespace, pod, "--limit-bytes=2000").stdout

    wait_until(
        lambda: all(map(has_rotated, job.site.live())), "the kubelet to rotate the logs", timeout=120, interval=1
    )
    proxy.come_back()
    job.task.wait_for_log("[rank 0] tick")
    left_out = sum(map(int, re.findall(r"\[node 0\] \.\.\. (\d+) lines left out", job.task.log())))
    assert left_out >= 12_000 - len(job.numbers()) > 0
    assert job.task.state == "deferred"
    job.task.mark("failed")
    job.site.wait_until_clean(job.slot)
