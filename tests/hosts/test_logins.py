"""Reaching hosts: real OpenSSH servers, keys, agents and shells."""

import asyncio
import json
import re
import socket
import subprocess
import sys

import asyncssh
import pytest
from packaging.version import Version

from airflow_zernel import targets
from airflow_zernel.core.errors import BadSpec, Refused, Unreachable
from airflow_zernel.hooks.ssh import ZernelSSHHook
from airflow_zernel.runtime.connections.pools import pool_backend
from tests.hosts.accounts import add_program
from tests.hosts.driving import HOLD, new_record
from tests.support.commands import run_command
from tests.support.waiting import wait_until

WHO = "import getpass, os; print(getpass.getuser(), *os.environ['SSH_CONNECTION'].split()[2:])"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps the developer's own ~/.ssh out of reach."""
    (tmp_path / "home/.ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def gpu1(pool, hosts):
    """Makes a driver for one host, whose connection has these extras in place of the usual key."""

    def make(login=None, target=None, **extra):
        fields = {"extra": {"known_hosts": str(hosts.known_hosts), **extra}, **(login or {})}
        return pool(fields, **{"hosts": "gpu1", **(target or {})})

    return make


def logs_in(driver):
    return driver.records("nobody") == []


def new_public_key():
    return asyncssh.generate_private_key("ssh-ed25519").export_public_key().decode().strip()


def host_key(hosts, host):
    return (hosts.key_file.parent / host / "host_key.pub").read_text().strip()


def test_a_key_with_a_passphrase_works_from_a_file_or_from_the_connection(gpu1, hosts, tmp_path):
    key = tmp_path / "key"
    key.write_bytes(hosts.key_file.read_bytes())
    key.chmod(0o600)
    run_command("ssh-keygen", "-p", "-a", "1", "-P", "", "-N", "open sesame", "-f", key)

    assert logs_in(gpu1(key_file=str(key), private_key_passphrase="open sesame"))
    assert logs_in(gpu1(private_key=key.read_text().replace("\n", "\r\n"), passphrase="open sesame"))
    with pytest.raises(Refused, match=r"private_key cannot be used .*private_key_passphrase") as refusal:
        gpu1(private_key=key.read_text(), private_key_passphrase="wrong words")
    assert "wrong words" not in str(refusal.value)


def test_a_key_s_certificate_is_used(gpu1, new_sshd, hosts, tmp_path):
    for name in ("authority", "key"):
        run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name)
    run_command("ssh-keygen", "-s", tmp_path / "authority", "-I", "test", "-n", hosts.user, tmp_path / "key.pub")
    shared = hosts.new_shared_folder()
    (shared.here / "ca").write_text((tmp_path / "authority.pub").read_text())
    server = new_sshd("gpu1", f"TrustedUserCAKeys={shared.there}/ca")
    assert logs_in(gpu1({"port": server.port}, key_file=str(tmp_path / "key")))


@pytest.mark.parametrize("look_for_keys", [True, False])
def test_an_agent_s_keys_are_used(gpu1, hosts, tmp_path_factory, monkeypatch, look_for_keys):
    address = tmp_path_factory.mktemp("agent") / "socket"
    with subprocess.Popen(["ssh-agent", "-D", "-a", address], stdout=subprocess.DEVNULL) as agent:
        try:
            monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
            wait_until(lambda: not run_command("ssh-add", hosts.key_file, check=False).returncode, "the agent")
            assert logs_in(gpu1(look_for_keys=look_for_keys))
        finally:
            agent.kill()


def test_the_default_keys_and_known_hosts_are_used_unless_the_connection_says_not(gpu1, hosts, home):
    (home / ".ssh/id_ed25519").write_bytes(hosts.key_file.read_bytes())
    (home / ".ssh/known_hosts").write_text(f"stray\n{hosts.known_hosts.read_text()}")
    run_command("ssh-keygen", "-H", "-f", home / ".ssh/known_hosts", check=False)
    assert logs_in(gpu1(known_hosts=None))
    with pytest.raises(Refused, match="authentication failed"):
        logs_in(gpu1(look_for_keys="false"))


