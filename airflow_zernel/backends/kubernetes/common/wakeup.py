"""Wakes a watch when something has changed, or when it has asked to look again."""

from __future__ import annotations

import asyncio


class Wakeup:
    """The signal that a watch sleeps on. It has one timer, so each look must ask again for the looks that it needs."""

    def __init__(self) -> None:
        self.is_stale = True  # The last snapshot may be out of date.
        self._event = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        """Wake the watch for new lines, which need no new snapshot."""
        self._event.set()

    def changed(self) -> None:
        """Have the watch make a new snapshot now."""
        self.is_stale = True
        self._event.set()

    def look_again(self, seconds: float) -> None:
        """Have the watch make a new snapshot after this long, or earlier."""
        loop = asyncio.get_running_loop()
        due = loop.time() + seconds + 0.01
        if not self._timer or due < self._timer.when():
            self.cancel_timer()
            self._timer = loop.call_at(due, self._on_timer)

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    async def wait(self) -> None:
        await self._event.wait()
        self._event.clear()

    def _on_timer(self) -> None:
        self._timer = None
        self.changed()
