"""Airflow's database: a private PostgreSQL where one is installed, else SQLite."""

import os
import secrets
import shutil
import signal
from pathlib import Path

from tests.support import workspace
from tests.support.commands import run_command
from tests.support.daemons import Daemon


def postgres_programs():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


def kind():
    """SQLite has no row locks, so only PostgreSQL orders concurrent changes as a deployment does."""
    chosen = os.environ.get("ZERNEL_TEST_DATABASE") or ("postgres" if postgres_programs() else "sqlite")
    assert chosen in ("postgres", "sqlite"), f"ZERNEL_TEST_DATABASE is {chosen!r}: use postgres or sqlite"
    return chosen


def start(prefix=""):
    """Start an empty database and return its URL."""
    if kind() == "sqlite":
        return f"sqlite:///{workspace.folder(prefix + 'sqlite')}/airflow.db?timeout=60"
    return _start_postgres(f"{prefix}postgres")


def stop(server):
    server.stop(signal.SIGQUIT)  # Killed, it would leave its shared memory behind.


def _start_postgres(name):
    programs = postgres_programs()
    assert programs, "PostgreSQL's initdb is not installed"
    home, port, password = workspace.folder(name), workspace.free_port(), secrets.token_hex(16)
    (home / "password").write_text(password)
    options = {"cwd": home}
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        options["user"] = "nobody"
        shutil.chown(home, "nobody")
        shutil.chown(home / "password", "nobody")
    initdb = "-D data -U airflow -A password --pwfile password -E UTF8 --no-locale --no-sync"
    run_command(programs / "initdb", *initdb.split(), **options)
    settings = [f"--port={port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--fsync=off"]
    server = Daemon(name)
    server.start(programs / "postgres", "-D", "data", *settings, **options)
    server.wait_for(lambda: "ready to accept connections" in server.log(), "PostgreSQL")
    return f"postgresql+psycopg2://airflow:{password}@127.0.0.1:{port}/postgres"