def test_a_password_and_a_user_and_port_in_the_host_s_name(gpu1, new_account, new_sshd, hosts):
    account, server = new_account(password="pä$$ word"), new_sshd("gpu1", "PubkeyAuthentication=no")
    target = {"hosts": f"{account.name}@gpu1:{server.port}"}
    seen = gpu1({"password": "pä$$ word", "port": 22}, target).run(new_record(WHO))
    assert seen.lines == [f"{account.name} {hosts.address('gpu1')} {server.port}"]


def test_a_rejected_key_is_an_authentication_error_and_not_an_outage(gpu1):
    stranger = asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode()
    with pytest.raises(Refused, match=r"gpu1: authentication failed for trainer.*connection ssh_"):
        gpu1(private_key=stranger).read("slot")


def test_aliases_and_jumps_in_the_ssh_config_are_followed(gpu1, hosts, home):
    (home / ".ssh/config").write_text(f"""
        Host big
          HostName gpu2
          User {hosts.other_user}
          ProxyJump {hosts.user}@gpu1
          RequestTTY force
        Host *
          IdentityFile {hosts.key_file}
          UserKnownHostsFile {hosts.known_hosts}
    """)
    script = "import getpass, os; print(getpass.getuser(), os.environ['SSH_CLIENT'].split()[0])"
    driver = gpu1({"login": None}, {"hosts": "big"}, known_hosts=None)
    assert driver.run(new_record(script)).lines == [f"{hosts.other_user} {hosts.address('gpu1')}"]


def test_an_ssh_config_that_openssh_accepts_is_accepted(gpu1, account, hosts, home):
    run_command("ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", "locked", "-f", home / "locked")
    config = f"""
        Host far-*  # the second room
          ProxyJump ssh://gate:22,{hosts.user}@gpu1
        Host far-2
          HostName gpu2  # new fans
        Host far-3
          HostName=gpu3
        Host gate
          HostName gpu1
          User {account.name}
        Host *
          IdentityFile ~/.ssh/of_another_laptop
          IdentityFile {home}/locked
          IdentityFile {home}/locked.pub
          IdentityFile {hosts.key_file} # this one
          CertificateFile ~/.ssh/expired-cert.pub
          UserKnownHostsFile ~/.ssh/missing {hosts.known_hosts}
    """
    takes_comments = Version(asyncssh.__version__) >= Version("2.24.2")
    (home / ".ssh/config").write_text(config if takes_comments else re.sub("#.*", "", config))
    driver = gpu1(target={"hosts": "far-2,far-3"}, known_hosts=None)
    driver.check(new_record(nodes=2))
    assert not driver.said
    assert account.connections("gpu1") == 1
    driver.close()
    wait_until(lambda: not account.connections("gpu1"), "the jump host's connection to end")


def test_identities_only_picks_one_of_an_agent_s_many_keys(gpu1, hosts, home, tmp_path_factory, monkeypatch):
    address, others = tmp_path_factory.mktemp("agent") / "socket", [home / f"key{number}" for number in range(7)]
    for key in others:  # more than an sshd lets a client try
        run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    (home / ".ssh/config").write_text(f"IdentitiesOnly yes\nIdentityFile ~/gone\nIdentityFile {hosts.key_file}.pub\n")
    with subprocess.Popen(["ssh-agent", "-D", "-a", address], stdout=subprocess.DEVNULL) as agent:
        try:
            monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
            wait_until(lambda: not run_command("ssh-add", *others, hosts.key_file, check=False).returncode, "the agent")
            assert logs_in(gpu1())
        finally:
            agent.kill()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("Host gpu1\n ProxyJump gpu2\nHost *\n UserKnownHostsFile none", "jump host gpu2: its host key is unknown"),
        ("Host gpu1\n ProxyJump gpu2\nHost *\n UserKnownHostsFile {}", r"gpu2: authentication .* ~/.ssh/config"),
        ("ProxyJump gpu2", "goes round in a circle. Set it to none for gpu2"),
        ("Port twenty-two", "config line 1: Invalid Port"),
        ("HostKeyAlias trainer-1", "add this to .*: trainer-1 ssh-ed25519"),
    ],
)
def test_trouble_that_the_ssh_config_brings_is_named(gpu1, hosts, home, config, message):
    (home / ".ssh/config").write_text(config.format(hosts.known_hosts))
    with pytest.raises(Refused, match=message):
        logs_in(gpu1(key_file=str(hosts.key_file), known_hosts=None))


