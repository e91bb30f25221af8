"""Waiting for a condition, in place of sleeping."""

import time


def wait_until(condition, what, timeout=60, interval=0.2):
    """Return the first true value of `condition()`. `what` is text, or a function that gives it at the timeout."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = min(0.02, interval)
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s in vain for {what() if callable(what) else what}")
        time.sleep(pause)
        pause = min(pause * 2, interval)
    return value


def holds_for(condition, what, seconds, interval=0.2):
    """Fail as soon as `condition()` is false, to show that something does not happen."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"no longer true: {what}"
        time.sleep(interval)


def freeze(*processes):
    """Suspend psutil processes, and return when they have stopped: the signal takes a while on a busy machine."""
    # Children go first, since a supervisor wakes its watchdog.
    for process in sorted(processes, key=lambda each: -len(each.parents())):
        process.suspend()
        wait_until(lambda process=process: process.status() == "stopped", f"{process} to stop")
