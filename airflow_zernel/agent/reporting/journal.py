"""Everything that the agent reports: numbered lines and statuses, the whole log, and the verdict."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from airflow_zernel.agent import protocol

if TYPE_CHECKING:
    from airflow_zernel.agent.plan import Plan
    from airflow_zernel.agent.protocol import Ending, Status
    from airflow_zernel.agent.reporting.redaction import Redactor

VERDICT_BYTES, SMALL_FIELD = 4000, 100
RESERVE_BYTES = 512 * 1024
# A reader that joins late, or after its log was rotated, is never further than this from a status.
STATUS_BYTES = 1024 * 1024


class Journal:
    """Writing never raises. A line that a full disk refuses still takes its number, so the gap is counted."""

    def __init__(self, plan: Plan, node: int, redactor: Redactor) -> None:
        self.redactor = redactor
        self._plan, self._node = plan, node
        self._lock = threading.RLock()
        self._count = self._bytes_since_status = 0
        self._torn = False
        self._status: Status = {}
        self._whole_log: BinaryIO | None = None
        self._reserve = Path(plan.folder, "reserve")
        self._kept = Path(plan.folder, "verdict.json")

    def repeat_verdict(self) -> bool:
        """Return whether an agent has run in this folder before, as in a container that was restarted alone."""
        if not self._plan.verdict_file or not self._kept.exists():
            return False
        if status := json.loads(self._kept.read_bytes() or "{}"):
            self._count = status["lines"]
            self.report(status)
        else:
            self.report_own_failure("The node's container was killed, and restarted alone.")
        return True

    def report_own_failure(self, message: str, details: str = "") -> None:
        tail = self.redactor.text(details).splitlines()
        ending: Ending = {"reason": "agent_failed", "node": self._node, "peer": None, "message": message, "tail": tail}
        self.report({"state": "failed", "node": self._node, "ending": ending})

    def open(self) -> None:
        """Open the whole log, and set disk space aside for the last status."""
        Path(self._plan.folder).mkdir(parents=True, exist_ok=True)
        if self._plan.verdict_file:
            self._kept.touch()
        if self._plan.status_file:
            self._reserve.write_bytes(os.urandom(RESERVE_BYTES))
        if self._plan.log_dir:
            folder = Path(self._plan.log_dir, self._plan.job).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            self._whole_log = (folder / f"{self._plan.generation}-node-{self._node}.log").open("ab")

    def say(self, text: str) -> None:
        self.write(f"node {self._node}", self.redactor.text(text).splitlines())

    def write(self, tag: str, lines: list[str]) -> None:
        if not lines:
            return
        with self._lock:
            self._emit({"tag": tag, "lines": lines})
            self._count += len(lines)
            self._keep(tag, lines)
            if self._status and self._bytes_since_status > STATUS_BYTES:
                self._emit_status()

    def report(self, status: Status) -> None:
        with self._lock:
            ended = status["state"] in protocol.ENDED
            self._status = {**status, "lines": self._count}
            for key in ("ending", "result", "metrics", "checkpoint", "resumed_from", "stacks", "urls"):
                self._status.update(self._redacted(status, key))
            with contextlib.suppress(OSError):
                if ended:
                    self._reserve.unlink()
            self._emit_status()
            with contextlib.suppress(OSError):
                if self._plan.status_file:
                    Path(self._plan.status_file + ".new").write_bytes(_encode(self._status))
                    os.replace(self._plan.status_file + ".new", self._plan.status_file)
                if self._plan.verdict_file and ended:
                    Path(self._plan.verdict_file).write_bytes(shorten(self._status))
                    self._kept.with_suffix(".new").write_bytes(_encode(self._status))
                    self._kept.with_suffix(".new").replace(self._kept)

    def _redacted(self, status: Any, key: str) -> Any:
        """Only what came from the script is redacted, so that no secret can spoil one of the protocol's words."""
        if key not in status:
            return {}
        if key == "ending":
            return {key: {**status[key], "message": self.redactor.text(status[key]["message"])}}
        if key in ("checkpoint", "resumed_from") and status[key]:
            return {key: self._redacted_path(status[key])}
        return {key: self.redactor.data(status[key])}

    def _redacted_path(self, path: str) -> str:
        """`checkpoint_dir` is no secret, though it may hold a word that is one, such as a login."""
        folder = os.path.expanduser(self._plan.checkpoint_dir or "")
        known = folder if path.startswith(folder) else ""
        return known + self.redactor.text(path[len(known) :])

    def _emit_status(self) -> None:
        self._emit({"status": self._status})
        self._bytes_since_status = 0

    def _emit(self, event: dict[str, Any]) -> None:
        data = b"\n" * self._torn + _encode({"v": protocol.VERSION, "n": self._count, **event}) + b"\n"
        self._bytes_since_status += len(data)
        unsent = memoryview(data)
        with contextlib.suppress(OSError):
            while unsent:
                unsent = unsent[os.write(sys.stdout.fileno(), unsent) :]
        if len(unsent) < len(data):
            self._torn = bool(unsent)

    def _keep(self, tag: str, lines: list[str]) -> None:
        if not self._whole_log:
            return
        prefix = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} [{tag}] "
        try:
            self._whole_log.write("".join(f"{prefix}{line}\n" for line in lines).encode(errors="replace"))
            self._whole_log.flush()
        except OSError as error:
            self._whole_log = None
            self.say(f"The whole log in log_dir ends here: {error}")


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def shorten(status: Status) -> bytes:
    """Fit a status into a pod's termination message. The first failure's last lines are the last thing to go."""
    short: dict[str, Any] = dict(status)
    for lines in (12, 4, 1, 0):
        if len(_encode(short)) <= VERDICT_BYTES:
            break
        short["cut"] = True
        if exits := status.get("exits"):
            short["exits"] = [{**exits[0], "tail": _last(exits[0]["tail"], lines)}]
        if ending := status.get("ending"):
            tail = [] if exits and ending["reason"] == "rank_failed" else _last(ending["tail"], lines)
            short["ending"] = {**ending, "message": ending["message"][:300], "tail": tail}
        bulky = sorted(set(short) - {"state", "ending", "exits"}, key=lambda key: len(_encode(short[key])))
        while len(_encode(short)) > VERDICT_BYTES and len(_encode(short[bulky[-1]])) > SMALL_FIELD:
            del short[bulky.pop()]
    return _encode(short)


def _last(tail: list[str], lines: int) -> list[str]:
    return [line[:200] for line in tail[len(tail) - min(lines, len(tail)) :]]
