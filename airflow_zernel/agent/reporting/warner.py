"""Warnings for the job's output, each given only once."""

from __future__ import annotations

import contextlib
import traceback
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


class Warner:
    """Gives one warning for each topic. Topics must come from a fixed set, since they are remembered."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._topics: set[str] = set()

    def once(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self._say(f"WARNING: {text}")

    @contextlib.contextmanager
    def on_error(self, activity: str) -> Iterator[None]:
        """Turn an error into a warning, in work that the job can do without."""
        try:
            yield
        except Exception:
            self.once(activity, f"the agent failed while {activity}. The job continues.\n{traceback.format_exc()}")
