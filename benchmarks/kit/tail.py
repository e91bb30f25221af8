"""When lines reach a task's log."""

import re
import threading
import time
from collections import Counter
from datetime import datetime

from tests.support.waiting import wait_until

PRINTED = re.compile(rb"printed at (\d+\.\d+)")


def logged_at(task, beginning):
    """The time of the latest entry that begins so. It waits for one."""

    def stamps():
        return [record["timestamp"] for record in task.log_records() if str(record["event"]).startswith(beginning)]

    latest = max(wait_until(stamps, f"{beginning!r} in the log", 180))
    return datetime.fromisoformat(latest.replace("Z", "+00:00")).timestamp()


class Tail:
    """`delays` has the seconds from the print to the file, for the lines that were printed after it was made."""

    def __init__(self, folder):
        self._folder, self._since, self._offsets, self._delays = folder, time.time(), Counter(), {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def delays(self):
        self._done.set()
        self._thread.join()
        self._read()
        return list(self._delays.values())

    def _follow(self):
        while not self._done.wait(0.025):
            self._read()

    def _read(self):
        for path in self._folder.glob("*/*/*.log"):
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                text = file.read().rpartition(b"\n")[0]
            self._offsets[path] += len(text)
            for printed in map(float, PRINTED.findall(text)):
                if printed >= self._since:
                    self._delays.setdefault(printed, time.time() - printed)