def test_an_ssh_config_cannot_switch_off_the_host_key_check(gpu1, hosts, home):
    (home / ".ssh/config").write_text("UserKnownHostsFile none\nStrictHostKeyChecking no\n")
    with pytest.raises(Refused, match="host key is unknown"):
        logs_in(gpu1(known_hosts=None, key_file=str(hosts.key_file)))


def test_an_ipv6_address(gpu1, hosts):
    (interface,) = json.loads(hosts.console("gpu1", f"ip -j -6 address show dev {hosts.interface}").stdout)
    address = f"[{interface['addr_info'][0]['local']}%br0]:22"
    driver = gpu1(target={"hosts": address}, key_file=str(hosts.key_file), host_key=host_key(hosts, "gpu1"))
    assert " fe80::" in driver.run(new_record(WHO)).lines[0]


def test_an_unknown_host_key_is_refused_with_the_line_that_mends_it(pool, tmp_path):
    known = tmp_path / "known_hosts"
    known.touch()
    with pytest.raises(Refused, match=f"gpu1: its host key is unknown. If SHA256:.* add this to {known}: ") as refusal:
        logs_in(pool(hosts="gpu1", known_hosts=known))
    line = str(refusal.value).rpartition(": ")[2]
    known.write_text(f"\ufeff{line}\r\n")
    assert logs_in(pool(hosts="gpu1", known_hosts=known))
    assert logs_in(pool(hosts="gpu1", known_hosts=line))


def test_a_changed_host_key_is_refused_unless_the_connection_allows_it(gpu1, hosts):
    key, wrong = {"key_file": str(hosts.key_file)}, f"gpu1 {new_public_key()}"
    with pytest.raises(Refused, match=r"host key has changed.*replace its line"):
        logs_in(gpu1(known_hosts=wrong, **key))
    with pytest.raises(Refused, match="differs from the connection's host_key"):
        logs_in(gpu1(known_hosts=None, host_key=new_public_key(), **key))
    with pytest.raises(Refused, match="host key has changed"):  # the target's known_hosts wins
        logs_in(gpu1(target={"known_hosts": wrong}, no_host_key_check=True, **key))
    for extra in ("allow_host_key_change", "no_host_key_check"):
        careless = gpu1(known_hosts=wrong, **key, **{extra: "true"})
        careless.check(new_record())
        assert [extra in text and text.startswith("WARNING") for text in careless.said] == [True]
    assert logs_in(gpu1(known_hosts=wrong, **key, ignore_hostkey_verification="true"))  # the stock hook's older name


def test_the_connection_s_algorithms_are_obeyed(gpu1, new_sshd, hosts):
    login, key = {"port": new_sshd("gpu1", "Ciphers=aes256-ctr").port}, {"key_file": str(hosts.key_file)}
    assert logs_in(gpu1(login, ciphers=["aes128-ctr", "aes256-ctr"], compress=True, conn_timeout="30", **key))
    for extra in ({"ciphers": ["aes128-ctr"]}, {"disabled_algorithms": {"ciphers": ["aes256-ctr"]}}):
        with pytest.raises(Refused, match="No matching encryption algorithm"):
            logs_in(gpu1(login, **extra, **key))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"key_file": "/no/such/key"}, "key_file: /no/such/key cannot be read here.*triggerers"),
        ({"known_hosts": "/no/such/hosts"}, "known_hosts: /no/such/hosts cannot be read here"),
        ({"key_file": "/a", "private_key": "b"}, "both key_file and private_key"),
        ({"private_key": "ssh-ed25519 AAAA"}, "private_key cannot be used"),
        ({"host_key": "nonsense"}, "host_key should be a public key"),
        ({"host_key": "a b", "no_host_key_check": True}, "contradict"),
        ({"conn_timeout": "soon"}, "conn_timeout: should be a valid number"),
        ({"ciphers": ["rot13"]}, "leave no algorithm"),
    ],
)
def test_a_bad_connection_is_refused_before_any_contact(connection, extra, message):
    conn_id = connection(host="localhost", extra=extra)
    with pytest.raises(Refused, match=f"Connection {conn_id}: .*{message}"):
        pool_backend(conn_id, targets.ssh())


