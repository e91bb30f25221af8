"""The Compose stack's parts, run without Docker: its own scripts, commands and settings, in temporary folders."""

import secrets
from contextlib import contextmanager

import yaml

from tests.support.commands import run_command
from tests.support.waiting import wait_until
from tests.support.workspace import CHECKOUT

DOCKER = CHECKOUT / "docker"
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
# As in a container, no other stack on the same host sees what start-host puts in /etc/ssh.
WITH_OWN_SSH_FOLDER = """unshare --mount sh -c 'mount -t tmpfs -o mode=755 ssh /etc/ssh && exec "$@"' -"""


def make_keys(folder):
    program, _, *hosts = SERVICES["keys"]["command"]
    run_command(DOCKER / program, folder, *hosts)
    return folder


def contents(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


@contextmanager
def running_hosts(hosts):
    """Runs start-host on two of the test bed's hosts, beside their own sshd. Gives the keys' folder and the port."""
    shared, port, pids = hosts.new_shared_folder(), 20000 + secrets.randbelow(10000), {}
    keys = make_keys(shared.here / "keys")
    # The checkout may be in a folder that the hosts mount their own over.
    (shared.here / "start-host").write_bytes((DOCKER / "start-host").read_bytes())
    path = f"{hosts.python.removesuffix('/python')}:/usr/bin:/bin"  # The image's python3 has PyTorch.
    script = f"bash {shared.there}/start-host -p {port} -o SetEnv=PATH={path}"
    start = f"KEYS={shared.there}/keys/hosts {WITH_OWN_SSH_FOLDER} {script}"
    try:
        for name in ("gpu1", "gpu2"):
            log = shared.here / f"{name}.log"
            log.touch()
            pids[name] = hosts.console(name, f"{start} >{shared.there}/{log.name} 2>&1 & echo $!").stdout
            wait_until(lambda log=log: "Server listening" in log.read_text(), log.read_text)
        yield keys, port
    finally:
        for name, pid in pids.items():
            hosts.console(name, f"kill {pid}", check=False)
