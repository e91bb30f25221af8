"""A transcript has every line once, or counts it, and its size is bounded wherever it is kept."""

import asyncio
import contextlib
import itertools
import random
import re

import pytest

from airflow_zernel.core.output import transcribing
from airflow_zernel.core.output.transcribing import END_BYTES, MAX_PACKED_IN_RECORD, XCOM_BYTES, Transcriber
from airflow_zernel.core.transcript import Transcript
from tests.support.logs import ListLog
from tests.support.xcoms import XComs


def line(number):
    """Of 100 bytes, and hard to compress."""
    return f"{number:09} {random.Random(number).randbytes(45).hex()}"


async def write(transcriber, numbers):
    for first in range(0, len(numbers), 40):
        transcriber.info("\n".join(map(line, numbers[first : first + 40])))
        if first % 2000 == 0:
            await transcriber.flush(0.2)
    await transcriber.flush(0.2)


def stored(transcriber):
    """As a record gives it back."""
    transcript = Transcript.model_validate_json(transcriber.transcript.within(MAX_PACKED_IN_RECORD).model_dump_json())
    transcriber.note_stored(transcript)
    return transcript


async def page(transcript, xcoms, log_dir=None):
    log = ListLog()
    await transcribing.replay(transcript, xcoms, log, log_dir)
    text = "\n".join(log)
    numbers = [int(number) for number in re.findall(r"^(\d{9}) \w{90}$", text, re.MULTILINE)]
    return text, numbers, sum(map(int, re.findall(r"(\d+) lines of the live log are left out", text)))


def run(test):
    return lambda: asyncio.run(test(XComs()))


@run
async def test_a_short_log_needs_no_xcom_and_keeps_its_text(xcoms):
    own, transcriber = (log := ListLog()), Transcriber(log, xcoms, "here")
    transcriber.info("100% {done} \N{GRINNING FACE}\n\0\ttwo")
    transcriber.warning("half a character: \ud83d")
    await transcriber.flush(1)

    text, *_ = await page(stored(transcriber), xcoms)
    assert own[0] in text
    assert "half a character: ?" in text
    assert xcoms.values == {}


@run
async def test_six_megabytes_are_whole_across_triggerers_and_leave_no_xcom(xcoms):
    transcript, count = None, 2 * END_BYTES // 101
    for numbers in (range(7), range(7, 500), range(500, 30_000), range(30_000, count)):
        transcriber = Transcriber(ListLog(), xcoms, "here")
        transcriber.take_up(transcript)
        await write(transcriber, numbers)
        transcript = stored(transcriber)
        await transcriber.delete_unused()

    assert (await page(transcript, xcoms))[1:] == (list(range(count)), 0)
    assert len(xcoms.values) <= 10
    await transcribing.discard(transcript, xcoms)
    assert xcoms.values == {}


class XComsOfADyingTrigger:
    """They carry out so many requests, and the last one's answer does not arrive."""

    def __init__(self, xcoms, requests):
        self._xcoms, self.requests_left = xcoms, requests

    def __getattr__(self, name):
        async def request(*arguments):
            answer = await getattr(self._xcoms, name)(*arguments)
            self.requests_left -= 1
            if not self.requests_left:
                raise Died
            return answer

        return request


class Died(BaseException):
    pass


@run
async def test_a_trigger_that_dies_at_any_request_leaves_no_xcom_and_loses_no_line(xcoms):
    for requests in itertools.count(1):
        dying = XComsOfADyingTrigger(xcoms, requests)
        first, transcript, cursor = Transcriber(ListLog(), dying, "here"), None, 0
        with contextlib.suppress(Died):
            for end in (700, 1400, 2100):
                await write(first, range(cursor, end))
                transcript, cursor = stored(first), end
        second = Transcriber(ListLog(), xcoms, "there")
        second.take_up(transcript)
        await write(second, range(cursor, 3000))
        transcript = stored(second)

        assert (await page(transcript, xcoms))[1:] == (list(range(3000)), 0)
        await transcribing.discard(transcript, xcoms)
        assert xcoms.values == {}, f"after request {requests}"
        if dying.requests_left:
            break
    assert requests > 5


@run
async def test_the_list_of_xcoms_does_not_grow_with_the_log(xcoms):
    transcriber = Transcriber(ListLog(), xcoms, "here")
    for first in range(0, 7000, 700):
        await write(transcriber, range(first, first + 700))
        stored(transcriber)

    assert len(await xcoms.get(transcribing.LIST_KEY)) <= 3


@run
@pytest.mark.long
async def test_of_a_long_log_the_ends_are_kept_and_the_rest_is_counted_and_found(xcoms):
    transcriber = Transcriber(ListLog(), xcoms, "triggerer-0:/logs/try")
    await write(transcriber, range(200_000))
    transcript = stored(transcriber)
    await transcriber.delete_unused()

    text, numbers, left_out = await page(transcript, xcoms)
    gap = next(index for index, number in enumerate(numbers) if number != index)
    assert numbers[gap:] == list(range(gap + left_out, 200_000))
    assert all(END_BYTES <= 101 * lines <= END_BYTES + XCOM_BYTES for lines in (gap, len(numbers) - gap))
    assert len(xcoms.values) <= 12
    assert "triggerer-0:/logs/try" in text
    assert "The whole log is in /mnt/logs" in (await page(transcript, xcoms, "/mnt/logs"))[0]


@run
async def test_nothing_is_lost_while_xcoms_cannot_be_written(xcoms):
    xcoms.is_down, transcriber = True, Transcriber(log := ListLog(), xcoms, "here")
    await write(transcriber, range(5000))
    _, numbers, left_out = await page(transcriber.transcript.within(MAX_PACKED_IN_RECORD), xcoms)
    assert 0 < len(numbers) < 5000
    assert numbers == list(range(left_out, 5000))

    xcoms.is_down = False
    await transcriber.flush(10)
    assert (await page(stored(transcriber), xcoms))[1:] == (list(range(5000)), 0)
    assert sum("cannot be kept" in entry for entry in log) == 1


@run
async def test_what_airflow_has_wiped_is_counted(xcoms):
    transcriber = Transcriber(ListLog(), xcoms, "here")
    await write(transcriber, range(2000))
    xcoms.values.clear()
    await write(transcriber, range(2000, 4000))

    _, numbers, left_out = await page(stored(transcriber), xcoms)
    assert 0 < left_out <= 2000
    assert numbers == list(range(left_out, 4000))


@pytest.mark.parametrize("is_replayed", [False, True])
def test_a_trigger_that_wakes_late_starts_again_from_what_is_stored(is_replayed):
    async def test(xcoms):
        frozen, other = (Transcriber(ListLog(), xcoms, "here") for _ in range(2))
        await write(frozen, range(1000))
        other.take_up(stored(frozen))
        await write(frozen, range(1000, 1500))
        await write(other, range(1000, 3000))
        newest = None if is_replayed else stored(other)

        assert not frozen.continues(newest)
        frozen.take_up(newest)
        await write(frozen, range(3000, 4000))
        assert (await page(stored(frozen), xcoms))[1] == list(range(3000 if is_replayed else 0, 4000))

    run(test)()
