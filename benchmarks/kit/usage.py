"""What processes use."""

from contextlib import suppress
from pathlib import Path

import psutil


def cpu_seconds(pids):
    """Of these processes and all their descendants, living or ended."""
    total = 0.0
    for root in map(psutil.Process, pids):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
    return total


def peak_memory(process):
    """The most that it has held, in bytes of resident memory."""
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def forget_peak_memory(process):
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def with_argument(text):
    """The processes, on any host of the test bed, that have this in their command line."""
    return [each for each in psutil.process_iter(["cmdline"]) if text in " ".join(each.info["cmdline"] or ())]
