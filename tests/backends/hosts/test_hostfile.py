import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_zernel import targets
from airflow_zernel.backends.hosts import local_backend
from airflow_zernel.backends.hosts.arguments import SSHArguments
from airflow_zernel.backends.hosts.hostfile import expand_hosts, read_hostfile
from airflow_zernel.backends.remote.ssh.address import Address, parse_address
from airflow_zernel.core.errors import BadSpec

# The fixture's one file is written anew for each example.
seeded = settings(
    max_examples=50, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "hostfile").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_hostfile(tmp_path / "hostfile")

    return read


@pytest.mark.parametrize(
    "content",
    [
        "gpu01\ngpu02\n",
        "gpu01 slots=8\ngpu02 slots=8",
        "gpu01\tslots = 8 max_slots=16\ngpu02 max-slots=8 slots=8\n",
        "# the rack\n\ngpu01  # new fans\n   \n#gpu03 slots=8\ngpu02#old\n",
        "gpu01 slots=8\r\ngpu02 slots=8\r\n",
        "gpu01\rgpu02\r",
        "gpu01\r\ngpu02\r\n".encode("utf-16"),
        "\ufeffgpu01\ngpu02\n",
        "  gpu01 \u00a0\n\tgpu02\u00a0slots=8 \n",
        "gpu[01-02] slots=8\n",
        "gpu[01,02]\n",
        "gpu01, gpu02,\n",
        "gpu01  # was\u2028gpu03\n\f\ngpu02\n",
    ],
)
def test_every_way_to_write_two_hosts_gives_the_same_two(read, content):
    assert read(content) == ["gpu01", "gpu02"]


@pytest.mark.parametrize(
    ("line", "hosts"),
    [
        ("gpu[8-10]", ["gpu8", "gpu9", "gpu10"]),
        ("gpu[09-10,12].lab", ["gpu09.lab", "gpu10.lab", "gpu12.lab"]),
        ("r[1-2]n[1-2]", ["r1n1", "r1n2", "r2n1", "r2n2"]),
        ("ann@10.0.0.[1-2]:2222", ["ann@10.0.0.1:2222", "ann@10.0.0.2:2222"]),
        ("[fd00::1]:2222 slots=4", ["[fd00::1]:2222"]),
        ("gate:2201\ngate:2202", ["gate:2201", "gate:2202"]),
    ],
)
def test_ranges_and_addresses(read, line, hosts):
    assert read(line) == hosts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gpu1\n\ngpu2\nGPU1 slots=8\n", "line 4: GPU1 is on line 1 already"),
        ("gpu[1-3]\nann@gpu2:22\n", "line 2: ann@gpu2:22 is on line 1 already"),
        ("gpu1\ngpu2:8\n", "line 2: gpu2:8 could give a port or, as in MPICH, a number of slots"),
        ("[fd00::1]\nFD00:0::1\n", "line 2: FD00:0::1 is on line 1 already"),
        ("gpu1,8\n", "line 1: '8' should be a host, and is only a number"),
        ("gpu[1-04]\n", "line 1: .* should pad both ends"),
        ("a[1-4000]\nb[1-4000]\n", "line 2: should name at most 4096 hosts"),
        ("gpu1 8\n", "line 1: 'gpu1 8' should be a host"),
        ("10.0.0.1 gpu1\n", "line 1: '10.0.0.1 gpu1' should be a host"),
        ("gpu1 slots=eight\n", "line 1: slots should be 1 or more"),
        ("gpu1 slots=0\n", "line 1: slots should be 1 or more"),
        ("gpu[4-1]\n", r"line 1: \[4-1\] should count upwards"),
        ("gpu[1-99999999999]\n", "at most 4096 hosts"),
        ("a[1-999]b[1-999]\n", "at most 4096 hosts"),
        ("gpu[1-4\n", "should be a host"),
        ("-oProxyCommand=x\n", "should be a host"),
        ("gpu1:99999\n", "should have a port from 1 to 65535"),
        ("# nobody\n", "names no host"),
        ("gpu1 # Jürgen's\n".encode("latin-1"), "is not Unicode text"),
    ],
)
def test_a_doubtful_file_gets_a_message(read, content, message):
    with pytest.raises(BadSpec, match=f"^hostfile: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("gpu1", Address("gpu1")),
        ("ann@corp.example@gpu1:2222", Address("gpu1", "ann@corp.example", 2222)),
        ("fd00::1:22", Address("fd00::1:22")),
        ("ann@[fe80::1%eth0]:22", Address("fe80::1%eth0", "ann", 22)),
    ],
)
def test_an_address_has_a_user_a_host_and_a_port(text, address):
    assert parse_address(text) == address


