"""What processes use."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import bed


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


def init_of(host):
    """The process that all of a host's others descend from."""
    return with_argument(f"{bed.state()}/ssh/{host}/sshd_config")[0].parent()


@contextmanager
def on_one_core(roots):
    """Keep these processes and their descendants off the other cores, as if those were another machine's."""
    roots, cores = list(roots), psutil.Process().cpu_affinity()

    def allow(cores):
        for process in (each for root in roots for each in (root, *root.children(recursive=True))):
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, cores)

    allow(cores[-1:])
    try:
        yield
    finally:
        allow(cores)


def with_argument(text):
    """The processes, on any host of the test bed, that have this in their command line."""
    return [each for each in psutil.process_iter(["cmdline"]) if text in " ".join(each.info["cmdline"] or ())]