def test_the_hosts_default_to_the_connection_s_and_a_hostfile_is_read_once(connection, tmp_path):
    assert pool_backend(connection(host="localhost"), {}).target["hosts"] == ["localhost"]
    conn_id = connection(password="hunter2-hunter2")
    with pytest.raises(BadSpec, match="give hosts or hostfile"):
        pool_backend(conn_id, {})
    (tmp_path / "hostfile").write_text("gpu[1-2] slots=8")
    target = pool_backend(conn_id, targets.ssh(hostfile=tmp_path / "hostfile")).target
    (tmp_path / "hostfile").unlink()
    assert pool_backend(conn_id, json.loads(json.dumps(target))).target == target
    assert target["hosts"] == ["gpu1", "gpu2"]
    assert "hunter2" not in str(target)


def test_the_hook_needs_neither_the_ssh_provider_nor_paramiko_and_masks_its_secrets(connection):
    conn_id = connection(host="localhost", extra={"passphrase": "open-sesame"})
    script = f"""if True:
        import sys
        from airflow.sdk._shared.secrets_masker import redact
        from airflow_zernel.runtime.connections.pools import pool_backend
        pool_backend({conn_id!r}, {{}})
        print(redact("it is open-sesame"), sys.modules.keys() & {{"paramiko", "airflow.providers.ssh.hooks.ssh"}})
    """
    printed = run_command(sys.executable, "-c", script)
    assert printed.stdout.splitlines()[-1] == "it is *** set()"
    assert "asyncssh" not in printed.stdout + printed.stderr


def test_testing_a_connection(connection, hosts):
    assert ZernelSSHHook(connection(**hosts.connection())).test_connection()[0]
    passed, message = ZernelSSHHook(connection(**{**hosts.connection(), "port": 1})).test_connection()
    assert (passed, message) == (False, "gpu1: nothing listens on port 1")


@pytest.mark.parametrize(("code", "error"), [(socket.EAI_NONAME, Refused), (socket.EAI_AGAIN, Unreachable)])
def test_a_name_that_does_not_exist_is_refused_and_a_resolver_s_outage_is_not(
    drive, connection, monkeypatch, code, error
):
    def fail(*arguments, **options):
        raise socket.gaierror(code, "no")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    driver = drive(pool_backend(connection(host="typo.invalid"), {}))
    with pytest.raises(error, match=r"the name typo\.invalid does not resolve"):
        driver.read("slot")


@pytest.mark.parametrize(
    ("shell", "file", "noise"),
    [
        ("/bin/bash", ".bashrc", "echo hi; head -c 3000000 /dev/zero >&2; printf '\\377{\"id\": 0}'; cd /usr"),
        ("/usr/bin/tcsh", ".cshrc", "echo -n 'Welcome!'; nonsense"),
        ("/usr/bin/fish", ".config/fish/config.fish", "echo -n 'Welcome!'; echo careful >&2"),
    ],
)
def test_any_login_shell_will_do_however_noisy(pool, new_account, shell, file, noise):
    account = new_account(shell=shell)
    account.append("gpu1", file, noise)
    driver = pool(account.login, hosts="gpu1", state_dir="~/it's! a $tate\\")
    assert driver.run(new_record("import sys; print(sys.argv[1])", args=["'!$x\\"])).lines == ["'!$x\\"]


def test_a_login_without_a_shell_is_refused_in_its_own_words(pool, new_account):
    with pytest.raises(Refused, match=r"gpu1: its shell ended .*This account is currently not available"):
        logs_in(pool(new_account(shell="/usr/sbin/nologin").login, hosts="gpu1"))


def test_a_host_without_a_python_of_its_own_uses_the_target_s(pool, account, hosts):
    for name in ("python3", "python"):
        add_program(account.programs.here, name, "exit 1")  # as Python 3.6 answers the question
    with pytest.raises(Refused, match=r"gpu1: python: there is no Python 3.8 or later \(tried python3, /no/python"):
        logs_in(pool(account.login, hosts="gpu1", python="/no/python", state_dir="~/first"))
    account.run("gpu1", f"ln -s {hosts.python} my-python")
    assert logs_in(pool(account.login, hosts="gpu1", python="~/my-python"))