def test_rendered_text_means_the_same_as_lists_and_numbers():
    rendered = targets.ssh(hosts="gpu[1,2], gpu3", gpus="[1, 0]", master_port="29500", lost_after="30")
    typed = targets.ssh(hosts=["gpu1", "gpu2", "gpu3"], gpus=[0, 1], master_port=29500, lost_after=30)
    assert SSHArguments.from_arguments(rendered) == SSHArguments.from_arguments(typed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hosts": []}, "hosts: should name at least one host"),
        ({"hosts": "a,b,a"}, "hosts: should name each host once"),
        ({"hosts": "a:8,b:8"}, "hosts: a:8 could give a port or, as in MPICH, a number of slots"),
        ({"hosts": [None]}, "hosts: should be a list of names"),
        ({"hosts": "a", "hostfile": "/b"}, "hosts or hostfile, not both"),
        ({"hostfile": "/no/such/file"}, "hostfile: /no/such/file cannot be read"),
        ({"gpus": 8}, "gpus: should list device numbers"),
        ({"gpus": "8"}, "gpus: should list device numbers"),
        ({"container": "lxc"}, "container: should be 'docker', 'podman' or 'apptainer'"),
        ({"container_args": ["--rm"]}, "container_args: set container too"),
        ({"state_dir": "/data/12:00"}, "state_dir: should have no colon"),
        ({"state_dir": "state"}, "state_dir: should be an absolute path"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(BadSpec, match=message):
        SSHArguments.from_arguments(targets.ssh(**arguments)).resolve()


@st.composite
def hostfiles(draw):
    """A file as someone might write it, and the hosts that each of its lines means."""
    blank, lines, meanings = st.text(" \t\u00a0", max_size=2), [], []
    comment = st.just("") | st.text("gpu1 ,:[#=é☃\f\x85\u2028", max_size=8).map("#".__add__)
    for stem in draw(st.lists(st.text("abcxyz", min_size=1, max_size=4), min_size=1, max_size=5, unique=True)):
        user, port = draw(st.sampled_from(["", "ann@"])), draw(st.sampled_from(["", ":22", ":2222", ".lab"]))
        first, count, width = draw(st.integers(0, 120)), draw(st.integers(1, 4)), draw(st.integers(1, 3))
        numbers = [f"{number:0{width}}" for number in range(first, first + count)]
        forms = [f"[{numbers[0]}-{numbers[-1]}]", f"[{','.join(numbers)}]", *(numbers if count == 1 else ())]
        slots = draw(st.sampled_from(["", " slots=8", "\tslots = 4 max_slots=16"]))
        entry = f"{user}{stem}{draw(st.sampled_from(forms))}{port}{slots}"
        lines += [draw(blank) + draw(comment), draw(blank) + entry + draw(blank) + draw(comment)]
        meanings += [[], [f"{user}{stem}{number}{port}" for number in numbers]]
    ending = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    return draw(st.sampled_from(["", "\ufeff"])) + ending.join(lines) + ending, meanings


@seeded
@given(hostfiles())
def test_a_file_gives_its_hosts_in_order_however_it_is_written(read, file):
    text, meanings = file
    assert read(text) == [host for hosts in meanings for host in hosts]


@seeded
@given(hostfiles(), st.data())
def test_a_duplicate_is_named_with_both_of_its_lines(read, file, data):
    text, meanings = file
    line, host = data.draw(st.sampled_from([(n, host) for n, hosts in enumerate(meanings, start=1) for host in hosts]))
    with pytest.raises(BadSpec, match=re.escape(f"line {len(meanings) + 1}: {host.upper()} is on line {line} already")):
        read(text + host.upper())


PIECES = ["gpu", "1", "02", "2222", "fd00", " slots=", "\ufeff", "é", "٣", *"[]-,:@#%. \t\r\n"]


@settings(seeded, max_examples=300)
@given(st.binary(max_size=20) | st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_file_gives_a_message_or_hosts_that_survive_being_stored(read, content):
    try:
        hosts = read(content)
    except BadSpec as error:
        assert re.search(r", line \d+: |is not Unicode text|names no host", str(error))
    else:
        assert expand_hosts(hosts) == expand_hosts(",".join(hosts)) == hosts


def test_a_stored_target_is_usable_though_it_breaks_a_rule_for_input():
    stored = {"type": "local", "python": "python3", "state_dir": "/data/12:00"}
    with pytest.raises(BadSpec, match="no colon"):
        local_backend(stored)
    assert local_backend(stored, is_stored=True).target == stored
