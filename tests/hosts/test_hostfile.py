import pytest

from airflow_zernel import targets
from airflow_zernel.backends.hosts.hostfile import Address, parse_address, read_hostfile
from airflow_zernel.backends.hosts.target import SSHTarget
from airflow_zernel.core.errors import BadSpec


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
        "\ufeffgpu01\ngpu02\n",
        "  gpu01 \u00a0\n\tgpu02\u00a0slots=8 \n",
        "gpu[01-02] slots=8\n",
        "gpu[01,02]\n",
        "gpu01, gpu02,\n",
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
        ("gpu1\n".encode("utf-16"), "is not UTF-8"),
        ("gpu1\n".encode("utf-16-le"), "is not UTF-8"),
        ("gpu1 # Jürgen's\n".encode("latin-1"), "is not UTF-8"),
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
    assert SSHTarget.from_arguments(rendered) == SSHTarget.from_arguments(typed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hosts": []}, "hosts: should name at least one host"),
        ({"hosts": "a,b,a"}, "hosts: should name each host once"),
        ({"hosts": [None]}, "hosts: should be a list of names"),
        ({"hosts": "a", "hostfile": "/b"}, "hosts or hostfile, not both"),
        ({"hostfile": "/no/such/file"}, "hostfile: /no/such/file cannot be read"),
        ({"gpus": 8}, "gpus: should list device numbers"),
        ({"gpus": "8"}, "gpus: should list device numbers"),
        ({"container": "lxc"}, "container: should be 'docker', 'podman' or 'apptainer'"),
        ({"container_args": ["--rm"]}, "container_args: set container too"),
        ({"state_dir": "state"}, "state_dir: should be an absolute path"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(BadSpec, match=message):
        SSHTarget.from_arguments(targets.ssh(**arguments)).with_hostfile_read()
