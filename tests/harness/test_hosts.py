"""The test bed's hosts and their faults are real."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


def test_hosts_have_two_logins_and_a_shared_disk(hosts):
    folder = hosts.new_shared_folder()
    hosts.run("gpu1", f"hostname > {folder.there}/name")

    assert hosts.run("gpu2", f"whoami; cat {folder.there}/name", user=hosts.other_user).stdout == "other\ngpu1\n"
    assert (folder.here / "name").read_text() == "gpu1\n"


@pytest.mark.exclusive
def test_a_power_cut_keeps_only_the_home(hosts):
    boot_id = hosts.run("gpu2", f"touch kept /tmp/lost; setsid -f sleep 601 &>/dev/null; {BOOT_ID}").stdout
    wait_until(lambda: hosts.processes("gpu2", "sleep 601"), "the process")
    hosts.power_off("gpu2")
    hosts.power_on("gpu2")

    assert hosts.run("gpu2", f"rm kept && test ! -e /tmp/lost && {BOOT_ID}").stdout != boot_id
    assert not hosts.processes("gpu2", "sleep 601")


@pytest.mark.exclusive
def test_partitions_cut_what_they_name_and_no_more(hosts):
    def from_here():
        with socket.socket() as probe:
            probe.settimeout(1)
            return probe.connect_ex((hosts.address("gpu2"), 22)) == 0

    def from_peer(peer):
        return hosts.console(peer, "timeout 2 bash -c ': </dev/tcp/gpu2/22'", check=False).returncode == 0

    for cut, reached in [
        (lambda: hosts.cut_from_airflow("gpu2"), (False, True, True)),
        (lambda: hosts.cut_between("gpu1", "gpu2"), (True, False, True)),
        (lambda: hosts.isolate("gpu2"), (False, False, False)),
    ]:
        cut()
        assert (from_here(), from_peer("gpu1"), from_peer("gpu3")) == reached
        hosts.heal()


@pytest.mark.exclusive
def test_live_connections_can_be_cut(hosts):
    with ThreadPoolExecutor() as pool:
        session = pool.submit(hosts.run, "gpu1", "tail -f /etc/hosts", check=False)
        wait_until(lambda: hosts.processes("gpu1", "tail -f"), "the session")
        hosts.cut_connections("gpu1")
        assert session.result().returncode == 255
