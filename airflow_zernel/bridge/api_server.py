"""Tells a trigger whether Airflow's API server is up. While it is down, a task that resumes fails before our code runs.

A triggerer itself needs no API server, and may have no route to it. So an address that has never answered is waited
for only if it is configured, and only while this process is new: all of Airflow may be starting.
"""

from __future__ import annotations

import asyncio
import http.client
import math
import ssl
import time
import urllib.error
import urllib.request

from airflow_zernel.bridge.versions import conf
from airflow_zernel.core.log import Log
from airflow_zernel.core.pace import Gate

LONGEST_WAIT = 24 * 3600.0
START_SECONDS = 300.0
REQUEST_TIMEOUT = 5.0
POLL_SECONDS, FIRST_ANSWER_POLL_SECONDS = 2.0, 60.0


class ApiServer:
    """One process's view of the API server. Its triggers share their requests."""

    def __init__(self) -> None:
        self._began, self._asked_at = time.monotonic(), -math.inf
        self._is_up = self._has_answered = False
        self._asking = Gate(1)

    async def make_contact(self) -> None:
        """Return once it has answered, so that a later silence is known to be an outage."""
        while not (self._has_answered or await self._ask(FIRST_ANSWER_POLL_SECONDS)):
            await asyncio.sleep(FIRST_ANSWER_POLL_SECONDS)

    async def wait_until_up(self, log: Log) -> None:
        give_up_at, has_logged = time.monotonic() + LONGEST_WAIT, False
        while self._should_answer() and time.monotonic() < give_up_at and not await self._ask(POLL_SECONDS / 2):
            if not has_logged:
                log.info("Waiting: Airflow's API server does not answer, and the task cannot resume without it.")
            has_logged = True
            await asyncio.sleep(POLL_SECONDS)

    def _should_answer(self) -> bool:
        return self._has_answered or (bool(_configured_url()) and time.monotonic() < self._began + START_SECONDS)

    async def _ask(self, max_age: float) -> bool:
        async with self._asking.passage():
            if time.monotonic() - self._asked_at > max_age:
                self._is_up = await asyncio.to_thread(_answers, _configured_url() or _default_url())
                self._asked_at, self._has_answered = time.monotonic(), self._has_answered or self._is_up
            return self._is_up


def _configured_url() -> str:
    base = conf.get("api", "base_url", fallback="")
    from_base = f"{base.rstrip('/')}/execution/" if "://" in base else ""
    return str(conf.get("core", "execution_api_server_url", fallback="") or from_base)


def _default_url() -> str:
    return f"http://localhost:8080{conf.get('api', 'base_url', fallback='').rstrip('/')}/execution/"


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url.rstrip('/')}/health", timeout=REQUEST_TIMEOUT).close()
    except urllib.error.HTTPError as error:
        return error.code < 500  # A load balancer with nothing behind it answers too.
    except (OSError, ValueError, http.client.HTTPException) as error:
        # A server whose certificate only the workers trust is up all the same.
        return isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
    return True
