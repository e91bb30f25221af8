"""One job's unreadable files do not keep the command from the others."""

import json
import os
import re

import pytest

from tests.support.scripts import TICKER
from tests.support.waiting import wait_until


@pytest.fixture
def command(airflow, site):
    def run(*words, **options):
        deployment = {name: os.environ[name] for name in ["AIRFLOW__ZERNEL__DEPLOYMENT_ID"]}
        where = ("--local", "--state-dir", site.state_dir)
        return airflow.cli("airflow-zernel", *words, *where, env=deployment, **options)

    yield run
    site.open_gate()
    site.wait_until_quiet()


def test_list_logs_cancel_and_gc_work_beside_records_that_they_cannot_read(runner, site, command):
    arguments = {"args": [site.gate], "launcher": "direct", "stop_grace": 1, "wait_for_completion": False}
    good, newer, cut = (runner.run(TICKER, **arguments, **site.arguments()).value["job"] for _ in range(3))
    wait_until(lambda: len(site.live()) == 3, "the jobs to start")
    file = site.state_dir / f"records/{newer}.json"
    file.write_text(file.read_text().replace('version\\":1', 'version\\":2'))
    os.truncate(site.state_dir / f"records/{cut}.json", 100)

    listed = command("list", "--json")
    assert [(row["job"], row["state"]) for row in json.loads(listed.stdout)] == [(good, "running")]
    assert re.search(f"{newer} cannot be read: a newer", listed.stderr)
    assert f"airflow-zernel cancel {cut}" in listed.stderr
    assert "] tick" in command("logs", good).stdout

    assert "has ended" in command("cancel", cut).stdout
    assert "cancelled" in command("cancel", good).stdout
    assert "Upgrade" in command("cancel", newer, check=False).stderr
    assert json.loads(command("gc", "--yes", "--json").stdout) == []
    assert len(site.live()) == 1