def test_all_jobs_of_a_process_share_one_connection_to_a_host(pool, account):
    drivers = [pool(account.login, hosts="gpu1") for _ in range(12)]
    records = [driver.submit(new_record(HOLD)) for driver in drivers]
    for driver, record in zip(drivers, records, strict=True):
        driver.until_holding(record)
    assert account.connections("gpu1") == 1
    for driver, record in zip(drivers, records, strict=True):
        driver.remove(record)
        driver.close()
        driver.started.clear()
    wait_until(lambda: not account.commands("gpu1"), lambda: f"these to end: {account.commands('gpu1')}")


def test_workers_that_an_sshd_turns_away_in_a_rush_try_again(pool, new_sshd, state_dir):
    login = {"port": new_sshd("gpu1", "MaxStartups=2").port}
    workers = [pool(login, hosts="gpu1", state_dir=f"{state_dir}/{number}") for number in range(8)]

    async def rush():
        return await asyncio.gather(*(worker.backend.read("slot", 1) for worker in workers))

    assert workers[0].call(rush()) == [None] * 8


@pytest.mark.exclusive
def test_hosts_that_only_a_jump_host_reaches(pool, account, hosts, connection):
    for host in ("gpu2", "gpu3"):
        hosts.cut_from_airflow(host)
    extra = {"key_file": str(hosts.key_file), "no_host_key_check": "false"}
    jump = connection(host="gpu1", login=account.name, extra=extra)
    driver = pool(hosts="gpu2,gpu3", jump_conn_id=jump, known_hosts=hosts.known_hosts)
    record = driver.submit(new_record(HOLD, nodes=2))
    driver.until_holding(record)
    assert account.connections("gpu1") == 1

    account.close()  # the jump host drops its connection
    driver.until(record, lambda seen: seen.presences == ["up", "up"])
    driver.stop(record)
    assert driver.until_ended(record).states == ["stopped", "stopped"]


def test_trouble_with_a_jump_host_names_it(pool, new_sshd, hosts, connection):
    keyless = connection(host="gpu1", login=hosts.user)
    with pytest.raises(Refused, match="gpu2: jump host gpu1: authentication failed"):
        logs_in(pool(hosts="gpu2", jump_conn_id=keyless, known_hosts=hosts.known_hosts))
    strict = connection(**hosts.connection(), port=new_sshd("gpu1", "AllowTcpForwarding=no").port)
    with pytest.raises(Refused, match="gpu2: the jump host does not forward to it"):
        logs_in(pool(hosts="gpu2", jump_conn_id=strict))


def test_a_host_that_has_worked_and_then_refuses_is_waited_for(pool, account, hosts):
    driver = pool(account.login, hosts="gpu1")
    assert logs_in(driver)
    hosts.console("gpu1", f"mv {account.home}/.ssh {account.home}/away")
    account.close()
    with pytest.raises(Unreachable, match="authentication failed"):
        logs_in(driver)
    hosts.console("gpu1", f"mv {account.home}/away {account.home}/.ssh")
    driver.until(new_record(), lambda seen: seen.snapshots[-1].has_room)


@pytest.mark.parametrize("jump", [False, True])
def test_a_job_can_still_write_when_its_event_loop_shuts_down(connection, hosts, state_dir, jump):
    conn_id, written = connection(**hosts.connection()), []
    target = targets.ssh(conn_id, hosts="gpu2", state_dir=state_dir, jump_conn_id=conn_id if jump else None)
    backend = pool_backend(conn_id, target)

    async def trigger(record):
        try:
            await asyncio.Event().wait()
        finally:
            written.append(await asyncio.wait_for(backend.write(record.but(ran=1)), 120))
            await backend.close()

    async def triggerer():
        task = asyncio.create_task(trigger(await backend.write(new_record())))
        await asyncio.sleep(0)
        return task

    asyncio.run(triggerer())  # which ends by cancelling every task
    assert [record.ran for record in written] == [1]
