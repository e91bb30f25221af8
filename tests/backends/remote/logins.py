"""What the tests of logging in share."""

import asyncssh

WHO = "import getpass, os; print(getpass.getuser(), *os.environ['SSH_CONNECTION'].split()[2:])"


def logs_in(driver):
    return driver.records("nobody") == []


def new_public_key():
    return asyncssh.generate_private_key("ssh-ed25519").export_public_key().decode().strip()


def host_key(hosts, host):
    return (hosts.key_file.parent / host / "host_key.pub").read_text().strip()
