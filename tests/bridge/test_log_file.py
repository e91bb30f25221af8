"""A trigger finds its own log file, and the other parts can tell whether the log page reads theirs."""

import asyncio
import json
import os
from types import SimpleNamespace

import pytest

from airflow_zernel.bridge import logfile, logpage

TASK = SimpleNamespace(dag_id="d", run_id="manual[1]", task_id="t", map_index=-1, try_number=1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__LOGGING__BASE_LOG_FOLDER", str(tmp_path))
    logfile._template.cache_clear()
    yield tmp_path
    logfile._template.cache_clear()


def trigger_that_writes(file):
    """A stand-in for a triggerer, which appends each entry to a file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("the output\n")
    log = SimpleNamespace(info=lambda text: file.write_text(f"{file.read_text()}{text}\n"))
    return logfile.TriggerLogFile(SimpleNamespace(log=log, trigger_id=7, task_instance=TASK))


@pytest.mark.parametrize(
    ("template", "name"),
    [
        (None, "dag_id=d/run_id=manual[1]/task_id=t/attempt=1.log"),
        ("{{ ti.dag_id }}/{{ ti.task_id }}/{{ ts }}/{{ try_number }}.log", "d/t/2030-01-02T00:00:00+00:00/1.log"),
        ("{{ ti.dag_id }}/{{ logical_date.strftime('%Y') }}-{{ try_number }}.log", "d/2030-1.log"),
    ],
)
def test_the_file_is_set_aside_under_any_template(folder, monkeypatch, template, name):
    if template:
        monkeypatch.setenv("AIRFLOW__LOGGING__LOG_FILENAME_TEMPLATE", template)
    own, other = folder / f"{name}.trigger.1.log", folder / f"{name}.trigger.2.log"
    file = trigger_that_writes(own)
    other.write_text("another triggerer's\n")

    asyncio.run(file.set_aside())

    assert sorted(own.parent.iterdir()) == [folder / f"{name}.trigger.1.7.log", other]


def test_only_the_given_entries_are_left_for_the_upload(folder):
    own = folder / "dag_id=d/run_id=manual[1]/task_id=t/attempt=1.log.trigger.1.log"
    file, entries = trigger_that_writes(own), logfile.Entries()
    entries.warning("the end \ud800 é")

    asyncio.run(file.replace(entries))

    assert [json.loads(line)["event"] for line in own.read_text().splitlines()] == ["the end \ud800 é"]
    assert own.with_name(f"whole-7-{own.name}").read_text().startswith("the output\n")


def test_local_files_count_as_shown_only_while_the_api_server_marks_their_folder(folder, monkeypatch):
    async def serve():
        async with logpage.marking_log_folder(None):
            while not (folder / logpage.MARK).exists():
                await asyncio.sleep(0.01)

    assert not logpage.shows_local_files()
    asyncio.run(asyncio.wait_for(serve(), 60))
    assert logpage.shows_local_files()
    with monkeypatch.context() as remote:
        remote.setenv("AIRFLOW__LOGGING__REMOTE_LOGGING", "True")
        assert not logpage.shows_local_files()
    os.utime(folder / logpage.MARK, (0, 0))
    assert not logpage.shows_local_files()
