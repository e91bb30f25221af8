"""The processes of a generation that did not exit 0, each with its last words."""

from __future__ import annotations

import signal
from collections import Counter
from dataclasses import dataclass

from airflow_zernel.agent.processes import describe
from airflow_zernel.agent.protocol import Exit
from airflow_zernel.core.diagnosis import lastwords
from airflow_zernel.core.diagnosis.lastwords import LastWords
from airflow_zernel.core.facts import Node, Snapshot
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.core.spec import Cause

HINTS: dict[int | None, str] = {
    signal.SIGKILL: "Something killed it. That is often the kernel, for want of memory: see the host's kernel log.",
    signal.SIGSEGV: 'Native code crashed. env={"PYTHONFAULTHANDLER": "1"} shows the line of Python that called it.',
    signal.SIGBUS: "That is often a full /dev/shm, or a mapped file that was cut short.",
}


@dataclass(frozen=True)
class Failure:
    """Of a rank, a launcher or `setup`."""

    who: str
    node: Node
    exit: Exit
    words: LastWords

    @property
    def signal(self) -> int | None:
        """A shell, or a container, gives a signal as 128 more."""
        code = self.exit["code"]
        return -code if code < 0 else code - 128 if 128 < code < 160 else None

    @property
    def is_obscure(self) -> bool:
        """It died of a signal, or of an error that a script and a machine can both cause."""
        return self.words.cause == "unknown" or (self.signal is not None and not self.words.is_secondary)

    @property
    def is_the_scripts(self) -> bool:
        return not (self.is_obscure or self.words.is_secondary)

    @property
    def hint(self) -> str:
        return self.words.signature.advice if self.words.signature else HINTS.get(self.signal, "")

    def diagnosis(self, cause: Cause, advice: str = "", remark: str = "") -> Diagnosis:
        words, ending = self.words, f"{self.who} {describe(self.exit['code'])}"
        heading = f"{ending}: {words.headline.strip()}" if words.headline else f"{ending}."
        shown = words.lines if words.is_traceback or not words.lines else ["Its last lines:", *words.lines]
        rank = words.rank if self.exit["rank"] is None else self.exit["rank"]
        message = "\n".join([f"{remark} {heading}".lstrip(), *shown]).rstrip()
        return Diagnosis(cause=cause, rank=rank, host=self.node.host, message=message, advice=advice)


def collect(record: Record, snapshot: Snapshot) -> list[Failure]:
    """Those of the node that most nodes heard from first come first, and last those known only through a peer."""
    endings = [status["ending"] for status in snapshot.statuses if "ending" in status]
    origins = Counter(ending["node"] for ending in endings)
    nodes = {node.index: node for node in sorted(snapshot.nodes, key=lambda node: -origins[node.index])}
    exits = [(node, each, "") for node in nodes.values() for each in (node.status or {}).get("exits", ())]
    for ending in {ending["node"]: ending for ending in endings}.values():
        node = nodes.get(ending["node"])
        is_known = ending["reason"] == "rank_failed" and node and (node.status or {}).get("exits")
        if node and "code" in ending and not is_known:
            relayed = Exit(rank=ending.get("rank"), code=ending["code"], told=False, tail=ending["tail"])
            exits.append((node, relayed, ending["reason"]))
    return [Failure(_who(record, node, each, reason), node, each, _words(record, each)) for node, each, reason in exits]


def _who(record: Record, node: Node, exit_: Exit, reason: str) -> str:
    if exit_["rank"] is not None:
        return f"Rank {exit_['rank']}"
    command = f"Pod {node.pod}" if node.pod else f"The command on node {node.index}"
    return {"setup_failed": "setup", "launcher_failed": record.spec.launcher_name}.get(reason, command)


def _words(record: Record, exit_: Exit) -> LastWords:
    if exit_["code"] in (-signal.SIGKILL, 128 + signal.SIGKILL):  # it had no last words, whatever it was saying
        return LastWords(exit_["tail"][-lastwords.PLAIN_LINES :])
    return lastwords.read(exit_["tail"], record.all_signatures, crashed=not 0 < exit_["code"] < 128)
