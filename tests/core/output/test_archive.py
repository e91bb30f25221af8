import asyncio

import pytest
from upath import UPath

from airflow_zernel.core.log import NoLog
from airflow_zernel.core.output import archive as archive_module
from airflow_zernel.core.output.archive import Archive
from airflow_zernel.core.record import Mark
from tests.core.output.test_relay import batch
from tests.support.logs import ListLog
from tests.support.records import TASK, draft


@pytest.fixture
def record(tmp_path):
    return draft(log_dir=f"file://{tmp_path}")


async def feed(archive, *batches):
    for each in batches:
        await archive.add(each)
    return archive


def test_a_second_watcher_completes_the_log_of_one_that_died(record, tmp_path, monkeypatch):
    async def run():
        monkeypatch.setattr(archive_module, "PART_BYTES", 40)
        first = await feed(Archive(record, UPath, NoLog()), batch(0, 4), batch(4, 2))
        cursor = {"s0": Mark(lines=6, position="at 6")}
        assert first.hold_back(cursor) == {"s0": Mark(lines=6, position="at 0")}, "its upload is under way"
        while first.hold_back(cursor)["s0"].position == "at 0":
            await asyncio.sleep(0.01)
        assert first.hold_back(cursor) == {"s0": Mark(lines=6, position="at 4")}
        second = await feed(Archive(record, UPath, NoLog()), batch(2, 4), batch(9, 1), batch(12, 0))
        assert await second.close()
        await second.discard_parts()

    asyncio.run(run())
    [whole] = (tmp_path / TASK.slot).iterdir()
    assert whole.read_text().splitlines() == [
        *(f"[rank 0] {n}" for n in range(6)),
        *("[node 0] ... 3 lines did not reach Airflow.", "[rank 0] 9", "[node 0] ... 2 lines did not reach Airflow."),
    ]


def test_a_store_that_fails_is_reported_once(record, tmp_path):
    (tmp_path / TASK.slot).write_text("a file, where the folder should be")
    said = ListLog()

    async def run():
        return await (await feed(Archive(record, UPath, said), batch(0, 1))).close()

    assert asyncio.run(run()) is False
    assert ["cannot write" in text for text in said] == [True, False]
    assert "is not cleaned up" in said[1]


def test_what_a_store_refused_for_a_while_goes_up_later(record, tmp_path, monkeypatch):
    monkeypatch.setattr(archive_module, "PART_BYTES", 1)
    (obstacle := tmp_path / TASK.slot).touch()

    async def run():
        archive = await feed(Archive(record, UPath, NoLog()), batch(0, 1))
        obstacle.unlink()
        return await (await feed(archive, batch(1, 1))).close()

    assert asyncio.run(run())
    assert (obstacle / "1-node-0.log").read_text() == "[rank 0] 0\n[rank 0] 1\n"


def test_a_watcher_that_comes_late_does_not_replace_the_whole_log_with_its_end(record, tmp_path):
    async def run():
        for lines in (batch(0, 100), batch(97, 3)):
            archive = await feed(Archive(record, UPath, NoLog()), lines)
            assert await archive.close()
            await archive.discard_parts()

    asyncio.run(run())
    [whole] = (tmp_path / TASK.slot).iterdir()
    assert whole.read_text().splitlines() == [f"[rank 0] {n}" for n in range(100)]
