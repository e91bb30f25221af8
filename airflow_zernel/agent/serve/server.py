"""Answer requests from standard input, each in a thread of its own, until the channel closes."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_zernel.agent.serve import preflight
from airflow_zernel.agent.serve.bundles import Bundles
from airflow_zernel.agent.serve.disk import disk_id, private_folder
from airflow_zernel.agent.serve.gpus import Gpus
from airflow_zernel.agent.serve.jobs import Jobs
from airflow_zernel.agent.serve.pruning import prune
from airflow_zernel.agent.serve.records import Records
from airflow_zernel.agent.serve.wire import MARKER, Declined, Reply, encode

if TYPE_CHECKING:
    from collections.abc import Callable

_REPLYING = threading.Lock()


def serve(state_dir: str) -> None:
    state = Path(state_dir)
    try:
        operations, disk = _operations(private_folder(state)), disk_id(state)
    except OSError as error:
        print(f"\n{MARKER}refused state_dir: {state} must be writable and support flock: {error}", flush=True)
        return
    print(f"\n{MARKER}ready {disk}", flush=True)
    unfinished: list[threading.Thread] = []
    for line in sys.stdin.buffer:
        if not line.endswith(b"\n"):
            break
        request = json.loads(line)
        if size := request["size"]:
            request["args"]["data"] = sys.stdin.buffer.read(size)
        thread = threading.Thread(target=_answer, args=(operations[request["op"]], request), daemon=True)
        thread.start()
        if request["op"] != "jobs.watch":
            unfinished = [thread, *filter(threading.Thread.is_alive, unfinished)]
    for thread in unfinished:  # a start or a stop is carried out even if nobody is left to hear of it
        thread.join()
    os._exit(0)


def _operations(state: Path) -> dict[str, Callable[..., Any]]:
    records, bundles, gpus = Records(state), Bundles(state), Gpus()
    jobs = Jobs(state, records, bundles, gpus, zipapp=Path(sys.argv[0]).read_bytes())
    return {
        "records.read": records.read,
        "records.peek": records.peek,
        "records.all": records.all,
        "records.store": records.store,
        "code.size": bundles.size,
        "code.get": bundles.get,
        "code.put": bundles.put,
        "code.seal": bundles.seal,
        "gpus.count": gpus.count,
        "gpus.reserve": gpus.reserve,
        "gpus.release": gpus.release,
        "jobs.start": jobs.start,
        "jobs.find": jobs.find,
        "jobs.snapshot": jobs.snapshot,
        "jobs.watch": jobs.watch,
        "jobs.stop": jobs.stop,
        "jobs.clear": jobs.clear,
        "jobs.remove": jobs.remove,
        "preflight.inspect": partial(preflight.inspect, state),
        "preflight.await_calls": preflight.await_calls,
        "preflight.call": preflight.call,
        "prune": partial(prune, state, records, jobs, bundles),
    }


def _answer(operation: Callable[..., Any], request: dict[str, Any]) -> None:
    try:
        outcome = operation(**request["args"])
        result, data = outcome if isinstance(outcome, Reply) else Reply(outcome)
        message = encode({"id": request["id"], "result": result}, data)
    except (Declined, OSError) as error:
        message = encode({"id": request["id"], "error": str(error)})
    except Exception as error:
        message = encode({"id": request["id"], "error": f"{request['op']} failed: {error!r}"})
    with _REPLYING, contextlib.suppress(OSError):
        unsent = memoryview(message)
        while unsent:
            unsent = unsent[os.write(sys.stdout.fileno(), unsent) :]
